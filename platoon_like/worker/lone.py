"""A Worker in a script that plain `python` runs. It trains unchanged, and keeps no files."""

import contextlib
import dataclasses
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import ClassVar

from platoon_like.center.native import Op
from platoon_like.config import entries
from platoon_like.config.resolve import resolve
from platoon_like.errors import UsageError
from platoon_like.hardware.devices import default_devices
from platoon_like.ipc.block import Phase
from platoon_like.ipc.channel import ControllerGone
from platoon_like.ipc.messages import Problem
from platoon_like.ipc.scores import Score
from platoon_like.run.directory import RunDir
from platoon_like.run.weights import Bytes, HostWeights
from platoon_like.worker.attachments import Attachments
from platoon_like.worker.checkpoint import Checkpointer
from platoon_like.worker.connection import LEAVE_SECONDS, Connection
from platoon_like.worker.participant import Participant
from platoon_like.worker.phases.asynchronous import Asynchronous
from platoon_like.worker.phases.exchanger import Exchanger, Parts
from platoon_like.worker.validation import Validator


class LoneConnection(Connection):
    """A connection to a private controller, which it starts in a temporary directory."""

    def __init__(self, device: str | None) -> None:
        devices = [device] if device else default_devices(1)
        config = resolve([entries.checked("run.devices", devices)])
        (run := RunDir(tempfile.mkdtemp(prefix="platoon-like-alone-"))).claim(config)
        # In a session of its own, so that Ctrl-C at a debugger's prompt does not reach it.
        command = [sys.executable, "-Pm", "platoon_like.controller", "lone", str(run)]
        self._controller = subprocess.Popen(
            [*command, str(os.getpid())], stdin=subprocess.DEVNULL, start_new_session=True
        )
        super().__init__(run, device)

    def misconfigured(self, text: str) -> None:
        """Do nothing, since a lone script has no config that the user could correct."""

    def leave(self, problem: Problem | None, done: bool) -> bool:
        heard = super().leave(problem, done)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._controller.wait(LEAVE_SECONDS)
        return heard

    def _ending(self) -> SystemExit:
        return SystemExit(f"platoon-like: {ControllerGone()}")

    def _end_children(self) -> None:
        pass


class LoneExchanger(Asynchronous):
    """Copies the weights to the center, and so never changes the weights."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._op = Op.PUSH

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        self._replica.transfer(Op.PUSH)
        yield

    def wind_up(self) -> None:
        self._replica.transfer(Op.PUSH)
        super().wind_up()


class LoneCheckpointer(Checkpointer):
    """Saves nothing, since a lone script cannot be resumed."""

    def check_if_due(self) -> None:
        pass

    save_if_stale = check_if_due


class LoneValidator(Validator):
    """Keeps the best weights in memory, and not in a file."""

    _best: Mapping[str, Bytes] = {}

    def _save_best(self, score: Score, weights: HostWeights) -> None:
        self._best = {name: blob.data for name, blob in weights.blobs().items()}

    def _read_best(self) -> Mapping[str, Bytes]:
        return self._best

    def _syncs(self) -> None:
        pass


class LoneParticipant(Participant):
    PHASES: ClassVar[dict[Phase, type[Exchanger]]] = {Phase.ASYNCHRONOUS: LoneExchanger}
    CHECKPOINTER, VALIDATOR = LoneCheckpointer, LoneValidator

    def _connect(self, device: str | None) -> Connection:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ:
            raise UsageError(
                "this script makes a platoon_like.Worker, and so would train separate "
                f"copies under torchrun; start it with `{_right_command()}`"
            )
        text = "running alone, with no averaging and no files kept; see `platoon-like run`"
        print(f"platoon-like: {text}", file=sys.stderr)
        return LoneConnection(device)

    def _prepare(self, given: Attachments) -> Attachments:
        return dataclasses.replace(given, rule=None)


def _right_command() -> str:
    script, *arguments = sys.argv
    module = getattr(sys.modules["__main__"].__spec__, "name", None)
    command = ["platoon-like", "run", *(["-m", module] if module else [script])]
    command += ["-n", os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"])]
    return shlex.join(command + ["--", *arguments] * bool(arguments))
