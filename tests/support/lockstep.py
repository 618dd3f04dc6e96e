"""A simulated run that averages gradients, and a check of where it ends."""

import numpy as np
import torch
from reference import (
    BATCH,
    EPOCHS,
    OPTIMIZERS,
    Net,
    plainly,
)
from safetensors.torch import load_file


def training(sim, size, optimizer="adam", train=plainly, dtype=torch.float64, epochs=EPOCHS):
    """Returns each step's examples, as they come."""
    steps = {}

    def script(worker, script):
        own = OPTIMIZERS[optimizer](model := Net(dtype))
        worker.attach(model, own, validate=lambda model: {"loss": model(np.arange(size))})
        batches = worker.batches(size, BATCH)
        for _ in worker.epochs(epochs):
            for indices in batches:
                script.pause("training")
                train(model, own, indices, worker)
                state = next(iter(own.state.values()), {})
                steps.setdefault(int(state.get("step", 0)), []).extend(indices)
                worker.step()
        worker.finish()

    sim.script, sim.pytorch = script, True
    return steps


def assert_center_is(sim, model, tolerance=1e-12):
    assert sim.end().state == "finished", sim.log
    torch.testing.assert_close(
        load_file(sim.run.center), model.state_dict(), rtol=0, atol=tolerance
    )
