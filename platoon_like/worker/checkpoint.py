"""A worker's own part of a checkpoint: weights, optimizer, `state` objects and random state."""

import contextlib
import secrets
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.messages import WorkerState
from platoon_like.run import weights as files
from platoon_like.worker import serialize
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.connection import Connection
from platoon_like.worker.epoch_schedulers import EpochSchedulers
from platoon_like.worker.exchange.replica import Replica
from platoon_like.worker.phases.recent import RecentGradients
from platoon_like.worker.schedules import Schedule

WEIGHTS = "weights."


def checked_state(state: Mapping[str, Any] | None, schedulers: list[Any]) -> Mapping[str, Any]:
    """Return `attach`'s `state`, or refuse it now if a checkpoint could not hold it."""
    if not isinstance(state := state or {}, Mapping):
        raise Error(f'state must be a dict like {{"scaler": scaler}}, not {state!r:.80}')
    for name, thing in state.items():
        if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            raise Error(f"state[{name!r}] needs the methods state_dict and load_state_dict")
        if any(thing is scheduler for scheduler in schedulers):
            raise Error(f"state[{name!r}] is also in scheduler=, which checkpoints it; drop one")
    serialize.check({name: thing.state_dict() for name, thing in state.items()})
    return state


def named_objects(
    state: Mapping[str, Any], optimizers: list[Any], schedules: list[Schedule]
) -> dict[str, Any]:
    """The script's objects, under the names that checkpoints and messages have for them."""
    things = {f"state[{name!r}]": thing for name, thing in state.items()}
    kinds = [(f"the {type(optimizer).__name__} optimizer", optimizer) for optimizer in optimizers]
    kinds += [(f"the {schedule.name} scheduler", schedule) for schedule in schedules]
    seen = Counter[str]()
    for kind, thing in kinds:
        seen[kind] += 1
        things[kind if seen[kind] == 1 else f"{kind} number {seen[kind]}"] = thing
    return things


