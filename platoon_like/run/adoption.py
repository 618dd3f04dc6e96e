"""Resuming on several machines. All of them adopt the newest checkpoint that any one has."""

import shutil

from msgspec.structs import replace

from platoon_like.config import resolve
from platoon_like.config.machines import Machines, with_own_keys
from platoon_like.config.schema import Config
from platoon_like.ipc.block import STREAM_EPOCH
from platoon_like.ipc.messages import AT_THE_START, WorkerState
from platoon_like.run.checkpoint import CENTER, OPTIMIZERS, Checkpoint, Manifest, Place, worker_file
from platoon_like.run.directory import RunDir


def adopt(run: RunDir, config: Config, machines: Machines, saved: Checkpoint, source: int) -> None:
    """Write a checkpoint for this machine from `saved`, which is machine `source`'s.

    It has that machine's center and optimizers, and this machine's place in the data as far as
    that center has its work. This machine's workers keep their own files, if they have any.
    """
    own, _ = run.checkpoints.examine()
    manifest = _translated(saved, config, machines, source, own.states if own else {})
    with run.checkpoints.writing(manifest) as (folder, _):
        shutil.copyfile(saved.folder / CENTER, folder / CENTER)
        if name := _file_with_optimizers(saved):
            shutil.copyfile(saved.folder / name, folder / OPTIMIZERS)
        for name in map(worker_file, manifest.states):
            assert own
            shutil.copyfile(own.folder / name, folder / name)
    if not run.used():
        run.claim(config, machines)


def _translated(
    saved: Checkpoint,
    config: Config,
    machines: Machines,
    source: int,
    states: dict[int, WorkerState],
) -> Manifest:
    manifest, theirs = saved.manifest, saved.manifest.position
    behind = manifest.adopted or min(
        saved.states.values(), key=lambda s: (s.epoch, s.position), default=AT_THE_START
    )
    spans = theirs.epoch_size, theirs.cursor, theirs.owed
    place = Place(*spans, behind, manifest.workers, streams=theirs.streams)
    others = theirs.others | {source: place}
    place = others.pop(machines.index, Place(None, 0, [], AT_THE_START, []))
    position = replace(
        theirs,
        epoch_size=place.epoch_size,
        cursor=place.cursor,
        owed=place.owed,
        steps=(theirs.steps or 0) * machines.own // machines.workers[source],
        others=others,
        streams=place.streams,
    )
    return replace(
        manifest,
        config=resolve.dump(with_own_keys(saved.config, config)),
        position=position,
        # A restart gives new seeds, and the center may have had what the old ones would draw.
        workers=[replace(worker, restarts=worker.restarts + 1) for worker in place.workers],
        states={rank: _not_beyond(place, state, rank) for rank, state in states.items()},
        adopted=place.behind,
    )


def _not_beyond(place: Place, state: WorkerState, rank: int) -> WorkerState:
    """Take a worker's counters back to the first epoch of which the adopted center lacks a part.

    The worker may have trained on long after the last join. That work is not in this center, so
    it must not count as done.
    """
    if place.epoch_size:
        position = min([place.cursor, *(begin for begin, _ in place.owed)])
        epoch = position // place.epoch_size
    elif place.streams:
        position = place.streams[rank]
        epoch = position // STREAM_EPOCH
    else:  # the script has data of its own, or had not begun
        position, epoch = place.behind.position, place.behind.epoch
    back = max(state.epoch - epoch, 0)
    return replace(
        state,
        epoch=state.epoch - back,
        script_epoch=max(state.script_epoch - back, 0),
        position=min(state.position, position),
    )


def _file_with_optimizers(saved: Checkpoint) -> str | None:
    if (saved.folder / OPTIMIZERS).exists():
        return OPTIMIZERS
    states = saved.states
    ranks = sorted(states, key=lambda r: (states[r].lockstep_examples or 0, states[r].steps))
    return worker_file(ranks[-1]) if ranks else None
