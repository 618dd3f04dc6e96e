"""A network of 784, 128, 64 and 10 units in NumPy, which starts far sooner than PyTorch does."""

import itertools
from typing import Any

import numpy as np

import platoon_like

WIDTHS, BATCH, DECAY = (784, 128, 64, 10), 128, 1e-4
LAYERS = range(len(WIDTHS) - 1)

Arrays = dict[str, Any]


def load(part: str) -> list[Any]:
    paths = (f"{worker.user['data']}/{part}-{kind}.npy" for kind in ("images", "labels"))
    return [np.asarray(np.load(path, "r")) for path in paths]


def forward(model: Arrays, images: Any) -> list[Any]:
    """Each layer's input, and at last the logits."""
    values = [images]
    for layer in LAYERS:
        output = values[-1] @ model[f"w{layer}"] + model[f"b{layer}"]
        values.append(output if layer == LAYERS[-1] else np.maximum(output, 0))
    return values


def gradients(model: Arrays, images: Any, labels: Any) -> Arrays:
    """The gradients of the mean cross-entropy, by the name of the weight."""
    *inputs, logits = forward(model, images)
    delta = np.exp(logits - logits.max(1, keepdims=True))
    delta /= delta.sum(1, keepdims=True)
    delta[np.arange(len(labels)), labels] -= 1
    delta /= len(labels)
    found = {}
    for layer in reversed(LAYERS):
        found[f"w{layer}"], found[f"b{layer}"] = inputs[layer].T @ delta, delta.sum(0)
        if layer:
            delta = delta @ model[f"w{layer}"].T * (inputs[layer] > 0)
    return found


def validate(model: Arrays) -> dict[str, float]:
    parts = {part: load(part) for part in ("tuning", "test")}
    return {k: np.mean(forward(model, x)[-1].argmax(1) != y) for k, (x, y) in parts.items()}


worker = platoon_like.Worker()
images, labels = load("training")
model: Arrays = {}
for layer, shape in enumerate(itertools.pairwise(WIDTHS)):
    model[f"w{layer}"] = np.random.normal(0, (2 / shape[0]) ** 0.5, shape).astype("float32")
    model[f"b{layer}"] = np.zeros(shape[1], "float32")
velocities = {name: np.zeros_like(weight) for name, weight in model.items()}
rate, momentum = worker.user["rate"], worker.user["momentum"]
worker.attach(model, validate=validate)

for _ in worker.iterations():
    batch = np.random.randint(len(labels), size=BATCH)
    for name, gradient in gradients(model, images[batch], labels[batch]).items():
        gradient += DECAY * model[name]
        if momentum:  # Nesterov's
            velocities[name] *= momentum
            velocities[name] += gradient
            gradient += momentum * velocities[name]
        model[name] -= rate * gradient
    worker.step(BATCH)

worker.finish()