class Checkpointer:
    """Saves and restores one worker's state, and hands its optimizer state to other workers."""

    def __init__(self, connection: Connection, replica: Replica, things: dict[str, Any]) -> None:
        self._connection, self._replica = connection, replica
        self._things, self._slot = things | replica.model.own_state(), connection.slot
        self._number = connection.block.checkpoint  # the last checkpoint that it saved for
        self._first_step = self._check_at = connection.slot.steps
        self._loaded: str | None = None  # the file that this worker was restored from
        self._schedulers = EpochSchedulers([])  # those that were restored
        self._steps_saved = 0 if connection.restarts else self._first_step
        self.recent_gradients = RecentGradients()

    @property
    def asked(self) -> bool:
        """Whether the controller has begun a checkpoint that this worker has yet to save for."""
        return bool(self._number != self._connection.block.checkpoint)

    def check_if_due(self) -> None:
        """Warn of state that could not be saved, after the first step and ever more rarely later.

        One check at the start would not do, because an optimizer makes its state as it trains.
        """
        if (steps := self._slot.steps) > self._check_at:
            self._check_at = steps + 3 * (steps - self._first_step)
            self._state_dicts(self._things)
            self._warn_of_step_counters()

    def save_if_stale(self) -> None:
        if self._slot.steps > self._steps_saved:
            self.save()

    def save(self) -> None:
        """Write this worker's file for the next checkpoint. After an interruption, exit."""
        connection, slot, weights = self._connection, self._slot, self._replica.copy_out()
        self._number, self._steps_saved = connection.block.checkpoint, slot.steps
        state = WorkerState(
            steps=slot.steps,
            syncs=slot.syncs,
            epoch=slot.resume_epoch,
            position=slot.position,
            all_syncs=connection.block.all_syncs,
            script_epoch=slot.script_epoch,
        )
        path = connection.run.checkpoints.inbox / secrets.token_hex(8)
        blobs = weights.blobs(WEIGHTS) | self._replica.memory()
        random = frameworks.random_state(connection.device)
        problem = self._write(path, self._things, blobs, random=random, epochs=slot.script_epoch)
        connection.ask(messages.Saved(connection.rank, path.name, state, problem))

    def hand_over(self) -> None:
        """Write what a worker needs, beside the weights, to take the same steps as this one."""
        path = self._connection.run.checkpoints.handover
        path.unlink(missing_ok=True)
        if problem := self._write(path, self._shared(), {}):
            warnings.warn(f"the optimizer's state is not handed over: {problem}", stacklevel=1)

    def take_over(self, path: str) -> None:
        """Load the optimizers and step schedulers from another worker's file, and nothing else."""
        if path == self._loaded:
            return
        if not Path(path).exists():
            warnings.warn("this worker goes on with an optimizer state of its own", stacklevel=1)
            return
        blobs = files.read(Path(path))
        for name in self._state_dicts(self._shared()):  # or a GPU would hold two states at once
            frameworks.drop_state(self._things[name])
        theirs = serialize.unpack(blobs, self._connection.device)
        saved, shared = theirs["things"], theirs.get("shared", self._shared())
        things = {
            name: thing
            for name, thing in self._things.items()
            if name in shared and name in saved and _can_load(thing, saved[name])
        }
        # A scheduler that the script steps once an epoch builds on the rates that it has set.
        counts_steps = any(map(_is_scheduler, things.values()))
        with _keeping_rates([] if counts_steps else things.values()):
            _load(things, saved, "another worker's state")
        self._load_measures(theirs)

    def restore(self, saved_state: messages.SavedState) -> None:
        if saved_state.path:
            self._restore_own(saved_state.path, saved_state)
        if saved_state.optimizers and _groups(self._things.values()):
            self.take_over(saved_state.optimizers)
        self._loaded = saved_state.path

    def repeat_an_epoch(self) -> None:
        """The worker has just gone back by one epoch, so take its schedulers with it."""
        self._schedulers.go_back(self._slot.script_epoch + 1, to=self._slot.script_epoch)

    def _restore_own(self, path: str, saved_state: messages.SavedState) -> None:
        saved, replica = files.read(Path(path)), self._replica
        own = serialize.unpack(saved, self._connection.device)
        only_optimizers = all(hasattr(thing, "param_groups") for thing in self._things.values())
        scheduled = only_optimizers and any(
            "initial_lr" in g for g in _groups(self._things.values())
        )
        replayed = {
            name
            for name, thing in self._things.items()
            if isinstance(thing, Schedule) and not _can_load(thing, own["things"].get(name))
        }
        things = {name: thing for name, thing in self._things.items() if name not in replayed}
        self._schedulers = EpochSchedulers(
            t for t in things.values() if not isinstance(t, Schedule)
        )
        with _keeping_rates([self._things[name].scheduler.optimizer for name in replayed]):
            _load(things, own["things"], "the checkpoint")
        self._schedulers.go_back(own.get("epochs", 0), to=self._slot.script_epoch)
        self._load_measures(own)
        if scheduled:
            warnings.warn(
                "the optimizer has a scheduler, which begins again unless it is given to "
                "attach() as scheduler= or, if the script steps it, in state=",
                stacklevel=1,
            )
        has_local = any(tensor.local for tensor in replica.layout.tensors)
        if saved_state.weights or (saved_state.local and has_local):
            weights = files.HostWeights(replica.layout, saved, WEIGHTS)
            replica.copy_in(weights, only_local=not saved_state.weights)
        if saved_state.weights:
            replica.load_memory(saved)
        if saved_state.random:
            frameworks.set_random_state(own["random"], self._connection.device)

    def _write(
        self, path: Path, things: dict[str, Any], blobs: dict[str, files.Blob], **more: Any
    ) -> str | None:
        """Write the objects' state and `blobs` to `path`. Return the reason if that fails."""
        optimizers, self._slot.saving = self._replica.model.optimizers, True
        try:
            tree = {"things": self._state_dicts(things), "shared": list(self._shared()), **more}
            if optimizers:
                tree |= {"own_steps": optimizers.own_steps, **vars(self.recent_gradients)}
            with contextlib.suppress(OSError):  # if the folder is missing, the write says why
                path.parent.mkdir(parents=True)
            files.write(path, blobs | serialize.pack(tree), {})
        except Error as error:
            return str(error)
        finally:
            self._slot.saving = False
        return None

    def _load_measures(self, tree: dict[str, Any]) -> None:
        if optimizers := self._replica.model.optimizers:
            optimizers.own_steps = tree.get("own_steps", 0)
            kept = {key: tree[key] for key in vars(self.recent_gradients) if key in tree}
            self.recent_gradients = RecentGradients(**kept)

    def _shared(self) -> dict[str, Any]:
        """The objects that one worker hands over to another: optimizers and step schedulers.

        A scheduler that counts epochs catches up by itself. A script with no PyTorch optimizer
        keeps its own among the `state` objects, so all of those are handed over.
        """
        if not _groups(self._things.values()):
            return self._things
        return {
            name: thing
            for name, thing in self._things.items()
            if isinstance(thing, Schedule)
            or hasattr(thing, "param_groups")
            or self._counts_steps(thing)
        }

    def _counts_steps(self, thing: Any) -> bool:
        return bool(getattr(thing, "last_epoch", 0) > self._slot.script_epoch + 1)

    def _warn_of_step_counters(self) -> None:
        connection = self._connection
        in_step = connection.machines.size == 1 or connection.config.ordered
        for name, thing in self._things.items():
            if not in_step and self._counts_steps(thing) and thing.last_epoch == self._slot.steps:
                warnings.warn(
                    f"{name} counts this worker's own steps, and workers take different numbers "
                    "of them; give it to attach() as scheduler=, and do not step it",
                    stacklevel=1,
                )

    def _state_dicts(self, things: dict[str, Any]) -> dict[str, Any]:
        """Collect the objects' state dicts, and warn of any that cannot be saved.

        Those are left out, since an incomplete checkpoint is worth more than none.
        """
        state_dicts = {}
        for name, thing in things.items():
            try:
                serialize.check(state_dict := thing.state_dict())
                state_dicts[name] = state_dict
            except Exception as error:
                cause = messages.Problem.of(error).message
                text = f"checkpoints leave out {name}, which a resume starts afresh: {cause}"
                warnings.warn(text, stacklevel=1)
        return state_dicts


def _load(things: dict[str, Any], state_dicts: dict[str, Any], source: str) -> None:
    for name, thing in things.items():
        if name not in state_dicts:
            warnings.warn(f"{name} is not in {source}, and starts afresh", stacklevel=1)
            continue
        try:
            frameworks.load_state(thing, state_dicts[name])
        except (ValueError, KeyError, RuntimeError) as error:
            raise Error(f"{name} does not fit {source}: {error}") from None


def _can_load(thing: Any, state: Any) -> bool:
    return not isinstance(thing, Schedule) or (state is not None and thing.can_load(state))


def _is_scheduler(thing: Any) -> bool:
    return isinstance(thing, Schedule) or hasattr(thing, "last_epoch")


@contextlib.contextmanager
def _keeping_rates(things: Collection[Any]) -> Iterator[None]:
    rates = [group.get("lr") for group in _groups(things)]
    yield
    for group, rate in zip(_groups(things), rates, strict=True):
        group["lr"] = rate


def _groups(things: Iterable[Any]) -> list[dict[str, Any]]:
    return [group for thing in things for group in getattr(thing, "param_groups", [])]
