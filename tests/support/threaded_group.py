"""A stand-in for a process group, whose ranks are threads of this process."""

import collections
import concurrent.futures
import itertools
import threading
from types import SimpleNamespace

from lab import TIMEOUT


class Network:
    """It carries tensors between ranks, and counts the bytes that go from each to each."""

    def __init__(self, size):
        self.size, self.bytes = size, collections.Counter()
        self.groups = [Group(self, rank) for rank in range(size)]
        self._posted, self._changed, self._broken = {}, threading.Condition(), False

    def run(self, function):
        """What `function(rank)` returns in each rank. The first exception is raised here."""
        with concurrent.futures.ThreadPoolExecutor(self.size) as pool:
            futures = [pool.submit(function, rank) for rank in range(self.size)]
            for done in concurrent.futures.as_completed(futures):
                if done.exception():
                    with self._changed:
                        self._broken = True
                        self._changed.notify_all()
                    done.result()
            return [future.result() for future in futures]

    def post(self, number, sender, parts):
        with self._changed:
            for receiver, part in parts.items():
                self._posted[number, sender, receiver] = part.clone()
                self.bytes[sender, receiver] += part.nbytes * (sender != receiver)
            self._changed.notify_all()

    def collect(self, number, senders, receiver):
        keys = [(number, sender, receiver) for sender in senders]
        with self._changed:
            self._changed.wait_for(lambda: self._broken or set(keys) <= set(self._posted), TIMEOUT)
            return [self._posted.pop(key) for key in keys]


class Group:
    _device_types = ("cpu",)

    def __init__(self, network, rank):
        self._network, self._rank, self._numbers = network, rank, itertools.count(1)
        self._count, self._sent, self._received = 0, collections.Counter(), collections.Counter()

    def rank(self):
        return self._rank

    def _get_backend(self, device):
        return SimpleNamespace(_get_sequence_number_for_group=lambda: self._count)

    def alltoall_base(self, received, rows, received_counts, counts):
        def fill(arrived):
            for part, values in zip(received.split(received_counts), arrived, strict=True):
                assert values.nbytes == part.nbytes
                part.copy_(values.view(part.shape))

        return self._start(rows.split(counts), fill)

    def send(self, tensors, receiver, tag):
        self._sent[receiver] -= 1  # which numbers no collective
        self._network.post(self._sent[receiver], self._rank, {receiver: tensors[0]})
        return SimpleNamespace(wait=lambda: None)

    def recv(self, tensors, sender, tag):
        self._received[sender] -= 1
        key = self._received[sender], [sender], self._rank
        return SimpleNamespace(wait=lambda: tensors[0].copy_(*self._network.collect(*key)))

    def allgather(self, outputs, inputs):
        def fill(arrived):
            for part, values in zip(outputs[0], arrived, strict=True):
                part.copy_(values)

        return self._start(inputs * self._network.size, fill)

    def broadcast(self, tensors):
        return self._start(tensors * self._network.size, lambda each: tensors[0].copy_(each[0]))

    def allreduce(self, tensors):
        return self._start(tensors * self._network.size, lambda each: tensors[0].copy_(sum(each)))

    def _start(self, parts, fill):
        self._count = number = next(self._numbers)
        self._network.post(number, self._rank, dict(enumerate(parts)))
        everyone = range(self._network.size)
        return SimpleNamespace(
            wait=lambda: fill(self._network.collect(number, everyone, self._rank))
        )
