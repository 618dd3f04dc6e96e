"""It trains until there is a file `finish`, and resumes from its own checkpoint.

A file `fail` makes rank 1 raise, once.
"""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import RANK, alike, run, train, wrapped

CHECKPOINT = Path("checkpoint.pt")


def until_told():
    model, optimizer = wrapped()
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        print(f"resumed at step {int(saved['optimizer']['state'][0]['step'])}")
    is_over = torch.zeros(1)
    while not is_over:
        train(model, optimizer, 10)
        if RANK == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, "checkpoint.part")
            Path("checkpoint.part").rename(CHECKPOINT)
        dist.broadcast(is_over.fill_(Path("finish").exists()), 0)
        if RANK == 1 and Path("fail").exists():
            Path("fail").unlink()
            raise RuntimeError("told to fail")
        time.sleep(0.02)
    assert alike(model.state_dict().values())


run(globals())
