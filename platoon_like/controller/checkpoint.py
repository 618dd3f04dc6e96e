"""Taking checkpoints: when, whom to wait for, and writing them while training goes on."""

import math
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Thread

from platoon_like.controller.center import CenterOwner
from platoon_like.controller.context import Context, Part
from platoon_like.controller.data import DataTracker
from platoon_like.controller.members.roster import Member, Status
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.channel import Caller
from platoon_like.ipc.messages import WorkerState
from platoon_like.run import checkpoint, events
from platoon_like.run import weights as files
from platoon_like.run.checkpoint import Checkpoint, Manifest, Position

Describe = Callable[[Position, dict[int, WorkerState]], Manifest]


@dataclass
class _Job:
    """One checkpoint. It is wanted, then begun, then being written."""

    askers: list[Caller] = field(default_factory=list)
    last: bool = False  # workers stop training once they have handed in their state
    deadline: float = math.inf
    position: Position | None = None
    between_rounds: bool = False  # whether it saves the run as of the latest round
    awaited: list[Member] = field(default_factory=list)
    problem: str | None = None
    snapped: Event = field(default_factory=Event)
    written: Future[Checkpoint] | None = None


class Checkpointer(Part):
    def __init__(
        self, context: Context, center: CenterOwner, data: DataTracker, describe: Describe
    ) -> None:
        super().__init__(context)
        self._center, self._data, self._describe = center, data, describe
        self._store = self._run.checkpoints
        self._inbox: dict[int, tuple[WorkerState, Path]] = {}
        self._wanted: _Job | None = None
        self._job: _Job | None = None
        self._due = time.monotonic() + self._config.checkpoint.every_seconds
        self._steps = -1
        self._committed = data.position()  # as of the latest round
        self.center_lags = False  # whether it lacks steps of workers that are now gone
        self.latest = self._store.newest()
        self._store.tidy()

    @property
    def busy(self) -> bool:
        return self._job is not None

    @property
    def holds_the_round(self) -> bool:
        """Whether the next round must wait, because the center has yet to be copied for saving."""
        return self._job is not None and not self._job.snapped.is_set()

    @property
    def wanted(self) -> bool:
        return self._wanted is not None

    @property
    def settled(self) -> bool:
        return self._job is None and self._wanted is None

    def request(self, caller: Caller | None = None, *, last: bool = False) -> None:
        if not (job := self._job if self._job and self._job.last else self._wanted):
            job = self._wanted = _Job(deadline=self._deadline())
        job.askers += [caller] if caller else []
        job.last |= last

    def receive(self, member: Member, saved: messages.Saved, caller: Caller) -> None:
        """Take a worker's state. If the run ends with this checkpoint, the worker waits."""
        job = self._job
        if saved.problem is None:
            if earlier := self._inbox.get(member.rank):
                earlier[1].unlink(missing_ok=True)
            self._inbox[member.rank] = saved.state, self._store.inbox / Path(saved.file).name
        if job and member in job.awaited:
            job.awaited.remove(member)
            job.problem = job.problem or saved.problem
        elif saved.problem:
            self._log.warn(f"{self._roster.name(member)}'s state is not saved: {saved.problem}")
        if job and job.last:
            member.reply = caller
        else:
            caller.reply()

    def states(self) -> list[tuple[int, WorkerState, Path]]:
        """The workers' files that are in the inbox or the latest checkpoint, with their ranks."""
        found = [(rank, *entry) for rank, entry in self._inbox.items()]
        if not (latest := self.latest):
            return found
        if adopted := latest.manifest.adopted:
            return [*found, (-1, adopted, latest.folder / checkpoint.OPTIMIZERS)]
        states = latest.states.items()
        return found + [(r, s, latest.folder / checkpoint.worker_file(r)) for r, s in states]

    def awaits(self, member: Member) -> bool:
        return self._job is not None and member in self._job.awaited

    def note_commit(self) -> None:
        self._committed, self.center_lags = self._data.position(), False

    def request_if_due(self) -> None:
        if time.monotonic() > self._due and self.settled:
            self.request()

    def advance(self) -> None:
        """Move the current checkpoint on. While workers train, the run's phase calls `begin`."""
        if not self._roster.training():
            self.begin()
        if job := self._job:
            job.awaited = [member for member in job.awaited if member.status < Status.IDLE]
            for member in job.awaited:
                if member.status is Status.WAITING:
                    member.answer(None)  # a waiting worker has no step at which to notice
            if not job.written and (not job.awaited or time.monotonic() > job.deadline):
                self._start_writing(job)
            if job.written and job.written.done():
                self._complete(job, job.written)

    def dismiss(self) -> None:
        """Tell those who have asked for a checkpoint that there is none, as the run has ended."""
        for job in (self._job, self._wanted):
            while job and job.askers:
                job.askers.pop().reply(None)

    def close(self) -> None:
        if not (self._job and self._job.written):
            self._store.tidy()

    def begin(self, all_are_still: bool = False) -> bool:
        """Begin the checkpoint that is wanted, if there is one. Returns whether it has begun.

        If `all_are_still`, as at the end of a round, the workers are awaited with no deadline.
        """
        if self._job or not (job := self._wanted) or not self._center.filled:
            return False
        if self.center_lags:
            self._wanted = None
            self._fail(job, Error("the center lacks the last steps of workers that are gone"))
            return False
        self._job, self._wanted = job, None
        if job.between_rounds:
            job.position = self._committed
        else:
            job.position = self._data.position()
            job.awaited = self._roster.training() + self._roster.at(Status.WAITING)
        job.deadline = math.inf if all_are_still else self._deadline()
        self._block.checkpoint += 1
        self._block.notify()
        return True

    def await_round(self, validating: bool) -> None:
        """Let a wanted checkpoint wait for the next round, until no step has come for too long."""
        if not (job := self._wanted) or not self._roster.training():
            return
        if (steps := self._block.steps_taken) != self._steps or (
            validating and self._config.run.deterministic
        ):
            self._steps, job.deadline = steps, self._deadline()
        elif time.monotonic() > job.deadline and not self._job:
            if not self._config.run.deterministic:
                self._log.warn("a worker is busy; all keep their previous states")
                job.between_rounds = True
                self.begin()
            elif job.last:  # a resume from between two rounds would not repeat bit for bit
                self._wanted = None
                self._fail(job, Error("a worker is busy, and the round cannot end"))

    def _deadline(self) -> float:
        return time.monotonic() + self._config.checkpoint.wait_seconds

    def _start_writing(self, job: _Job) -> None:
        assert job.position
        fresh = {rank: entry for rank, entry in self._inbox.items() if entry[1].exists()}
        earlier = self.latest.states if self.latest else {}
        states = {rank: state for rank, state in earlier.items() if rank < self._roster.size}
        states |= {rank: state for rank, (state, _) in fresh.items()}
        # Workers that went on after writing their states have trained on more than is saved.
        position = self._data.position() if job.last and not job.between_rounds else job.position
        for member in job.awaited:
            self._log.warn(f"{self._roster.name(member)} is busy, and keeps its previous state")
            position = self._data.without_unsynced(position, member)
        for rank in self._gone_unsaved(states) if job.last or self._roster.training_over() else []:
            name = self._roster.name(self._roster.members[rank])
            if job.last and self._config.run.deterministic:  # the states would not match
                job.problem = f"{name} is gone, and has not written its state"
            else:
                self._log.warn(f"{name} is gone, and keeps its previous state")
        job.awaited, job.written = [], Future()
        if job.problem:
            job.written.set_exception(Error(job.problem))
            return
        self._inbox = {}
        manifest = self._describe(position, states)
        paths = {rank: path for rank, (_, path) in fresh.items()}
        # A daemon, so that a second Ctrl-C need not wait for the disk.
        Thread(target=self._write, args=(job, manifest, paths), daemon=True).start()

    def _gone_unsaved(self, states: dict[int, WorkerState]) -> list[int]:
        gone = (m.rank for m in self._roster.workers() if not (m.present and m.began))
        saved = {rank: state.steps for rank, state in states.items()}
        return [rank for rank in gone if self._block.slots[rank].steps > saved.get(rank, 0)]

    def _write(self, job: _Job, manifest: Manifest, fresh: dict[int, Path]) -> None:
        assert job.written
        try:
            planes = self._center.snapshot()
            job.snapped.set()
            with self._store.writing(manifest) as (folder, final):
                for rank in manifest.states:
                    name = checkpoint.worker_file(rank)
                    if rank in fresh:
                        fresh[rank].rename(folder / name)
                    elif self.latest:
                        shutil.copyfile(self.latest.folder / name, folder / name)
                for name, weights in planes.items():
                    files.write(folder / name, weights.blobs(), {})
            job.written.set_result(Checkpoint(final, manifest))
        except Exception as error:
            for path in fresh.values():
                path.unlink(missing_ok=True)
            job.written.set_exception(error)

    def _complete(self, job: _Job, written: Future[Checkpoint]) -> None:
        self._job, self._due = None, time.monotonic() + self._config.checkpoint.every_seconds
        if error := written.exception():
            self._fail(job, error)
            return
        self.latest = latest = written.result()
        saved = messages.Written(str(latest.folder), latest.manifest.position.examples)
        self._log.event(events.Checkpoint(saved.path, saved.examples))
        if job.last or job.askers:
            self._log.say(f"checkpoint at {saved.examples:,} examples: {saved.path}")
        for asker in job.askers:
            asker.reply(saved)

    def _fail(self, job: _Job, error: BaseException) -> None:
        text = f"no checkpoint was written, and the earlier ones are intact: {error}"
        self._log.warn(text)
        for asker in job.askers:
            asker.refuse(Error(text))
