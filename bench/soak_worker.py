"""The script that soak.py kills: softmax regression on the digits, which starts quickly."""

import time

import numpy as np

import platoon_like

worker = platoon_like.Worker()
images, labels = np.load(worker.user["data"]).values()
order = np.random.permutation(len(labels))
held, train = order[:360], order[360:]
# The ballast makes a pass long enough to die in, and a checkpoint long enough to cut short.
model = {"w": np.zeros((64, 10)), "ballast": np.zeros(worker.user["ballast"], np.float32)}


def validate(model: dict[str, np.ndarray]) -> dict[str, float]:
    return {"loss": ((images[held] @ model["w"]).argmax(1) != labels[held]).mean()}


worker.attach(model, validate=validate)
batches = worker.batches(len(train), 8)
for _ in worker.epochs():
    for indices in batches:
        x, y = images[train[indices]], labels[train[indices]]
        p = np.exp(x @ model["w"])
        gradients = {"w": x.T @ (p / p.sum(1, keepdims=True) - np.eye(10)[y])}
        worker.average_gradients(gradients)
        model["w"] -= 0.005 * gradients["w"]
        worker.step(loss=p[0, 0])
        if pause := worker.user["pause"]:
            time.sleep(pause)
worker.finish()
