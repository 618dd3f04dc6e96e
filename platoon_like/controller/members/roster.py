"""Who is in the run, and how far each has come."""

import enum
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from platoon_like.config.machines import Machines
from platoon_like.config.schema import Config
from platoon_like.errors import Error
from platoon_like.ipc.channel import Caller
from platoon_like.ipc.scores import Metrics
from platoon_like.run.summary import Absence, WorkerSummary
from platoon_like.system.process import NO_PROCESS, Process


class Mode(enum.Enum):
    LAUNCHED = "launched"  # by `platoon-like run`, which also reports each worker's exit
    BY_HAND = "by-hand"
    LONE = "lone"  # a script that is run by plain `python`, and leaves no files


class Status(enum.IntEnum):
    STARTING = enum.auto()  # launched, and yet to create its Worker
    CONNECTED = enum.auto()
    ATTACHING = enum.auto()  # waits for there to be a center
    LOADING = enum.auto()  # provides the center's first weights, or pulls the center
    READY = enum.auto()  # waits for the workers that start with it
    TRAINING = enum.auto()
    WAITING = enum.auto()  # at the end of the data, in case another's batches come back
    IDLE = enum.auto()  # waits in finish(), or is the dedicated validator
    RELEASED = enum.auto()  # past finish()
    LEFT = enum.auto()  # the launcher has yet to say how its process has ended
    GONE = enum.auto()


# Besides these, a member may leave at any time. A script may call attach() again after an error.
MOVES = {
    Status.STARTING: {Status.CONNECTED},
    Status.CONNECTED: {Status.ATTACHING},
    Status.ATTACHING: {Status.ATTACHING, Status.LOADING},
    Status.LOADING: {Status.ATTACHING, Status.READY},
    Status.READY: {Status.ATTACHING, Status.TRAINING},
    Status.TRAINING: {Status.WAITING, Status.IDLE},
    Status.WAITING: {Status.WAITING, Status.TRAINING, Status.IDLE},
    Status.IDLE: {Status.IDLE, Status.RELEASED},
}


@dataclass(eq=False)
class Member:
    """One process in one rank. A restart makes a new member."""

    rank: int
    device: str
    status: Status
    is_validator: bool = False  # it is the dedicated validator, which does not train
    process: Process = NO_PROCESS
    reply: Caller | None = None  # where to answer, while it waits for the controller
    validates: bool = False
    began: bool = False  # it has begun to train
    done: bool = False  # it has finished with training
    lost: bool = False  # it died or failed
    lost_early: bool = False  # it was lost before the run ended, and so not by that ending
    metrics: Metrics = field(default_factory=dict)
    progress: float = 0.0  # the share of the budget, as told by the worker, which knows its epochs
    since: float | None = None  # when it last began to train
    # These carry over to the next member of the rank.
    connections: int = 0
    restarts: int = 0  # over the whole run, including resumes; the summary shows this
    relaunches: int = 0  # the launcher's restarts since the controller began
    has_stepped: bool = False
    seconds: float = 0.0  # spent training, up to `since`

    @property
    def present(self) -> bool:
        return Status.CONNECTED <= self.status < Status.LEFT

    @property
    def absent(self) -> Absence | None:
        """Why the rank has no process at work, if it has had one."""
        if self.lost_early:
            return "dead"
        if self.present or not self.connections:
            return None
        return "restarting" if self.status is Status.STARTING else "left"

    @property
    def may_work(self) -> bool:
        """Whether the member has training still to do, or may be restarted to do it."""
        return self.status < Status.IDLE or (self.status is Status.LEFT and not self.done)

    def answer(self, value: object = None) -> None:
        if self.reply:
            self.reply.reply(value)
            self.reply = None

    def seconds_so_far(self) -> float:
        return self.seconds + (0.0 if self.since is None else time.monotonic() - self.since)


@dataclass
class Others:
    """What is known of the run's other machines."""

    started: bool  # they have started, and all have the same center
    done: bool  # they have finished, and all their work is in this center
    wait: bool = False  # one of them waits for this machine, at the run's start or at its end
    await_gradients: bool = False
    warmed_up: bool = False


