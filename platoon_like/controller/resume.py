"""What a checkpoint means for a run that may have other workers and other settings."""

from collections.abc import Collection

from msgspec.structs import replace

from platoon_like.config.resolve import STRENGTHS
from platoon_like.config.schema import Config, Sync
from platoon_like.config.settings import is_stale
from platoon_like.ipc.block import STREAM_EPOCH, Block
from platoon_like.ipc.messages import AT_THE_START, SavedState, WorkerState
from platoon_like.run import checkpoint
from platoon_like.run.checkpoint import Checkpoint, Position


def live_settings(saved: Checkpoint, now: Sync, flagged: Collection[str]) -> Sync:
    """The settings to resume with. A live `set` stays, unless a flag or the file changes it."""
    before, live = saved.config.sync, saved.manifest.live
    kept: dict[str, object] = {}
    for group in (STRENGTHS, ("sync.tau",), ("sync.eta",)):
        names = [key.removeprefix("sync.") for key in group]
        edited = any(getattr(now, name) != getattr(before, name) for name in names)
        if now.rule == live.rule and not edited and not set(group) & set(flagged):
            kept |= {name: getattr(live, name) for name in names}
    return replace(now, **kept)


def position(saved: Checkpoint, config: Config) -> Position:
    """Where in the data the run goes on. In doubt, a batch is repeated and never skipped."""
    now, states = saved.manifest.position, saved.manifest.states
    if saved.config.run.deterministic:
        ranks = range(len(saved.config.run.devices))
        ends = [states[rank].position if rank in states else now.cursor for rank in ranks]
        return replace(now, cursor=min(ends), owed=[])
    if config.run.deterministic:
        first = min((begin for begin, _ in now.owed), default=now.cursor)
        return replace(now, cursor=first, owed=[])
    # A worker may have begun an epoch after the cursor was noted, and will not go back.
    size, latest = now.epoch_size or 0, max((state.epoch for state in states.values()), default=0)
    if now.cursor < latest * size:
        epochs = range(now.cursor // size, latest)
        rest = [(max(now.cursor, epoch * size), (epoch + 1) * size) for epoch in epochs]
        return replace(now, cursor=latest * size, owed=[*now.owed, *rest])
    return now


def restore_slots(saved: Checkpoint, config: Config, block: Block) -> None:
    """Set each rank's counters from the checkpoint. The cursor must have been restored first."""
    size, states = len(config.run.devices), saved.manifest.states
    block.all_syncs, adopted = saved.manifest.all_syncs, saved.manifest.adopted
    block.streams = bool(streams := _stream_positions(saved))
    reshuffled = _reshuffled(saved, config)
    for rank, slot in enumerate(block.slots[:size]):
        donor, slot.position = _donor(saved, config, rank), block.cursor
        if streams:
            slowest = min(streams.values())
            slot.position = slowest if reshuffled else streams.get(rank, slowest)
        elif _is_own(saved, config, rank):
            slot.position = states[rank].position
        if state := adopted or (None if donor is None else states[donor]):
            _take_epochs(block, rank, state, _is_own(saved, config, rank))
        slot.synced_position = slot.position
    for worker in saved.manifest.workers:
        if worker.rank < size:
            slot = block.slots[worker.rank]
            counts = worker if adopted else states.get(worker.rank, worker)
            slot.steps = slot.synced_at = counts.steps
            slot.syncs = counts.syncs
            slot.sync_seconds, slot.wait_seconds = worker.sync_seconds, worker.wait_seconds
            slot.validation_seconds = worker.validation_seconds
            slot.distance, slot.staleness = worker.distance or 0.0, worker.staleness
    block.round_steps = _all_steps(saved, size)
    block.earlier_steps = block.round_steps - block.steps_taken


def inherit(
    latest: Checkpoint | None, config: Config, block: Block, rank: int, resuming: bool
) -> SavedState | None:
    """Say what an attaching worker takes from the checkpoint, and set its epoch to match.

    A worker that is `resuming` carries on where the saved worker of its rank was. A restarted
    worker or a new rank takes only an optimizer and `state`, and starts from the center.
    """
    slot, donor = block.slots[rank], _donor(latest, config, rank) if latest else None
    state = latest.manifest.states[donor] if latest and donor is not None else None
    # With the run's own batches, an epoch that is over is simply empty, which brings a
    # scheduler up to date. A script with data of its own would really train them again.
    if block.cursor or block.streams or slot.position:
        _take_epochs(block, rank, state or AT_THE_START, _is_own(latest, config, rank))
        _reopen_the_last_epoch(config, block, rank)
    if latest is None:
        return None
    adopted = latest.folder / checkpoint.OPTIMIZERS
    optimizers = str(adopted) if adopted.exists() else None
    if donor is None or state is None:
        return SavedState(None, optimizers)
    own = resuming and donor == rank
    stale = is_stale(block.all_syncs - state.all_syncs, len(latest.config.run.devices))
    apart = config.run.deterministic or (config.sync.kind.elastic and not stale)
    carries_on = own and not latest.manifest.adopted
    path = str(latest.folder / checkpoint.worker_file(donor))
    return SavedState(path, optimizers, carries_on and apart, local=own, random=carries_on)


def _take_epochs(block: Block, rank: int, state: WorkerState, own: bool) -> None:
    """Set a rank's epoch counters from a saved state.

    Another worker's state may be of a later epoch than this rank's stream has reached. The rank
    then goes back, since nobody else reads its share of the stream.
    """
    slot = block.slots[rank]
    ahead = max(state.epoch - slot.position // STREAM_EPOCH, 0) if block.streams and not own else 0
    slot.epoch, slot.script_epoch = state.epoch - ahead, max(state.script_epoch - ahead, 0)


def _reopen_the_last_epoch(config: Config, block: Block, rank: int) -> None:
    """A worker that is through `stop.epochs` runs the last one again if batches are still owed."""
    slot, limit = block.slots[rank], config.stop.epochs
    if limit and slot.epoch >= limit and block.owed_from < limit * block.epoch_size:
        back = slot.epoch - limit + 1
        slot.epoch, slot.script_epoch = limit - 1, max(slot.script_epoch - back, 0)


def _all_steps(saved: Checkpoint, size: int) -> int:
    """All workers' steps so far. Under a budget of steps, they scale with the number of workers."""
    if (steps := saved.manifest.position.steps) is None:
        steps = sum(worker.steps for worker in saved.manifest.workers)
    if saved.manifest.position.budget_in_steps:
        return steps * size // len(saved.config.run.devices)
    return steps


def _donor(saved: Checkpoint, config: Config, rank: int) -> int | None:
    """The saved rank whose state `rank` loads: its own, or else the one that is furthest behind."""
    states = saved.states
    if rank in states and not _reshuffled(saved, config):
        return rank
    return min(states, key=lambda rank: (states[rank].epoch, rank), default=None)


def _is_own(saved: Checkpoint | None, config: Config, rank: int) -> bool:
    """Whether the rank's saved state tells its place in the data."""
    if saved is None or saved.manifest.adopted:
        return False
    return rank in saved.states and not _reshuffled(saved, config)


def _reshuffled(saved: Checkpoint, config: Config) -> bool:
    """Whether the round-robin order has begun, ended or changed its number of workers."""
    runs, streams = (saved.config.run, config.run), bool(_stream_positions(saved))
    before, now = ((run.deterministic or streams) * len(run.devices) for run in runs)
    return before != now


def _stream_positions(saved: Checkpoint) -> dict[int, int]:
    """Each rank's position if the data is a stream: the later of the manifest's and its file's."""
    manifest, found = saved.manifest, dict(enumerate(saved.manifest.position.streams))
    if manifest.position.epoch_size:
        return {}
    if adopted := manifest.adopted:
        return found or ({0: adopted.position} if adopted.position else {})
    if found or any(state.position for state in manifest.states.values()):
        for rank, state in manifest.states.items():
            found[rank] = max(found.get(rank, 0), state.position, state.epoch * STREAM_EPOCH)
    return found
