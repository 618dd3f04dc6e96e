"""What the user is told of a run whose workers are started by hand."""

import msgspec
import numpy as np
import pytest
from lab import ROOT, until

from platoon_like.cli import display
from platoon_like.cli.live import view
from platoon_like.cli.live.pace import Pace
from platoon_like.cli.report import curves
from platoon_like.cli.report.findings import findings
from platoon_like.cli.report.history import History
from platoon_like.ipc import messages
from platoon_like.run.summary import Summary


def endless(worker, script):
    worker.attach({"w": np.zeros(2)})
    while worker.running and not getattr(script, "leaves", False):
        worker.step(loss=0.25)
        script.pause("training")
        script.sim.now += 0.1


def begin(sim, workers=2, **settings):
    sim.script = endless
    sim.start(by_hand=True, **settings)
    return [sim.bring(sim.launch(), "training") for _ in range(workers)]


def status(sim):
    return sim.send(messages.Status()).value(Summary)


def rows(summary):
    return display.status(msgspec.to_builtins(summary)).splitlines()[-2:]


def stop(sim):
    sim.send(messages.Stop())
    return sim.end()


def test_a_dead_worker_is_marked_until_another_takes_its_place(sim):
    _, second = begin(sim)
    sim.until(lambda: all(worker.metrics for worker in status(sim).workers))
    sim.kill(second)
    sim.tick()
    now = status(sim)
    assert [worker.absent for worker in now.workers] == [None, "dead"]
    assert [row.split("  ")[-1] for row in rows(now)] == ["loss=0.25", "(dead) loss=0.25"]
    assert view.line(now, Pace()).endswith("[0] loss=0.25; [1] dead")
    assert ["dead" in row for row in view.panel(now, Pace(), 100, 20, "utf-8")[-2:]] == [
        False,
        True,
    ]
    sim.bring(sim.launch(), "training")
    assert [worker.absent for worker in status(sim).workers] == [None, None]


def test_a_worker_that_leaves_is_not_called_dead(sim):
    _, second = begin(sim)
    second.leaves = True
    sim.until(lambda: not second.alive())
    assert ["(left)" in row for row in rows(status(sim))] == [False, True]
    assert "(" not in "".join(rows(stop(sim)))


def test_the_launchers_restart_is_shown_and_an_interruption_kills_nobody(sim):
    sim.script = endless
    first, second = sim.start().scripts
    sim.bring(first, "training"), sim.bring(second, "training")
    sim.kill(second)
    assert [worker.absent for worker in status(sim).workers] == [None, "restarting"]
    sim.bring(sim.scripts[-1], "training")
    sim.interrupt()
    assert not any(worker.dead for worker in sim.end().workers)


@pytest.mark.parametrize(
    ("returns", "fate", "incident"),
    [(True, "was restarted", "was restarted"), (False, "did not come back", "was lost")],
)
def test_the_report_says_whether_a_worker_came_back(sim, returns, fate, incident):
    _, second = begin(sim)
    sim.until(lambda: False, seconds=3)
    sim.kill(second)
    sim.until(lambda: False, seconds=3)
    if returns:
        sim.bring(sim.launch(), "training")
        sim.until(lambda: False, seconds=3)
    assert [worker.dead for worker in stop(sim).workers] == [False, not returns]
    run, cause = History.read(sim.run, "run"), f"its process ({second.pid}) died"
    assert f"worker 1 died once and {fate}: {cause}" in findings(run)
    assert [text for _, text in run.incidents] == [f"worker 1 {incident}: {cause}"]
    loss = curves.plots([run], None)[0][0].curves[1].points[:, 2]
    assert np.isnan(loss[-1]) == (not returns)  # a dead worker's curve does not run on


@pytest.mark.parametrize(
    ("setting", "planned", "for_now"),
    [
        ({"sync__alpha": 0.3}, "alpha=0.3 beta=0.6", "alpha=0.3 beta=0.3"),
        ({"sync__beta": 0.9}, "alpha=0.45 beta=0.9", "alpha=0.9 beta=0.9"),
    ],
)
def test_the_first_line_of_settings_is_for_all_the_workers(sim, setting, planned, for_now):
    begin(sim, workers=1, **setting)
    assert f" {planned} tau=2; effective batch 2 (2 x 1)\n" in sim.log
    assert f" for now, with 1 of 2 workers training: {for_now} tau=2\n" in sim.log


@pytest.mark.slow
def test_the_example_controller_takes_the_flag_that_it_advises(lab):
    serve = (ROOT / "controller/serve.py", "-n", 1, "--run-dir", lab.dir)
    lab.run("platoon_like.Worker().attach({'w': np.ones(1)})", n=1)
    lab.python(*serve).refuses(2, "continue it with --resume")
    controller = lab.python(*serve, "--resume")
    until((lab.dir / "controller.json").exists)
    lab.client.stop()
    assert "resumed at 0 examples" in controller.ends().err
