"""Gradient descent on x²/2, where each coordinate is a trial with its own learning rate k."""

import numpy as np

import platoon_like

UNSTABLE = 100  # a coordinate beyond this has diverged; each begins between 0.5 and 1

worker = platoon_like.Worker()
rates, noise = np.repeat(worker.user["rates"], worker.user["copies"]), worker.user["noise"]
rng = np.random.default_rng(worker.seed)
worker.attach({"x": (x := np.zeros(len(rates)))})
x += rng.uniform(0.5, 1, len(x))
edge = rates.max()

for _ in range(worker.user["steps"]):
    x -= rates * (x + rng.standard_normal(len(x)) if noise else x)
    if (lost := (abs(x) > UNSTABLE) & (rates > 0)).any():
        edge = min(edge, rates[lost].min())
        rates[lost] = 0  # before it overflows, which would end the run
    worker.step(edge=edge)

worker.finish()
