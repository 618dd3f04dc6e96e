"""Finding data that a script has split by rank, although the run needs all of it everywhere."""

import contextlib
import itertools
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from platoon_like.worker import serialize
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.participant import Participant

EXAMPLES, READINGS = 8, 3
POSITIONS = 1000


def require_same(
    participant: Participant, name: str, dataset: Any, loader: Any = None, order: Any = ()
) -> None:
    """`loader` is the script's DataLoader for it, and `order` its indices."""
    connection = participant.connection
    if connection.machines.size == 1:
        return
    shape, content = [], None
    # Data that cannot be read like this cannot be compared, and may still be right.
    with frameworks.keeping_random_state(connection.device), contextlib.suppress(Exception):
        frameworks.seed(0)
        if not isinstance(dataset, IterableDataset):
            shape = [len(dataset), *itertools.islice(order, POSITIONS)]
        (content,) = DataLoader(_Digest(dataset), None, **_processes(loader))
    connection.require_same(f"length or order of the {name}", serialize.digest(shape))
    if content is not None:
        connection.require_same(name, content, participant.drawn)


def _processes(loader: Any) -> dict[str, Any]:
    """A dataset that opens its files on first use must not do that before a loader forks."""
    if not getattr(loader, "num_workers", 0):
        return {}
    same = {name: getattr(loader, name) for name in ("worker_init_fn", "multiprocessing_context")}
    return {"num_workers": 1, **same}


class _Digest(Dataset[int | None]):
    """Its one item is a digest of some examples, or None if they vary under the same seeds."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> int | None:
        digests = {self._read() for _ in range(READINGS)}
        return digests.pop() if len(digests) == 1 else None

    def _read(self) -> int:
        frameworks.seed(0)
        if isinstance(dataset := self._dataset, IterableDataset):
            return serialize.digest(list(itertools.islice(dataset, EXAMPLES)))
        return serialize.digest([dataset[n * len(dataset) // EXAMPLES] for n in range(EXAMPLES)])
