"""The requests that workers, the launcher and the user send to the controller, and its replies.

A request's docstring ends with an arrow and its reply. The controller may also refuse any request,
which raises an Error in the sender.
"""

from typing import Any, Literal

import msgspec

from platoon_like.center.integrity import Finding
from platoon_like.center.layout import Layout
from platoon_like.center.passes import Turn
from platoon_like.center.store import Handle
from platoon_like.config.price import Method
from platoon_like.config.settings import Settings
from platoon_like.config.warmup import Evidence
from platoon_like.errors import Error, UsageError
from platoon_like.hardware.affinity import Affinity
from platoon_like.ipc.block import Phase
from platoon_like.ipc.scores import Metrics, Score
from platoon_like.system.process import Process


class Problem(msgspec.Struct, frozen=True):
    """An exception, in a form that can be sent to another process."""

    message: str
    exit_status: int = 1
    fatal: bool = False  # any worker would fail alike, so a restart is of no use

    @classmethod
    def of(cls, error: BaseException) -> "Problem":
        if isinstance(error, Error):
            return cls(str(error), error.exit_status, error.fatal)
        if type(error).__name__ == "BdbQuit":
            return cls("the debugger was quit", fatal=True)
        return cls(f"{type(error).__name__}: {error}".removesuffix(": "))

    def error(self) -> Error:
        usage = self.exit_status == UsageError.exit_status
        return UsageError(self.message) if usage else Error(self.message)


class Connected(msgspec.Struct, frozen=True):
    rank: int
    is_validator: bool
    device: str
    restarts: int
    affinity: Affinity
    resumed: bool


class PathCheck(msgspec.Struct, frozen=True):
    """How a worker should check that its device reads and writes the center correctly."""

    pending: bool = False  # the center's place is not settled yet, so the worker asks again
    handle: Handle | None = None  # a scratch center to test on, or None if no check is needed


class SavedState(msgspec.Struct, frozen=True):
    """A worker's file in a checkpoint, and which parts of it to load.

    The optimizer's state and the script's own `state` are always loaded.
    """

    path: str | None
    optimizers: str | None  # a newer file from another machine, which has the optimizers' state
    weights: bool = False  # load the worker's own weights, in place of the center's
    local: bool = False  # load the tensors that are never exchanged
    random: bool = False  # load the state of the random generators


class Attached(msgspec.Struct, frozen=True):
    handle: Handle
    provide: bool  # whether this worker's weights become the center
    saved_state: SavedState | None


class ValidationTask(msgspec.Struct, frozen=True, tag=True):
    """Tells a worker to validate the center, and to save it if its metric beats `to_beat`."""

    to_beat: float | None


class HandOver(msgspec.Struct, frozen=True, tag=True):
    """Tells a worker to write its optimizer's state for those about to come into lockstep."""


class RoundStart(msgspec.Struct, frozen=True):
    """Tells a worker its turn in a round, and the α of that round."""

    turn: Turn
    alpha: float | None


class Proceed(msgspec.Struct, frozen=True, tag=True):
    """Tells a worker to go on training. In a run with rounds, it holds until the next round."""

    phase: Phase
    settings: Settings
    stop: bool
    save: bool = False
    pull: bool = False  # the center has moved since this worker took it
    batches: bool = False  # another worker has left batches untrained, which this one may claim
    take_over: str | None = None  # another worker's file, with the optimizer's state to go on from


class WorkerState(msgspec.Struct, frozen=True):
    """The counters of a worker's Slot at the time when it wrote its file for a checkpoint."""

    steps: int
    syncs: int
    epoch: int
    position: int
    all_syncs: int  # the exchanges of all workers, which tell later how stale these weights are
    script_epoch: int = msgspec.field(name="laps")
    lockstep_examples: int | None = None  # the run's examples when all had this optimizer state


AT_THE_START = WorkerState(0, 0, 0, 0, 0, 0)


class OptimizerKind(msgspec.Struct, frozen=True):
    name: str
    normalised: bool  # its steps do not grow with the gradients, as Adam's do not
    method: Method  # how it would train apart under `auto`


class Written(msgspec.Struct, frozen=True):
    """A checkpoint that is now on disk."""

    path: str
    examples: int


class Changed(msgspec.Struct, frozen=True):
    """The settings that are in force after a `set`, and warnings for the user who sent it."""

    settings: Settings
    warnings: list[str]


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class FromWorker(Message, frozen=True):
    rank: int


class Connect(Message, frozen=True):
    """A worker has started. It has a rank only if the launcher gave it one. → Connected"""

    process: Process
    rank: int | None
    device: str | None


class CheckPath(FromWorker, frozen=True):
    """A worker is about to attach, and asks how to check its path to the center. → PathCheck"""

    layout: Layout
    weights_device: str


class PathChecked(FromWorker, frozen=True):
    """A worker reports its check on the scratch center. → None, or a refusal if it has failed"""

    finding: Finding


class Attach(FromWorker, frozen=True):
    """A worker has a model. → Attached, once there is a center to pull or it may provide one"""

    layout: Layout
    validates: bool
    rate: float | None


class Ready(FromWorker, frozen=True):
    """A worker's model holds the center. → Proceed, once all that start with it are ready too"""


class Epoch(FromWorker, frozen=True):
    """A worker gives an epoch's size, which is a guess if it has its own data loop. → None"""

    examples: int
    positions: int | None  # the data positions in an epoch, if the run hands out the batches


class Compare(FromWorker, frozen=True):
    """A worker names data that all workers must have alike. → None, or a refusal if they differ"""

    name: str
    fingerprint: int  # a digest of the worker's copy of that data


