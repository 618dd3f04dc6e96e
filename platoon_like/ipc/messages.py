"""What is said to the controller. Each request's docstring ends with its reply."""

from typing import Any, Literal

import msgspec

from platoon_like.center.integrity import Finding
from platoon_like.center.layout import Layout
from platoon_like.center.passes import Turn
from platoon_like.center.store import Handle
from platoon_like.config.machines import Machines
from platoon_like.config.settings import Settings
from platoon_like.config.warmup import Evidence
from platoon_like.errors import Error, UsageError
from platoon_like.hardware.affinity import Affinity
from platoon_like.ipc.block import Phase
from platoon_like.ipc.scores import Metrics, Score
from platoon_like.system.process import Process


class Problem(msgspec.Struct, frozen=True):
    message: str
    exit_status: int = 1
    fatal: bool = False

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
    pending: bool = False  # the center's place is not settled yet: ask again
    handle: Handle | None = None  # a scratch center to visit, unless the path needs no check


class SavedState(msgspec.Struct, frozen=True):
    """A worker's file in a checkpoint, and what to take from it beside optimizer and `state`."""

    path: str | None
    optimizers: str | None  # the newer file of a worker on another machine, to take those from
    weights: bool = False
    local: bool = False  # tensors
    random: bool = False  # state


class Attached(msgspec.Struct, frozen=True):
    handle: Handle
    provide: bool  # whether this worker's weights become the center
    saved_state: SavedState | None


class ValidationTask(msgspec.Struct, frozen=True, tag=True):
    """Validate the center, and save it if the metric is better than `to_beat`."""

    to_beat: float | None


class HandOver(msgspec.Struct, frozen=True, tag=True):
    """Write the optimizer's state for the workers that are about to come into lockstep."""


class RoundStart(msgspec.Struct, frozen=True):
    """A worker's part in a round."""

    turn: Turn
    alpha: float | None


class Proceed(msgspec.Struct, frozen=True, tag=True):
    """Go on training. In an ordered run, this is how until the next round."""

    phase: Phase
    settings: Settings
    stop: bool
    save: bool = False
    pull: bool = False  # the center has moved since this worker took it
    batches: bool = False  # some have come back from another worker
    take_over: str | None = None  # another worker's file, with the optimizer's state to go on from


class WorkerState(msgspec.Struct, frozen=True):
    """A worker's counters when it wrote its file. They are as in its Slot."""

    steps: int
    syncs: int
    epoch: int
    position: int
    all_syncs: int  # every worker's, to tell how stale its weights have become
    script_epoch: int = msgspec.field(name="laps")
    lockstep_examples: int | None = None  # the run's, if all workers had this optimizer state


AT_THE_START = WorkerState(0, 0, 0, 0, 0, 0)


class OptimizerKind(msgspec.Struct, frozen=True):
    name: str
    normalised: bool  # its steps do not grow with the gradients, as Adam's do not


class Fingerprint(msgspec.Struct, frozen=True):
    digest: int
    drawn: int  # tells apart the random numbers that scripts have drawn before they were seeded


class Written(msgspec.Struct, frozen=True):
    """A checkpoint."""

    path: str
    examples: int


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class FromWorker(Message, frozen=True):
    rank: int


class Connect(Message, frozen=True):
    """A worker starts. Only the launcher gives ranks. → Connected"""

    process: Process
    rank: int | None
    device: str | None


class Configure(FromWorker, frozen=True):
    """Its script has defaults of its own for some keys. → None, once resolved.toml has them"""

    defaults: dict[str, Any]


class CheckPath(FromWorker, frozen=True):
    """It is about to attach. → PathCheck"""

    layout: Layout
    weights_device: str


class PathChecked(FromWorker, frozen=True):
    """What it found on its visit. → None, or a refusal"""

    finding: Finding


class Attach(FromWorker, frozen=True):
    """It has a model. → Attached, once there is a center to pull or it may provide one"""

    layout: Layout
    validates: bool
    rate: float | None
    paced: bool = False  # the script says when to validate


class Ready(FromWorker, frozen=True):
    """It holds the center. → Proceed, once those launched with it do too"""


class Epoch(FromWorker, frozen=True):
    """The size of an epoch, which is a guess unless the run hands out the batches. → None"""

    examples: int
    positions: int | None  # that the run deals out


class Compare(FromWorker, frozen=True):
    """Something of the script's data that all workers must have alike. → None, or a refusal"""

    name: str
    fingerprint: Fingerprint


