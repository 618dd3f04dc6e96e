"""The script that a run starts once for each device."""

import json
import shlex
import sys
from pathlib import Path

import msgspec

from platoon_like.errors import UsageError
from platoon_like.launcher import sources
from platoon_like.run.directory import RunDir
from platoon_like.system import disk


class Script(msgspec.Struct, frozen=True):
    name: str  # a file's path or, with `module`, what `python -m` takes
    arguments: list[str]
    module: bool = False

    @property
    def command(self) -> list[str]:
        """The arguments that make `python` run the script."""
        return ["-m" if self.module else "--", self.name, *self.arguments]

    def require(self) -> None:
        if self.module:
            if self.name.endswith(".py") or not self.name or "/" in self.name:
                raise UsageError(f"-m takes a module's name, like package.train, not {self.name!r}")
        elif not (path := Path(self.name)).is_file():
            fault = "is no file" if path.exists() else "does not exist"
            raise UsageError(f"the script {path} {fault}")

    def require_a_worker(self) -> None:
        """Refuse, or warn of, a script that makes no Worker, before any copy of it starts.

        Every copy would train by itself, and the run would find that out only when they had ended.
        """
        if not (file := sources.main_file(self.name, self.module)):
            return
        folder = Path.cwd() if self.module else file.resolve().parent
        if named := sources.names_this_package(file, folder):
            return
        text = f"{self.name} does not seem to make a platoon_like.Worker, without which every copy"
        advice = "add Worker() and attach(), as docs/migrating.md shows"
        arguments = shlex.join([*["-m"] * self.module, self.name, *self.arguments])
        command = f"`platoon-like torchrun --nproc-per-node N {arguments}`"
        if named is None or not sources.is_for_torchrun(file):
            text += f" trains by itself; {advice}, or start a trainer's script with {command}"
            print(f"platoon-like: warning: {text}", file=sys.stderr)
            return
        raise UsageError(
            f"{text} would take itself for rank 0. It is written for torchrun, so start it with "
            f"{command}; or {advice}"
        )

    def record(self, run: RunDir) -> None:
        """Write the command to the run directory, as ASCII, since an argument may not be UTF-8."""
        kind = "module" if self.module else "script"
        record = {kind: self.name, "arguments": self.arguments, "directory": str(Path.cwd())}
        with disk.replacing(run.command) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n", "ascii")
