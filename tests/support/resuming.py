"""A script that notes each example it trains on, and ways to look at its checkpoints."""

import json
from collections import Counter

TRAIN = """
    class Counted:
        steps = 0
        def state_dict(self): return {"steps": self.steps}
        def load_state_dict(self, state): self.steps = state["steps"]

    worker = platoon_like.Worker()
    model, counted = {"w": np.zeros(worker.user.get("size", 3))}, Counted()
    worker.attach(model, validate=lambda m: {"loss": m["w"][0]}, state={"counted": counted})
    mark(f"start-{worker.rank}", [worker.steps, counted.steps, model["w"][0], np.random.rand()])
    batches = worker.batches(103, 4)
    for epoch in worker.epochs():
        for indices in batches:
            with open("seen.txt", "a") as file:
                file.write("".join(f"{index}\\n" for index in indices))
            model["w"] += 1
            counted.steps += 1
            worker.step()
            time.sleep(worker.user.get("pause", 0))
            if worker.rank == 1 and marked("busy"):
                mark("is-busy")
                wait("free")
        mark(f"epoch-{worker.rank}", epoch)
    worker.finish()
"""


def seen(lab):
    return Counter((lab.folder / "seen.txt").read_text().split())


def checkpoints(lab):
    return sorted(path for path in (lab.dir / "checkpoints").iterdir() if path.name.isdecimal())


def manifest(lab):
    return json.loads((checkpoints(lab)[-1] / "manifest.json").read_text())


def epochs_ahead(lab):
    return manifest(lab)["position"]["cursor"] // 103 + 3