class FirstStep(FromWorker, frozen=True):
    """How the script behaves, so that the controller can warn of surprises. → None"""

    generators: dict[str, int]  # a digest of each random generator's state
    counts_epochs: bool
    follows_eta: bool
    uses_rate: bool  # some weights train at η, or at the default rate that stands in for it
    batch: int  # the examples of that step
    has_budget: bool
    budget_in_steps: bool
    optimizer: OptimizerKind | None
    queues: list[str]  # buffers of which that step has replaced a part
    rule: str | None  # the name of its own


class Report(FromWorker, frozen=True):
    """The latest metrics given to `step`, and the share of the budget used. No reply."""

    metrics: Metrics
    progress: float


class GetSettings(FromWorker, frozen=True):
    """The settings have changed. → Sync"""


class OfferValidation(FromWorker, frozen=True):
    """A validation is due, and it could do it. → ValidationTask or None"""

    insist: bool = False  # by the script's own count, whatever the controller's


class Validated(FromWorker, frozen=True):
    """The result of its ValidationTask. → None"""

    score: Score | None  # unless it has not been scored after all
    best: bool = False  # it has beaten `to_beat`, and was saved
    step: int = 0  # the run's, at the snapshot
    syncs: int | None = None  # all workers' by then, if the center moves only by those


class GetResults(FromWorker, frozen=True):
    """→ the run's Results, from number `first` on"""

    first: int


class ClaimBatch(FromWorker, frozen=True):
    """Batches have come back. → the Span of one that begins `before` there, or None"""

    before: int
    batch_size: int


class AwaitBatches(FromWorker, frozen=True):
    """The data ends at `before`, and it has no more. → Proceed, once batches have come back or
    none can; or None, to write its state for a checkpoint and ask again
    """

    before: int


class Arrive(FromWorker, frozen=True):
    """It is ready for a round. → RoundStart, once all have arrived"""

    progress: float = 0.0
    evidence: Evidence | None = None  # of the whole run, if that decides when its warm-up ends


class Done(FromWorker, frozen=True):
    """Its pass or its task is over. → Proceed, a task, or None to arrive again"""

    problem: Problem | None = None
    examples: int = 0  # that the run has yet to count


class Saved(FromWorker, frozen=True):
    """It has written its state to `file` in the inbox. → None, unless the run ends with that"""

    file: str
    state: WorkerState
    problem: str | None


class Idle(FromWorker, frozen=True):
    """It will train no more. → a ValidationTask, or at the end whether it is the chosen one"""


class Leave(FromWorker, frozen=True):
    """→ None"""

    problem: Problem | None
    done: bool = False  # the script has chosen to end its training


class Started(FromWorker, frozen=True):
    """From the launcher: the worker's process has begun. No reply."""

    process: Process


class Exited(FromWorker, frozen=True):
    """From the launcher: the worker's process has ended. → whether to start it again"""

    returncode: int
    last_words: str


class Located(FromWorker, frozen=True):
    """Under torchrun, as are the next five: the machines that the ranks are on. → None"""

    machines: Machines


class Stays(FromWorker, frozen=True):
    """Why they are with DDP. → None"""

    reason: str | None  # unless the script has no DDP module
    for_good: bool


class Switched(FromWorker, frozen=True):
    """They have left it. → None"""

    step: int
    reason: str


class Timed(FromWorker, frozen=True):
    """They have timed enough steps since, and go on. → None"""

    one_bit: bool = False  # the machines have come to send that


class Returned(FromWorker, frozen=True):
    """They have gone back to it, and have closed the center. → None"""

    step: int
    reason: str


class Remark(FromWorker, frozen=True):
    """A warning for the user. → None"""

    text: str


class TorchrunEnded(Message, frozen=True):
    """From the launcher. → None"""

    state: Literal["finished", "interrupted", "failed"]
    reason: str


class Status(Message, frozen=True):
    """→ Summary"""


class Valid(Message, frozen=True):
    """→ Score, or None if the run ends first"""


class Save(Message, frozen=True):
    """→ Written, or None if the run ends first"""


class Stop(Message, frozen=True):
    """→ Summary"""


class Set(Message, frozen=True):
    """→ Settings"""

    changes: dict[str, Any]


class Custom(Message, frozen=True):
    """→ whatever the user's command returns"""

    name: str
    payload: Any


Arrival = CheckPath | PathChecked | Attach | Ready
Round = Arrive | Done
Data = Epoch | Compare | ClaimBatch | AwaitBatches
Validation = OfferValidation | Validated | GetResults
Training = Round | Data | Validation | FirstStep | Report | GetSettings | Saved
Command = Status | Valid | Save | Stop | Set | Custom
News = Located | Stays | Switched | Timed | Returned | Remark
Launching = Started | Exited | TorchrunEnded
Request = Launching | Connect | Configure | Arrival | Training | Idle | Leave | News | Command
