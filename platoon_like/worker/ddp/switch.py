"""Leaving DDP, which all ranks do or none."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.distributed.algorithms.join import Joinable
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.worker import serialize
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.adapters.torch.library import checksum
from platoon_like.worker.adapters.torch.miniature import weights_of
from platoon_like.worker.adapters.torch.own_weights import undoes_exchanges
from platoon_like.worker.ddp.collectives import Collectives
from platoon_like.worker.ddp.connection import RankConnection
from platoon_like.worker.ddp.elastic import Elastic
from platoon_like.worker.ddp.model import DDPModel, Wrapped
from platoon_like.worker.ddp.phase import Phase
from platoon_like.worker.ddp.tally import Tally
from platoon_like.worker.ddp.weights import SharedWeights, describe

SHARDED = "each rank's optimizer has only a part of the model, as with ZeRO"


class Plan(NamedTuple):
    modules: dict[DDP, Wrapped]
    optimizers: list[Optimizer]
    passes_a_step: int


def attempt(tally: Tally, collectives: Collectives, plan: Plan, reason: str) -> Phase:
    """Returns the phase that follows. Whatever fails in one rank, the others hear of it."""
    connection, problem, checksums, weights = tally.connection, None, [], None
    try:
        with frameworks.keeping_random_state(connection.device):
            model = DDPModel(plan.modules, plan.optimizers)
            problem = next(_obstacles(connection, model, plan.optimizers), None)
        checksums = [checksum(t) for t in model.tensors().values() if id(t) in model.averaged]
    except Exception as error:
        problem = describe(error)
    problem = collectives.first(problem)
    if not problem and len(set(collectives.gather(serialize.digest(checksums), int))) > 1:
        problem = "the ranks' weights differ, although DDP should keep them equal"
    if not problem:
        try:
            weights = SharedWeights(connection, model, collectives.timeout_seconds)
        except Exception as error:
            problem = describe(error)
        problem = collectives.first(problem)
    if weights and not problem:
        try:
            weights.connect(collectives.new_store() if connection.machines.several else None)
        except Exception as error:
            problem = describe(error)
        problem = collectives.first(problem)
    if problem or not weights:
        if weights:
            weights.close()
        connection.stay(problem)
        return Phase()
    connection.announce(messages.Switched(connection.rank, tally.steps, reason))
    return Elastic(tally, collectives, weights, plan.optimizers, plan.passes_a_step)


def _obstacles(
    connection: RankConnection, model: DDPModel, optimizers: list[Optimizer]
) -> Iterator[str]:
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if isinstance(optimizer, Joinable):
            yield SHARDED
        if any(t.requires_grad and id(t) not in model.averaged for t in weights_of(optimizer)):
            yield f"{name} also trains weights whose gradients DDP does not average"
        if undoes_exchanges(optimizer):
            yield f"{name} keeps its own copy of the weights"
        try:
            serialize.check(list(optimizer.state.values()))
        except Error:
            yield f"{name} has state that the ranks could not make equal again"
    assert model.optimizers, "a run with none does not try to switch"
    model.optimizers.measure()
    if connection.config.sync.measures_warmup:
        yield from filter(None, [model.optimizers.obstacle(connection.machines.size)])
