"""What controllers tell each other. Every message reaches all of them, in order."""

import enum

import msgspec

from platoon_like.center.layout import Layout
from platoon_like.config.schema import Sync
from platoon_like.config.warmup import Timings
from platoon_like.controller.lifecycle import Ending
from platoon_like.ipc.notes import LockstepNote
from platoon_like.ipc.scores import Score
from platoon_like.run.checkpoint import Place, ValidationState


class MachineStage(enum.IntEnum):
    STARTING = enum.auto()
    READY = enum.auto()  # it has a center, which on machine 0 holds the first weights
    TRAINING = enum.auto()
    PAUSED = enum.auto()  # its workers wait for batches, or are being restarted
    OVER = enum.auto()


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class ModelDescription(Message, frozen=True):
    """A machine's model and config, which it sends before it says that it is READY."""

    layout: Layout
    config: str  # as TOML


class MachineState(Message, frozen=True):
    stage: MachineStage = MachineStage.STARTING
    lockstep: bool = False  # it is in lockstep, or its workers are gathered to go back to that
    returns: int = 0  # how often they have gathered in this attempt
    has_state: bool = False  # it has an optimizer's state for all machines to go back with

    @property
    def averages(self) -> bool:
        """Whether the other machines must wait for this machine's gradients."""
        return self.lockstep and self.stage in (MachineStage.READY, MachineStage.TRAINING)


class PlaceReport(Message, frozen=True):
    """How far a machine has come in its data. The next whole join carries its work up to there."""

    place: Place
    examples: int  # the machine's own up to that place, since this attempt began
    progress: float
    epoch_examples: int | None
    fingerprints: dict[str, int]


class Stop(Message, frozen=True):
    reason: str
    asked: bool


class Set(Message, frozen=True):
    sync: Sync


class Return(Message, frozen=True):
    """Machine 0 calls all workers back to lockstep."""

    timings: Timings


class Validated(Message, frozen=True):
    state: ValidationState  # with the new results only
    best: Score | None


AnyMessage = (
    ModelDescription | MachineState | PlaceReport | Stop | Set | Return | Validated | Ending
)


class Contribution(msgspec.Struct, frozen=True, array_like=True):
    """What one machine sends to all in a talk. The counts are its own, since this attempt began."""

    messages: list[AnyMessage]
    examples: int
    steps: int
    syncs: int
    note: LockstepNote | None  # given if its workers have summed their gradients, and wait
    wants_one_bit: bool = False


class News(msgspec.Struct):
    """The outcome of one talk, which the network's thread hands to the controller's loop."""

    messages: list[tuple[int, AnyMessage]] = []  # each with the machine that sent it
    joined: list[int] = []  # the machines whose work, up to their latest reports, is here now
    started: bool = False  # every center now holds machine 0's weights
    returned: bool = False  # all machines have gathered, and every center now holds their mean
    donor: int | None = None  # the machine whose optimizer state all take at that return
    finished: bool = False  # every center holds the result
    failure: Ending | None = None
