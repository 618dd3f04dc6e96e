"""`Controller`, the public class with which a user's own program serves a run."""

import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from platoon_like.config import entries
from platoon_like.config.resolve import resolve
from platoon_like.controller.members.roster import Mode
from platoon_like.controller.server import serve
from platoon_like.run.directory import RunDir
from platoon_like.run.opening import opening

Command = TypeVar("Command", bound=Callable[[Any], Any])


class Controller:
    """Owns the center of a run whose workers are started by hand.

    `config` is the path of a TOML file, or its tables as a dict. `workers` overrides the config's
    number of workers, and `resume` continues the run that the directory holds, if any.
    A bad config raises `Error` here, before anything is written.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        workers: int | None = None,
        resume: bool = False,
    ) -> None:
        base, flags = entries.from_arguments(config, workers)
        resolve(base or [], flags)
        self._opening = functools.partial(opening, RunDir(run_dir), base, flags, resume)
        self._commands: dict[str, Callable[[Any], Any]] = {}
        self._stopping = threading.Event()

    def command(self, function: Command) -> Command:
        """Decorate a function to answer `worker.request(name, payload)` under its own name.

        It takes the payload. Commands run one at a time in the thread of `serve`, so they should
        be quick. One that raises fails that request and nothing else.
        """
        self._commands[function.__name__] = function
        return function

    def stop(self) -> None:
        """Ask the run to finish, without waiting for it. Commands and other threads may call it."""
        self._stopping.set()

    def serve(self) -> int:
        """Run until the last worker has left, and return the run's exit status.

        Raises `Error` if the directory already holds a run, unless it is resumed.
        """
        with self._opening() as opened:
            return serve(opened.run, Mode.BY_HAND, self._commands, opened.keys, stop=self._stopping)
