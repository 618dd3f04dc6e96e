"""`platoon-like run` under torchrun, which starts it once on each machine."""

import contextlib
import hashlib
import importlib.metadata
import os
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from platoon_like.config import entries, machines, resolve
from platoon_like.config.entries import Entry
from platoon_like.config.machines import Machines
from platoon_like.config.schema import Config
from platoon_like.errors import UsageError
from platoon_like.launcher.script import Script
from platoon_like.run import adoption
from platoon_like.run.directory import RunDir
from platoon_like.run.opening import Opened, opening, require_available
from platoon_like.system import process

if TYPE_CHECKING:
    from platoon_like.launcher.meeting import Meeting

PREFIXES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_")
VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
VISIBLE_SECONDS = 10  # for a new file to show on another machine

Opening = contextlib.AbstractContextManager[Opened]


def open_run(
    run_dir: Path | None,
    script: Script,
    file: Sequence[Entry] | None,
    flags: Sequence[Entry],
    resume: bool,
) -> tuple[RunDir, Opening]:
    """Return this machine's run directory, and a context manager that opens it.

    Under torchrun, the machines first check that their versions, configs and directories agree.
    """
    run, meeting = RunDir(run_dir) if run_dir else RunDir.fresh(), _meet(run_dir)
    if meeting is None:
        return run, opening(run, file, flags, resume)

    def prepare() -> str:
        script.require()
        machines.require_supported(config := resolve.resolve(file or [], flags))
        return resolve.dump(config)

    _require_same_version(meeting.share(_version, str))
    texts = meeting.share(prepare, str)
    configs = list(map(resolve.load, texts))
    # torchrun may give other ranks at a restart, and each must find a directory of its size.
    order = sorted(range(len(configs)), key=lambda rank: -len(configs[rank].run.devices))
    machines.require_same([texts[rank] for rank in order])
    workers, config = [len(configs[rank].run.devices) for rank in order], configs[meeting.rank]
    ours = Machines(workers, order.index(meeting.rank), meeting.store)
    if not ours.leads:
        config.validation = replace(config.validation, device=None)
        file, flags = file and _without_a_validator(file), _without_a_validator(flags)
    _require_shared(meeting, run, ours)
    own = run.of_machine(ours.index)
    meeting.share(lambda: require_available(run, resume, ours) if ours.leads else None)
    if resume:
        _take_the_newest_checkpoint(meeting, run, config, ours)
    flags = [*flags, entries.checked("run.devices", config.run.devices)]
    return own, _together(meeting, opening(own, file, flags, resume, ours))


def _meet(run_dir: Path | None) -> "Meeting | None":
    """Meet the other machines' launchers. Return None if this is the only machine."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if os.environ["LOCAL_WORLD_SIZE"] != "1":
        raise UsageError("give torchrun --nproc-per-node 1; the run starts its own workers")
    process.die_with_parent(signal.SIGTERM)
    meeting = None
    if os.environ["WORLD_SIZE"] != "1":
        if not run_dir:
            raise UsageError("a run on several machines needs a --run-dir that all of them share")
        from platoon_like.launcher.meeting import Meeting  # which imports PyTorch

        meeting = Meeting()
    # With torchrun's variables, a worker's libraries would take it for a rank under DDP.
    for name in [name for name in os.environ if name in VARIABLES or name.startswith(PREFIXES)]:
        del os.environ[name]
    return meeting


def _without_a_validator(given: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in given if entry.key != "validation.device"]


def _version() -> str:
    """Describe the installed code, with a digest, since two commits may share a version number."""
    sources = sorted(p for p in Path(__file__).parents[1].rglob("*") if p.suffix in (".py", ".h"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    ours, torch = map(importlib.metadata.version, ("platoon_like", "torch"))
    return f"platoon_like {ours} (sources {digest:.8}) with PyTorch {torch.partition('+')[0]}"


def _require_same_version(versions: list[str]) -> None:
    for rank, version in enumerate(versions):
        if version != versions[0]:
            raise UsageError(
                f"torchrun's node {rank} has {version}, and node 0 has {versions[0]}; "
                "install the same version on all"
            )


def _require_shared(meeting: "Meeting", run: RunDir, ours: Machines) -> None:
    """Check that all machines see the run directory: machine 0 leaves a file for the others."""
    token = run.path / f".{Path(meeting.store.prefix).name:.16}"

    def leave() -> None:
        if ours.leads:
            with run.locked():
                token.touch()

    def find() -> None:
        deadline = time.monotonic() + VISIBLE_SECONDS
        while token not in run.path.glob(".*"):  # a listing, since NFS remembers a file's absence
            if time.monotonic() > deadline:
                raise UsageError(
                    f"{run} is not the directory that machine 0 has; --run-dir must be on a file "
                    "system that all machines share"
                )
            time.sleep(0.1)

    try:
        meeting.share(leave)
        meeting.share(find)
    finally:
        if ours.leads:
            token.unlink(missing_ok=True)


def _take_the_newest_checkpoint(
    meeting: "Meeting", run: RunDir, config: Config, ours: Machines
) -> None:
    own = run.of_machine(ours.index)

    def describe() -> tuple[int, int] | None:
        with own.locked():  # waits for an earlier attempt to finish writing
            saved, _ = own.checkpoints.examine()
        return (saved.manifest.position.examples, ours.index) if saved else None

    def adopt(source: int) -> None:
        if source != ours.index:
            saved, _ = run.of_machine(source).checkpoints.examine()
            assert saved, "its own machine has just read it"
            adoption.adopt(own, config, ours, saved, source)

    if found := [pair for pair in meeting.share(describe, tuple[int, int] | None) if pair]:
        _, source = max(found, key=lambda pair: (pair[0], -pair[1]))
        meeting.share(lambda: adopt(source))


@contextlib.contextmanager
def _together(meeting: "Meeting", own: Opening) -> Iterator[Opened]:
    """Open the run on this machine, and fail on all machines if any one cannot."""
    with contextlib.ExitStack() as held:
        opened: list[Opened] = []
        meeting.share(lambda: opened.append(held.enter_context(own)))
        yield opened[0]
