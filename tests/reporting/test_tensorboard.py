import math
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from platoon_like import Error
from platoon_like.config import entries
from platoon_like.config.resolve import resolve
from platoon_like.controller.reporting.tensorboard import TensorBoard
from platoon_like.ipc.scores import Score


def scalars(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(event.step, event.value) for event in reader.Scalars(tag)]
        for tag in reader.Tags()["scalars"]
    }


def test_tensorboard_reads_back_what_the_run_recorded(lab):
    script = """
        worker = platoon_like.Worker()
        worker.attach({"w": np.ones(4)}, validate=lambda _: {"loss": worker.steps / 4})
        while worker.running:
            worker.step(loss=worker.rank + 0.5)
        worker.finish()
    """
    lab.run(script, n=1, run__tensorboard=True, validation__every=100, stop__examples=350)
    found = scalars(lab.dir / "tensorboard")
    recorded = [(event["examples"], event["metrics"]["loss"]) for event in lab.events("validation")]
    assert found["validation/loss"] == recorded
    assert len(recorded) == 4
    assert found["training/loss/worker-0"][-1] == (350, 0.5)
    assert found["sync/tau"][-1] == (350, 10)
    assert 0 < found["time/training/worker-0"][-1][1] <= 1


def test_a_resume_replaces_what_came_after_the_checkpoint(tmp_path):
    for start, steps in ((0, (100, 200, 300, 400)), (200, (250,))):
        board = TensorBoard(tmp_path, start)
        for examples in steps:
            board.validation(Score(examples, {"loss": None if start else 1}))
    *before, (step, value) = scalars(tmp_path)["validation/loss"]
    assert (before, step) == ([(100, 1), (200, 1)], 250)
    assert math.isnan(value)


def test_the_extra_is_asked_for_before_the_run_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(Error, match=r"pip install 'platoon_like\[tensorboard\]'"):
        resolve([entries.checked("run.tensorboard", True)])
