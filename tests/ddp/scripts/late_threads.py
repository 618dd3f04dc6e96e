"""It ends while gloo's thread has yet to free the last collective, as on a busy machine."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would keep the group
from common import RANK, train, wrapped


def delay_gloos_threads():
    """They get the CPU only when this thread waits, and the GIL only when it gives that up."""
    cpus = sorted(os.sched_getaffinity(0))
    names = {
        int(path.parent.name): path.read_text() for path in Path("/proc/self/task").glob("*/comm")
    }
    delayed = [thread for thread, name in names.items() if "gloo_runloop" in name]
    assert delayed
    for thread in names:
        os.sched_setaffinity(thread, {cpus[RANK % len(cpus)]})
    for thread in delayed:
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(1)


def main():
    model, optimizer = wrapped()
    train(model, optimizer, 10)
    delay_gloos_threads()
    dist.all_reduce(torch.ones(3))


dist.init_process_group("gloo")
main()
if "destroy" in sys.argv:
    dist.destroy_process_group()
