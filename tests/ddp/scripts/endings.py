"""Ways to end that DDP allows. The command line names one, and may add `destroy`."""

import atexit
import gc
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would keep the group
from common import RANK, alike, train, wrapped
from torch.utils.data import DataLoader


def trained():
    model, optimizer = wrapped()
    train(model, optimizer, 20)
    return model


def delay_gloos_threads():
    """They get the CPU only when this thread waits, and the GIL only when it gives that up."""
    cpus = sorted(os.sched_getaffinity(0))
    tasks = Path("/proc/self/task").iterdir()
    names = {int(task.name): (task / "comm").read_text() for task in tasks}
    delayed = [thread for thread, name in names.items() if "gloo_runloop" in name]
    assert delayed
    for thread in names:
        os.sched_setaffinity(thread, {cpus[RANK % len(cpus)]})
    for thread in delayed:
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(1)


def late_threads():
    """Gloo has yet to free the last collective, as on a busy machine."""
    trained()
    delay_gloos_threads()
    dist.all_reduce(torch.ones(3))


def a_collective_under_way():
    trained()
    time.sleep(RANK)
    dist.all_reduce(torch.ones(3), async_op=True)


def a_fork_after_the_group_is_gone():
    trained()
    dist.destroy_process_group()
    loader = DataLoader(range(3), num_workers=1, timeout=30, worker_init_fn=lambda _: gc.collect())
    assert len(list(loader)) == 3


def an_early_exit_handler():
    atexit.register(lambda: print("alike:", alike(trained().parameters())))
    trained()


def a_second_process_group():
    trained()
    dist.barrier()
    store = dist.FileStore("store", 2)
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2)
    assert alike(trained().parameters())


torch.manual_seed(RANK)
dist.init_process_group("gloo")
globals()[sys.argv[1]]()
if "destroy" in sys.argv:
    dist.destroy_process_group()
