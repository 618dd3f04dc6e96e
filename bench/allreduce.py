"""One averaging of gradients beside torch.distributed's: python bench/allreduce.py"""

import os
import tempfile

import torch
import torch.distributed as dist
from harness import Barrier, in_workers, side_by_side, split

from platoon_like import Worker
from platoon_like.hardware import driver

CASES = [(100_000, 10, 500), (100_000, 128, 500), (25_000_000, 128, 4)]  # weights, tensors, calls


def measure(
    worker: Worker, barrier: Barrier, folder: str, weights: int, tensors: int, calls: int
) -> dict[str, float]:
    """Seconds a call, for ours and for an all-reduce of one flat tensor, like a DDP bucket."""
    backend = "gloo" if worker.device == "cpu" else "nccl"
    dist.init_process_group(
        backend, f"file://{folder}/store", rank=worker.rank, world_size=worker.size
    )
    model = torch.nn.ParameterList(map(torch.ones, split(weights, tensors))).to(worker.device)
    worker.attach(model)
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    flat = torch.ones(weights, device=worker.device)

    def theirs() -> object:
        dist.all_reduce(flat.div_(worker.size))
        return flat[0].item()  # which waits for a GPU

    rivals = {"ours": worker.average_gradients, "theirs": theirs}
    times = side_by_side(rivals, barrier, calls, rounds=15)
    dist.destroy_process_group()
    return times


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    two = ["cuda:0", "cuda:1"] if driver.gpu_count() > 1 else ["cpu", "cpu"]
    print(f"On {', '.join(two)}\n   weights  tensors  ours ms  theirs ms  ratio")
    for weights, tensors, calls in CASES:
        with tempfile.TemporaryDirectory() as folder:
            row = in_workers(measure, two, folder, weights, tensors, calls, rule="allreduce")
        print(
            f"{weights:10,} {tensors:8} {row['ours'] * 1e3:8.3f} {row['theirs'] * 1e3:10.3f}"
            f" {row['theirs'] / row['ours']:6.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
