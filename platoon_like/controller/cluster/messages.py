"""What controllers tell each other. Every message reaches all of them, in order."""

import enum

import msgspec

from platoon_like.center.layout import Layout
from platoon_like.config.schema import Sync
from platoon_like.controller.lifecycle import Ending
from platoon_like.ipc.notes import LockstepNote
from platoon_like.ipc.scores import Score
from platoon_like.run.checkpoint import Place, ValidationState


class Stage(enum.IntEnum):
    STARTING = enum.auto()
    READY = enum.auto()  # it has a center, which on the lead holds the first weights
    TRAINING = enum.auto()
    PAUSED = enum.auto()  # its workers wait for batches, or are being restarted
    OVER = enum.auto()


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Model(Message, frozen=True):
    """It comes before READY."""

    layout: Layout
    config: str  # as TOML, with the script's defaults


class State(Message, frozen=True):
    stage: Stage = Stage.STARTING
    lockstep: bool = False

    @property
    def averages(self) -> bool:
        """Whether the others must wait for its gradients."""
        return self.lockstep and self.stage in (Stage.READY, Stage.TRAINING)


class Report(Message, frozen=True):
    place: Place
    examples: int  # its own up to that place, since this attempt began
    progress: float
    epoch_examples: int | None
    fingerprints: dict[str, int]


class Stop(Message, frozen=True):
    reason: str
    asked: bool


class Set(Message, frozen=True):
    sync: Sync


class Validated(Message, frozen=True):
    state: ValidationState  # with the new results only
    best: Score | None


AnyMessage = Model | State | Report | Stop | Set | Validated | Ending


class Contribution(msgspec.Struct, frozen=True, array_like=True):
    """One machine's part when all talk. The counts are its own, since this attempt began."""

    messages: list[AnyMessage]
    examples: int
    steps: int
    syncs: int
    note: LockstepNote | None  # its workers have summed their gradients, and wait
    wants_one_bit: bool = False


class News(msgspec.Struct):
    """What has come of one such talk, from the network's thread to the controller's loop."""

    messages: list[tuple[int, AnyMessage]] = []  # each after its machine
    joined: list[int] = []  # the machines whose work, up to their latest reports, is here now
    started: bool = False  # every center holds the lead's
    finished: bool = False  # every center holds the result
    failure: Ending | None = None
