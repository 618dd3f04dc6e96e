"""A script for soak.py whose run leaves lockstep by itself, once the weights are near their goal.

Adam moves each weight by about its rate, so the gradients agree for some 1,500 steps.
With `user.delay`, a step whose gradient was not averaged takes that much longer.
"""

import time

import torch

import platoon_like

GOAL, RATE = 8.0, 0.005

worker = platoon_like.Worker()
# The ballast makes a pass long enough to die in, and a checkpoint long enough to cut short.
model = torch.nn.ParameterDict({"w": torch.zeros(1000), "ballast": torch.zeros(500_000)})
optimizer = torch.optim.Adam(model.parameters(), RATE, (0.9, 0.95))
worker.attach(model, optimizer, validate=lambda m: {"loss": (m["w"] - GOAL).square().mean()})

while worker.running:
    loss = (model["w"] - torch.normal(GOAL, 1.0, (1000,))).square().sum()
    optimizer.zero_grad()
    loss.backward()
    own = model["w"].grad.clone()
    optimizer.step()
    worker.step(2)
    time.sleep(0.002 + worker.user.get("delay", 0) * torch.equal(own, model["w"].grad))
worker.finish()
