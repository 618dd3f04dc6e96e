"""What each way of sending should take on eight GPUs: python bench/ddp_gpu_estimate.py

Nothing is timed. The real code runs for one of eight ranks, on tensors that have no memory, and the
bytes that its operations read, write and send are counted. Bandwidths turn those into times.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from platoon_like.ddp.late import choice
from platoon_like.ddp.late.loop import PlainLoop
from platoon_like.ddp.late.stretch import Stretch
from platoon_like.ddp.mean import Mean

RANKS, STEP_SECONDS, BACKWARD_SHARE = 8, 0.030, 2 / 3
MEMORY = 3000e9  # bytes a second
LINKS = {"NVLink": 370e9, "PCIe": 28e9, "PCIe, across NUMA nodes": 9.7e9}
ONLY_WRITING = ("copy_", "zero_", "_foreach_copy_", "_foreach_zero_")
META = torch.device("meta")


class Traffic(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """It also stands in for the process group."""

    moved = sent = 0.0  # bytes, over the GPU's memory and over its link

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if not op.is_view and "empty" not in name:
            written = args[0] if name.endswith("_") else result
            read = args[1:] if name in ONLY_WRITING or name.startswith("new_") else args
            tensors = (each for each in tree_leaves([read, written]) if torch.is_tensor(each))
            self.moved += sum(each.nbytes for each in tensors)
        return result

    def rank(self) -> int:
        return 0

    def alltoall_base(self, received: torch.Tensor, rows: torch.Tensor, *_: object) -> Any:
        self.sent += rows.nbytes * (RANKS - 1) / RANKS
        self.moved += rows.nbytes + received.nbytes
        return SimpleNamespace(wait=lambda: None)


def count(work: Callable[[], object]) -> tuple[float, float]:
    traffic.moved = traffic.sent = 0
    with traffic, torch.no_grad():
        work()
    return traffic.moved, traffic.sent


def late_step(stretch: Stretch) -> None:
    loop.after_optimizer(optimizer)
    loop.optimizers = [optimizer]
    with stretch.forward():
        pass
    stretch.hand_over(None)
    loop.begin_step()


def late(bits: int) -> tuple[float, float]:
    stretch = Stretch(loop, peers, bits)
    late_step(stretch)
    return count(lambda: late_step(stretch))


with META:
    weights = list(transformer.Transformer().parameters())
optimizer, traffic = torch.optim.AdamW(weights), Traffic()  # type: ignore[no-untyped-call]
for weight in weights:
    weight.grad = torch.empty_like(weight)
optimizer.step()
all_late = SimpleNamespace(tolist=lambda: [True, False, False, False], item=lambda: False)
device: Any = SimpleNamespace(
    device=META,
    mark=lambda: None,
    share_with_jobs=lambda _: None,
    upload=lambda values: values.to(META),
    download=lambda _: lambda: all_late,
    start=lambda job: SimpleNamespace(done=job(), wait=lambda: None),
)
peers: Any = SimpleNamespace(own_group=traffic, machines=["here"] * RANKS, device=device)
loop, model_bytes = PlainLoop(weights, device), sum(each.nbytes for each in weights)
mean, flat = Mean(traffic, peers.machines, device), torch.empty(model_bytes // 4, device=META)
ring = 2 * (RANKS - 1) / RANKS * model_bytes
ways = {
    "DDP": (2 * ring, ring),
    "16 bits": count(lambda: mean.average(flat, 16)),
    "8 bits": count(lambda: mean.average(flat, 8)),
    **{f"{bits} bits, late": late(bits) for bits in (32, 16, 8)},
}
print(f"| Way | Passes | Sent | {' | '.join(LINKS)} |\n|---{'|--:' * (2 + len(LINKS))}|")
for way, (moved, sent) in ways.items():
    hidden, examples = (1, choice.EXAMPLES) if "late" in way else (BACKWARD_SHARE, 1)
    cells = []
    for link in LINKS.values():
        waiting = max(sent / link - hidden * STEP_SECONDS, 0)
        cells.append(f"{(1 + (moved / MEMORY + waiting) / STEP_SECONDS) * examples:.2f}")
    print(f"| {way} | {moved / model_bytes:.0f} | {sent / model_bytes:.2f} | {' | '.join(cells)} |")
