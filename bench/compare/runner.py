"""A process that takes part in one trial after another, since PyTorch is slow to import."""

import os
import socket
import sys

import learners
import msgspec
import numpy as np
import torch
import torch.distributed as dist
from crews import Post
from methods import Loop
from trials import Order

from platoon_like.hardware import pinning
from platoon_like.ipc.environment import LAUNCHED_RANK

WARM_UP_STEPS = 10


def own_rank() -> int:
    """`platoon-like run` numbers its workers on each machine, from 0."""
    if launched := os.environ.get(LAUNCHED_RANK):
        return int(os.environ["FIRST"]) + int(launched)
    return int(os.environ["RANK"])


def main() -> None:
    post, rank = msgspec.json.decode(sys.argv[1], type=Post), own_rank()
    task, device, affinity = post.task, post.devices[rank], post.affinities[rank]
    pinning.move_process(affinity)
    torch.set_num_threads(affinity.threads)
    os.environ["PLATOON_LIKE_DEVICE"] = device
    if device != "cpu":
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo" if device == "cpu" else "nccl")
    script = learners.load(task, device, post.data)

    def new_learner(seed: int) -> learners.Learner:
        torch.manual_seed(seed)
        return learners.LEARNERS[task.script](script).to(device)

    for batch in np.arange(WARM_UP_STEPS * task.batch_size).reshape(WARM_UP_STEPS, -1):
        new_learner(0)(batch).backward()

    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(post.address)
        for line in connection.makefile("rb"):
            order = msgspec.json.decode(line, type=Order)
            share = Loop(order, new_learner(order.trial.seed), rank, device).run()
            connection.sendall(msgspec.json.encode(share) + b"\n")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