class FirstStep(FromWorker, frozen=True):
    """A worker describes its script after one step, so that the controller can advise. → None"""

    generators: dict[str, int]  # a digest of each random generator's state
    counts_epochs: bool
    follows_eta: bool
    uses_rate: bool  # some weights train at η, or at the default rate that stands in for it
    batch: int  # the examples of that step
    has_budget: bool
    budget_in_steps: bool
    optimizer: OptimizerKind | None
    queues: list[str]  # buffers of which that step has replaced a part
    rule: str | None  # the name of the script's own rule, if it has one


class Report(FromWorker, frozen=True):
    """A worker gives its latest metrics, and the share of the budget used. There is no reply."""

    metrics: Metrics
    progress: float


class GetSettings(FromWorker, frozen=True):
    """A worker has seen that the settings have changed, and asks for the new ones. → Sync"""


class OfferValidation(FromWorker, frozen=True):
    """A worker offers to do the validation that is due. → ValidationTask, or None if not needed"""


class Validated(FromWorker, frozen=True):
    """A worker gives the result of its ValidationTask. → None"""

    score: Score
    best: bool  # the score has beaten `to_beat`, and the center was saved
    step: int  # the run's step when the worker took its copy of the center
    syncs: int | None  # all workers' exchanges by then, if nothing else moves the center


class GetResults(FromWorker, frozen=True):
    """A worker asks for the results of validations, from number `first` on. → list[Result]"""

    first: int


class ClaimBatch(FromWorker, frozen=True):
    """A worker asks for a batch that another has left untrained.

    → the Span of one that begins before the data position `before`, or None
    """

    before: int
    batch_size: int


class AwaitBatches(FromWorker, frozen=True):
    """A worker has reached the end of the data at `before`, and waits for batches that others
    may leave untrained.

    → Proceed, once there are some or can be none; or None, which tells it to write its state for a
    checkpoint and ask again
    """

    before: int


class Arrive(FromWorker, frozen=True):
    """A worker is ready for a round. → RoundStart, once all have arrived"""

    progress: float = 0.0
    evidence: Evidence | None = None  # all workers' measurements, if they decide the warm-up's end


class Done(FromWorker, frozen=True):
    """A worker in a round has finished its pass, or the task that it was given.

    → Proceed, a ValidationTask or a HandOver; or None, which tells it to arrive again
    """

    problem: Problem | None = None
    examples: int = 0  # the worker's examples that the run has yet to count


class AwaitLockstep(FromWorker, frozen=True):
    """A worker that was called back to lockstep has sent its last steps to the center.

    → Proceed; or a HandOver, or None, which tells it to write its state for a checkpoint. After
    either of those it asks again
    """


class Saved(FromWorker, frozen=True):
    """A worker has written its state for a checkpoint, to `file` in the checkpoints' inbox.

    → None, unless the run ends with this checkpoint
    """

    file: str
    state: WorkerState
    problem: str | None


class Idle(FromWorker, frozen=True):
    """A worker will train no more. → a ValidationTask or, at the end, what `finish` returns"""


class Leave(FromWorker, frozen=True):
    """A worker leaves the run, with a problem if it has failed. → None"""

    problem: Problem | None
    done: bool = False  # the script has chosen to end its training


class Started(FromWorker, frozen=True):
    """The launcher has started a worker's process. There is no reply."""

    process: Process


class Exited(FromWorker, frozen=True):
    """The launcher has seen a worker's process end. → whether to start it again"""

    returncode: int
    last_words: str


IncidentKind = Literal["note", "switch", "return", "warning"]


class Incident(msgspec.Struct, frozen=True):
    """Something that has changed how the ranks of a DDP script train."""

    kind: IncidentKind
    step: int
    text: str


class Orders(msgspec.Struct, frozen=True):
    """All that the user has asked of a DDP script's ranks so far."""

    changes: list[dict[str, Any]] = []  # one for each `set`
    saves: int = 0


class RankStatus(Message, frozen=True):
    """How one rank of a DDP script is doing. → Orders"""

    rank: int
    ranks: int  # on all machines
    process: Process
    device: str
    steps: int
    examples: int
    exchanges: int
    seconds: float
    wait_seconds: float
    sync: Settings
    rate: float | None  # the optimizer's default
    step_seconds: tuple[float, float] | None  # as DDP's, and in the chosen bits
    verdict: list[str]
    incidents: list[Incident]
    saves: int  # of those ordered, that it has carried out
    save_failure: str | None


class JobEnded(Message, frozen=True):
    """From the launcher of a DDP script: its job has ended. → None"""

    state: Literal["finished", "interrupted", "failed"]
    reason: str


class Status(Message, frozen=True):
    """The user asks how the run stands. → Summary"""


class Valid(Message, frozen=True):
    """The user asks for a validation of the center. → Score, or None if the run ends first"""


class Save(Message, frozen=True):
    """The user asks for a checkpoint. → Written, or None if the run ends first"""


class Stop(Message, frozen=True):
    """The user asks the run to finish. → Summary, at once"""


class Set(Message, frozen=True):
    """The user changes α, β, ρ, τ or η. → Changed, or None if the run has ended"""

    changes: dict[str, Any]


class Custom(Message, frozen=True):
    """A script calls a command that the user has added to the controller. → what it returns"""

    name: str
    payload: Any


Arrival = CheckPath | PathChecked | Attach | Ready
Round = Arrive | Done | AwaitLockstep
Data = Epoch | Compare | ClaimBatch | AwaitBatches
Validation = OfferValidation | Validated | GetResults
Training = Round | Data | Validation | FirstStep | Report | GetSettings | Saved
Command = Status | Valid | Save | Stop | Set | Custom
OfDDP = RankStatus | JobEnded
Launching = Started | Exited
Request = Launching | Connect | Arrival | Training | Idle | Leave | OfDDP | Command
