"""A plain DDP script, which knows nothing of platoon_like. It trains a small GPT byte by byte.

torchrun --nproc-per-node 2 workers/gpt_ddp.py
platoon-like torchrun --nproc-per-node 2 workers/gpt_ddp.py

The text is the source of Python's standard library.
"""

import argparse
import math
import os
import sysconfig
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS, HEADS, CONTEXT = 64, 2, 4, 64
HELD_OUT = 512  # windows of the text


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:  # (batch, context, width)
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True)  # (batch, heads, ...)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte of (batch, context + 1) from those before it."""
        inputs, targets = windows[:, :-1].long(), windows[:, 1:].long()
        logits = self.head(self.blocks(self.tokens(inputs) + self.positions.weight))
        return cross_entropy(logits.flatten(0, 1), targets.flatten())


def read_windows() -> Tensor:
    """(windows, context + 1), in an order on which all ranks agree."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)
    windows = torch.tensor(text).unfold(0, CONTEXT + 1, CONTEXT)
    return windows[np.random.default_rng(0).permutation(len(windows))].to(device)


def schedule(step: int) -> float:
    """The share of the full learning rate: a rise over 5% of the run, then half a cosine."""
    progress: float = step / args.steps
    return min(progress / 0.05, (1 + math.cos(math.pi * progress)) / 2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=700)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--lr", type=float, default=0.002)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--save", type=Path, help="a file for the final weights")
args = parser.parse_args()

if on_gpu := torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
device = torch.device("cuda" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(args.seed * ranks + rank)

windows = read_windows()
held_out, training = windows[:HELD_OUT], windows[HELD_OUT:]
model = DistributedDataParallel(GPT().to(device), gradient_as_bucket_view=True, static_graph=True)
optimizer = torch.optim.AdamW(
    model.parameters(), args.lr, (0.9, 0.95), weight_decay=0.1, fused=True
)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)

began = time.perf_counter()
for _ in range(args.steps):
    loss = model(training[torch.randint(len(training), (args.batch_size,))])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()

model.eval()
seconds = time.perf_counter() - began
with torch.no_grad():
    total = model(held_out.chunk(ranks)[rank]) * len(held_out.chunk(ranks)[rank])
dist.all_reduce(total)
if rank == 0:
    print(f"held-out loss {total / HELD_OUT:.4f} nats a byte, after {seconds:.2f} s")
    if args.save:
        torch.save(model.module.state_dict(), args.save)
dist.barrier()
dist.destroy_process_group()
