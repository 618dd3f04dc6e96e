"""The launchers of a run's machines, talking through torchrun's key-value store."""

import hashlib
import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch.distributed as dist

from platoon_like.config.machines import MEETING_SECONDS, Store
from platoon_like.errors import Error
from platoon_like.ipc.messages import Problem

T = TypeVar("T")

POLL_SECONDS = 0.02


class Meeting:
    """The launchers of all machines, which take each step of the run's start together.

    Keep this object for as long as the run lasts, since this process may be the store's host.
    """

    def __init__(self) -> None:
        self._turn = 0
        try:
            rendezvous = dist.rendezvous("env://", timeout=timedelta(seconds=MEETING_SECONDS))
            self._store, self.rank, self._count = next(rendezvous)
            self._store.set_timeout(timedelta(seconds=MEETING_SECONDS))
            prefix = self._agree_on_a_prefix()
        except RuntimeError as error:
            raise _absence(error) from None
        self.store = Store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), prefix)

    def share(self, work: Callable[[], T], kind: Any = None) -> list[T]:
        """Run `work` on every machine, and return all results in the order of torchrun's ranks.

        If it raises an Error on one machine, that is raised on all.
        """
        self._turn += 1
        keys = [f"{self.store.prefix}/{self._turn}/{rank}" for rank in range(self._count)]
        try:
            own: tuple[Problem | None, T | None] = None, work()
        except Error as error:
            own = Problem.of(error), None
        try:
            self._store.set(keys[self.rank], msgspec.json.encode(own))
            answers = self._store.multi_get(keys)
        except RuntimeError as error:
            raise (own[0].error() if own[0] else _absence(error)) from None
        pairs = [msgspec.json.decode(a, type=tuple[Problem | None, Any]) for a in answers]
        if problem := own[0]:
            raise problem.error()
        for rank, (problem, _) in enumerate(pairs):
            if problem:
                text = f"torchrun's node {rank}: {problem.message}"
                raise Problem(text, problem.exit_status).error()
        return [msgspec.convert(value, kind) for _, value in pairs]

    def _agree_on_a_prefix(self) -> str:
        """Return a prefix for keys that is new, and the same on all machines.

        The store may hold an earlier attempt's keys. So each machine leaves a new token, and waits
        until all have read the same tokens.
        """
        store, ranks = self._store, range(self._count)
        tokens = [f"platoon-like/token/{rank}" for rank in ranks]
        store.set(tokens[self.rank], secrets.token_hex(8))
        deadline = time.monotonic() + MEETING_SECONDS
        while time.monotonic() < deadline:
            prefix = f"platoon-like/{hashlib.sha256(b''.join(store.multi_get(tokens))).hexdigest()}"
            store.set(f"{prefix}/{self.rank}", "")
            if store.check([f"{prefix}/{rank}" for rank in ranks]):
                return prefix
            time.sleep(POLL_SECONDS)
        raise RuntimeError(f"no answer in {MEETING_SECONDS} s")


def _absence(error: RuntimeError) -> Error:
    return Error(f"not every machine has come to the run's start: {str(error).splitlines()[0]}")