class Roster:
    """The members on this machine, by rank.

    Ranks 0 to size - 1 train, and rank `size` is the dedicated validator, if there is one.
    """

    def __init__(
        self,
        config: Config,
        mode: Mode,
        earlier: Iterable[WorkerSummary] = (),
        machines: Machines | None = None,
    ) -> None:
        """`earlier` is the workers of the checkpoint that the run resumes from."""
        self._config, self.mode, self.launched = config, mode, mode is Mode.LAUNCHED
        self.size, self.machines = len(config.run.devices), machines or Machines.single(config)
        self.lead = 0
        self.others = Others(started=not self.machines.several, done=not self.machines.several)
        status = Status.STARTING if self.launched else Status.GONE
        self.members = [Member(r, d, status, r == self.size) for r, d in enumerate(config.devices)]
        for member, saved in ((self.members[w.rank], w) for w in earlier if w.rank < self.size):
            member.restarts, member.seconds = saved.restarts, saved.seconds

    def name(self, member: Member) -> str:
        rank = self.machines.rank(member.rank)
        return "the validator" if member.is_validator else f"worker {rank}"

    def admit(self, process: Process, rank: int | None, device: str | None) -> Member:
        """Enter a process under the rank that the launcher gave it, or else a vacant one."""
        if not self.launched:
            member = self.replace(self._vacancy(device))
        elif starting := [member for member in self.at(Status.STARTING) if member.rank == rank]:
            (member,) = starting
        else:
            raise Error(
                "the run already has all its workers; a script creates one Worker, "
                'under `if __name__ == "__main__":` if it starts processes'
            )
        member.process, member.device = process, device or member.device
        member.restarts += member.connections > 0
        member.connections += 1
        self.move(member, Status.CONNECTED)
        return member

    def replace(self, old: Member) -> Member:
        """Expect a new process in the rank of one that is gone."""
        device = self._config.devices[old.rank]
        new = Member(old.rank, device, Status.STARTING, old.is_validator, old.process)
        new.connections, new.restarts, new.relaunches = (
            old.connections,
            old.restarts,
            old.relaunches,
        )
        new.relaunches += self.launched
        new.has_stepped, new.seconds = old.has_stepped, old.seconds
        self.members[old.rank] = new
        return new

    def move(self, member: Member, status: Status, reply: Caller | None = None) -> None:
        """Change a member's status, as nothing else may. `reply` is given if it now waits."""
        leaves = status >= Status.LEFT and status > member.status
        if not (leaves or status in MOVES.get(member.status, ())):
            was, now = member.status.name.lower(), status.name.lower()
            raise Error(f"{self.name(member)} cannot go from {was} to {now}")
        member.status, member.reply, member.seconds = status, reply, member.seconds_so_far()
        member.since = time.monotonic() if status is Status.TRAINING else None
        member.began |= status is Status.TRAINING
        member.done |= status is (Status.RELEASED if member.is_validator else Status.IDLE)

    def appoint_lead(self) -> int:
        """Return the lead: rank 0 or, once that is gone for good, the first rank that is left."""
        lead = self.members[self.lead]
        if lead.status is Status.GONE and (lead.connections or self.launched):
            self.lead = next((m.rank for m in self.workers() if m.status <= Status.IDLE), self.lead)
        return self.lead

    def at(self, *statuses: Status) -> list[Member]:
        return [member for member in self.members if member.status in statuses]

    def present(self) -> list[Member]:
        return [member for member in self.members if member.present]

    def workers(self) -> list[Member]:
        return self.members[: self.size]

    def training(self) -> list[Member]:
        return [member for member in self.workers() if member.status is Status.TRAINING]

    def validators(self) -> list[Member]:
        """The members that may validate. While there is a dedicated validator, only it may."""
        at_work = self.at(Status.TRAINING, Status.IDLE) if self.machines.leads else []
        able = [member for member in at_work if member.validates]
        return [member for member in able if member.is_validator] or able

    def awaited_at_start(self) -> list[Member]:
        """The members that must start together with the others, and do not hold the center yet."""
        absent = [m for m in self.members if not Status.READY <= m.status < Status.LEFT]
        if not self.launched:
            return [m for m in absent if not m.is_validator and self._config.starts_together]
        patient = self._config.run.deterministic  # else a restarted worker enters late
        return [m for m in absent if m.may_work and (patient or not m.relaunches)]

    def training_over(self) -> bool:
        begun = self.launched or any(member.connections for member in self.workers())
        return begun and not any(member.may_work for member in self.workers())

    def all_over(self) -> bool:
        """Whether training is over on every machine."""
        return self.others.done and self.training_over()

    def _vacancy(self, device: str | None) -> Member:
        """Choose a vacant rank for a newcomer, on the device that it asks for if possible."""
        if not (vacant := self.at(Status.GONE)):
            raise Error(f"the run already has all its workers ({self.size})")
        suited = [m for m in vacant if device in (None, self._config.devices[m.rank])] or vacant
        return min(suited, key=lambda member: (member.is_validator, member.connections > 0))
