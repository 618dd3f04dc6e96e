"""The script that unlike.py runs: each worker reads only its own classes of the digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import platoon_like

STEPS, BATCH, HELD = 1500, 32, 360

worker = platoon_like.Worker()
digits = load_digits()
order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
images, labels = torch.tensor(digits.data / 8 - 1).float(), torch.tensor(digits.target)
held, train = order[:HELD], order[HELD:]
own = train[labels[train] % worker.size == worker.rank]

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.003)
worker.attach(
    model, optimizer, validate=lambda m: {"loss": cross_entropy(m(images[held]), labels[held])}
)

for _ in worker.iterations(STEPS):
    batch = own[torch.randint(len(own), (BATCH,))]
    noisy = images[batch] + 0.3 * torch.randn(BATCH, 64)
    loss = cross_entropy(model(noisy), labels[batch])
    optimizer.zero_grad()
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    worker.step(BATCH)
worker.finish()
