"""What a script learns of the validations, and the weights that it ends with."""

import numpy as np
import pytest

from platoon_like.run import events

SCRIPT = """
    worker = platoon_like.Worker()
    model, results = {"w": np.zeros(1)}, []
    validate = lambda model: {"loss": abs(model["w"][0] - 3)}
    worker.attach(model, validate=validate, on_validation=results.append)
    for _ in worker.epochs(6):
        for _ in worker.batches(1, 1):
            model["w"] += 1
            worker.step()
    worker.finish(load="best")
    mark("end", [model["w"][0], [result["metrics"]["loss"] for result in results]])
"""


def climbing(sim, load="center", validate=lambda model: {"loss": abs(model["w"][0] - 5)}):
    results, ends = {}, {}

    def script(worker, script):
        model, own = {"w": np.zeros(1)}, results.setdefault(worker.rank, [])
        worker.attach(model, validate=validate, on_validation=own.append if validate else None)
        for _ in worker.iterations(20):
            script.pause("training")
            model["w"] += 1
            worker.step(2)
        worker.finish(load=load)
        ends[worker.rank] = model["w"][0]

    sim.script = script
    return results, ends


@pytest.mark.parametrize(
    "settings", [{}, {"sync__rule": "local-sgd"}, {"validation__device": "cpu"}]
)
def test_every_worker_hears_of_every_validation_once_and_in_order(sim, settings):
    results, ends = climbing(sim, "best")
    sim.start(2, validation__every=8, **settings).until(lambda: len(results.get(1, [])) == 3)
    sim.kill(sim.bring(next(script for script in sim.scripts if script.rank == 1), "training"))
    summary = sim.end()
    logged = [e for e in events.read(sim.run.events) if isinstance(e, events.Validation)]
    expected = [
        {"examples": e.examples, "metrics": e.metrics, "step": e.examples // 4, "best": e.best}
        for e in logged
    ]
    assert results[0] == results[1] == expected and len(expected) > 5
    assert expected[-1]["examples"] == summary.examples
    assert ends[0] == ends[1] != sim.center[0]
    assert abs(ends[0] - 5) == summary.best.metrics["loss"]


def test_with_no_best_the_final_center_is_loaded_and_that_is_said(sim):
    _, ends = climbing(sim, "best", validate=None)
    with pytest.warns(UserWarning, match="no best to load"):
        sim.start(1).end()
    assert ends[0] == sim.center[0]


def test_a_center_that_has_not_moved_does_not_use_up_patience(sim):
    results, _ = climbing(sim, validate=lambda model: {"loss": -model["w"][0]})
    summary = sim.start(1, sync__tau=6, validation__every=2, validation__patience=2).end()
    assert summary.reason == "script" and len(results[0]) > 20


def test_one_that_moves_and_gets_no_better_does(sim):
    climbing(sim, validate=lambda model: {"loss": model["w"][0]})
    summary = sim.start(1, sync__tau=6, validation__every=2, validation__patience=2).end()
    assert (summary.reason, summary.workers[0].steps) == ("patience", 18)


def test_a_lone_script_has_its_best_too(lab):
    lab.python(lab.script(SCRIPT)).ends()
    assert lab.value("end") == [3, [2, 1, 0, 1, 2, 3, 3]]
