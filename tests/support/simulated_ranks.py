"""Ranks as threads, with the real rules. A few lines here stand in for DDP and for `Rank`."""

import contextlib
from unittest import mock

import torch
from threaded_group import Network

from platoon_like.config import entries
from platoon_like.ddp.devices import Cpu
from platoon_like.ddp.elastic import Elastic
from platoon_like.ddp.optimizers import Optimizers
from platoon_like.ddp.peers import Peers
from platoon_like.ddp.rule import Rule, Run
from platoon_like.ddp.status import Status
from platoon_like.ddp.timer import StepTimer
from platoon_like.launcher.ddp.settings import config_for

MODULE = mock.Mock(bits=32, bucket_elements=1000)


def run_of(peers, **settings):
    """Settings are written like `sync__tau=3`."""
    flags = [entries.checked(key.replace("__", "."), value) for key, value in settings.items()]
    status = Status(config := config_for(1, [], flags))
    status.rank, status.ranks = 1, peers.size  # rank 0 would print
    return Run(config, peers, StepTimer(peers.device), status, [MODULE], None)


def with_peers(machines, function):
    """What `function(rank, peers)` returns in each rank."""
    scripts, own = Network(len(machines)), Network(len(machines))

    def run(rank):
        peers = Peers(scripts.groups[rank], Cpu(), list(machines))
        peers.own_group = own.groups[rank]
        result = function(rank, peers)
        peers.device.close()
        return result

    return scripts.run(run)


class ElasticRank:
    """A rank that has left DDP."""

    def __init__(self, peers, parameters, optimizer, **settings):
        self.run, self.parameters, self.optimizer = run_of(peers, **settings), parameters, optimizer
        self.rank = peers.group.rank()
        optimizers = Optimizers(peers, needs_rate_factor=False)
        optimizers.follow(parameters)
        with optimizers.watching_step(optimizer):
            pass
        assert optimizers.obstacle() is None
        self.rule = Elastic(
            self.run, [MODULE], parameters, optimizers, "a test", False, lambda _: Rule()
        )

    def backward(self, gradients, ends_step=True):
        with self.rule.forward(MODULE, trains=True):
            loss = sum((p * g).sum() for p, g in zip(self.parameters, gradients, strict=True))
        with self.rule.backward(accumulates=True):
            if (
                ends_step and (self.rank + self.run.status.steps) % 3
            ):  # `Rank` cannot always tell in advance
                self.rule.begin_averaging()
            loss.backward()
        if ends_step:
            self.end_step()

    def end_step(self):
        status = self.run.status
        with torch.no_grad():
            self.rule.await_mean()
            self.run.timer.add(*(status.steps + share for share in (0.5, 0.99, 1.0)))
            status.steps += 1
            self.rule = self.rule.end_step()

    def step(self):
        with self.rule.optimizer_step(self.optimizer):
            self.optimizer.step()
        self.optimizer.zero_grad()

    def raise_in(self, scope):
        with contextlib.suppress(ZeroDivisionError), scope:
            raise ZeroDivisionError
