"""`Client`, the public class that looks at a run, and steers it, from another process."""

import contextlib
import math
import os
import sys
from typing import Any

import msgspec

from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.channel import Channel, ControllerGone
from platoon_like.ipc.scores import Score
from platoon_like.run.directory import RunDir
from platoon_like.run.summary import Summary

ANSWER_SECONDS = 30


class Client:
    """Gives a run the commands `status`, `valid`, `save`, `set` and `stop`.

    Each method returns, as a dict, what its command prints with `--json`.
    """

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._run = RunDir(run_dir)

    def status(self) -> dict[str, Any]:
        """Return the fields of summary.json, as they are at this moment."""
        return _plain(self._ask(messages.Status(), Summary) or self._run.outcome())

    def valid(self) -> dict[str, Any]:
        """Score the center as it is now: `{"examples": N, "metrics": {...}}`.

        For a run that has ended, this is its last result, with `"ended": True` added.
        """
        if score := self._ask(messages.Valid(), Score | None, timeout=math.inf):
            return _plain(score)
        if last := self._run.outcome().last:
            return {**_plain(last), "ended": True}
        raise Error(f"the run in {self._run} has ended, and no validate function ever scored it")

    def save(self) -> dict[str, Any]:
        """Write a checkpoint, and wait for it: `{"path": ..., "examples": N}`."""
        if written := self._ask(messages.Save(), messages.Written | None, timeout=math.inf):
            return _plain(written)
        raise Error(f"the run in {self._run} has ended")

    def set(self, /, **changes: Any) -> dict[str, Any]:
        """Change `alpha`, `beta`, `rho`, `tau` or `eta`. Returns the settings now in force.

        Any warning about the change, such as that α is now 0, is printed to standard error.
        """
        if changed := self._ask(messages.Set(changes), messages.Changed | None):
            for warning in changed.warnings:
                print(f"platoon-like: warning: {warning}", file=sys.stderr)
            return _plain(changed.settings)
        raise Error(f"the run in {self._run} has ended")

    def stop(self) -> dict[str, Any]:
        """Ask the run to finish, without waiting for it. Returns its status."""
        return _plain(self._ask(messages.Stop(), Summary) or self._run.outcome())

    def _ask(self, request: messages.Request, reply: Any, timeout: float = ANSWER_SECONDS) -> Any:
        """The controller's reply, or None if it has ended."""
        if address := self._run.find_controller():
            with (
                contextlib.closing(Channel(address)) as channel,
                contextlib.suppress(ControllerGone),
            ):
                return channel.ask(request, reply, timeout)
        return None


def _plain(value: msgspec.Struct) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(value), type=dict[str, Any])
