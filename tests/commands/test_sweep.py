import csv
import json
import math
import signal
import textwrap
import tomllib

import pytest
from lab import until

from platoon_like import Error
from platoon_like.cli.sweep import directory, space
from platoon_like.cli.sweep.plan import SweepPlan
from platoon_like.cli.sweep.sampler import propose
from platoon_like.cli.sweep.search import Search, Trial
from platoon_like.cli.sweep.space import Choices, Range
from platoon_like.config import entries
from platoon_like.config.resolve import resolve
from platoon_like.launcher.script import Script

SCRIPT = """
    worker = platoon_like.Worker()
    x = worker.user.get("x", 0)
    with open("starts", "a") as file:
        print(x, file=file)
    model = {"w": np.ones(4)}
    worker.attach(model, validate=lambda _: {"loss": (worker.eta or 0) + (x - 3) ** 2})
    while worker.running:
        if x == -1:
            sys.exit("=no data")
        if x == -2:
            model["w"][:] = np.nan
        if x == 3 and "hold" in sys.argv and not marked("released"):
            mark("held")
            time.sleep(0.01)
            worker.step(examples=0)
        else:
            worker.step()
    worker.finish()
"""


def sweep(lab, *flags, script=SCRIPT):
    common = ("--run-dir", "sweep", "-n", 1, "--set", "stop.examples=100")
    return lab.cli("sweep", lab.script(script), *common, *flags)


def results(lab, *columns):
    with (lab.folder / "sweep" / "results.csv").open(newline="") as file:
        return [tuple(row[key] for key in columns) for row in csv.DictReader(file)]


def plan(*settings, grid=(), search=()):
    flags = [entries.checked(*entries.parse_assignment(text)) for text in settings]
    config = resolve([entries.checked("run.devices", ["cpu", "cpu"])], flags)
    return SweepPlan.new(Script("train.py", []), config, list(grid), list(search))


def search(trials, *settings):
    found = Search(plan("stop.epochs=1", *settings), None)
    found.trials = trials
    return found


@pytest.mark.slow
def test_a_grid_outlives_its_failures_and_its_best_config_runs(lab):
    early = ("--set", "stop.target=50", "--set", "validation.every=10", "--set=run.max_restarts=0")
    process = sweep(lab, "--grid", "user.x=-1,5,-2,2", *early).ends()
    rows = results(lab, "rank", "user.x", "best", "examples", "state")
    assert rows[:2] == [("1", "2", "1.0", "100", "finished"), ("2", "5", "4.0", "100", "finished")]
    assert [(row[0], row[-1]) for row in rows[2:]] == [("", "failed")] * 2
    assert "=no data" in process.err
    assert "NaN" in process.err and "budgets differ" not in process.err
    assert process.out.splitlines()[1].split()[:4] == ["1", "trial-004", "2", "1"]
    assert "trial-004" in (lab.folder / "sweep" / "report.html").read_text()
    lab.cli("run", "train.py", "-c", "sweep/best.toml", "--run-dir", lab.dir).ends()
    assert (lab.summary["reason"], lab.summary["best"]["metrics"]) == ("target", {"loss": 1})


@pytest.mark.slow
def test_workers_are_searched_and_values_that_clash_are_a_result(lab):
    sweep(lab, "--grid", "sync.beta=1.5", "--grid", "run.workers=1,2").ends()
    assert results(lab, "run.workers", "state") == [("2", "finished"), ("1", "refused")]
    summary = json.loads((lab.folder / "sweep/trial-002/summary.json").read_text())
    assert (len(summary["workers"]), summary["sync"]["alpha"]) == (2, 0.75)


@pytest.mark.slow
def test_a_sweep_continues_after_an_interrupt_and_after_a_kill(lab):
    flags = ("--grid", "user.x=1,3", "--", "hold")
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        process = sweep(lab, *flags)
        lab.value("held")
        process.send_signal(number)
        process.ends(status)
        until(lambda: not lab.processes())
        (lab.folder / "held.json").unlink()
        assert results(lab, "user.x") == [("1",)]
    lab.mark("released")
    sweep(lab, *flags).ends()
    assert results(lab, "user.x", "examples") == [("3", "100"), ("1", "100")]
    assert (lab.folder / "starts").read_text().split() == ["1", "3", "3", "3"]


def test_a_directory_holds_one_sweep_at_a_time(lab):
    with directory.locked(lab.folder / "sweep"):
        sweep(lab).refuses(2, "already running")


@pytest.mark.slow
def test_the_default_search_starts_from_the_config_and_can_be_extended(lab):
    for count in (1, 2):
        sweep(lab, "--set", "sync.eta=0.5", "--trials", count).ends()
    rows = results(lab, "trial", "sync.beta", "sync.tau", "sync.eta")
    assert ("trial-001", "0.9", "10", "0.5") in rows
    assert len({row[1:] for row in rows}) == len((lab.folder / "starts").read_text().split()) == 2
    best = tomllib.loads((lab.folder / "sweep" / "best.toml").read_text())
    assert best["sync"]["eta"] == min(float(row[3]) for row in rows)


def test_a_script_with_no_score_ends_the_sweep_at_once(lab):
    script = "platoon_like.Worker().attach({'w': np.ones(4)})"
    sweep(lab, "--grid", "sync.tau=1,2", script=script).refuses(2, "no validate function")
    assert not (lab.folder / "sweep" / "trial-002").exists()


def test_a_full_disk_is_no_result_and_its_trial_is_run_again(lab):
    full = "import resource\nmarked('room') or resource.setrlimit(resource.RLIMIT_FSIZE, (100, -1))"
    sweep(lab, "--grid=user.x=1", script=full + textwrap.dedent(SCRIPT)).refuses(1, "make room")
    lab.mark("room")
    sweep(lab, "--grid=user.x=1", script=full + textwrap.dedent(SCRIPT)).ends()
    assert results(lab, "trial", "state") == [("trial-001", "finished")]


@pytest.mark.slow
def test_a_sweep_in_which_nothing_worked_fails(lab):
    sweep(lab, "--grid", "sync.beta=5,6").refuses(
        1, "no trial finished", "alpha must be from 0 to 1"
    )
    assert not (lab.folder / "sweep" / "best.toml").exists()


@pytest.mark.parametrize(
    ("text", "axis"),
    [
        ("sync.tau=1, 4,1e1,4", Choices([1, 4, 10])),
        ("sync.tau=[[0, 8], [100, 2]],4", Choices([[(0, 8), (100, 2)], 4])),
        ("sync.eta=.1,.5", Choices([0.1, 0.5])),
        ("user.kind=lstm,gru,../x", Choices(["lstm", "gru", "../x"])),
        ('user.kind="a,b",true', Choices(["a,b", True])),
        ("sync.tau=1..64", Range(1, 64, whole=True)),
        ("sync.beta=0..1", Range(0, 1)),
        ("user.dropout=0..0.5", Range(0, 0.5)),
    ],
)
def test_spaces_as_typed(text, axis):
    assert space.parse("--search", [text]) == {text.partition("=")[0]: axis}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"grid": ["sync.tau"]}, "expects KEY=VALUES"),
        ({"grid": ["tau=1,2"]}, "the nearest is sync.tau"),
        ({"grid": ["sync.tau=1,0"]}, "must be a whole number, at least 1"),
        ({"grid": ["user.x=1,,2"]}, "is missing"),
        ({"grid": ["sync.tau=1", "sync.tau=2"]}, "twice"),
        ({"grid": ["sync.tau=1..4"]}, "use --search"),
        ({"grid": ["stop.examples=1,2"]}, "one budget"),
        ({"search": ["sync.tau=4..1"]}, "must rise"),
        ({"search": ["user.x=0..inf"]}, "must rise"),
        ({"grid": ["sync.tau=1"], "search": ["user.x=1"]}, "not both"),
    ],
)
def test_bad_spaces_are_refused_before_any_trial(flags, words):
    with pytest.raises(Error, match=words):
        plan("stop.examples=10", **flags)


def test_a_budget_is_required():
    with pytest.raises(Error, match=r"--set stop\.examples="):
        plan("stop.seconds=10")


def test_only_the_same_command_continues_a_sweep(tmp_path):
    point = {"sync.tau": [(0, 8), (100, 2)], "user.clip": math.inf}
    first = search([Trial("trial-001", point)])
    directory.save(tmp_path, first)
    (trial,) = directory.read_trials(tmp_path, first.plan)
    assert first.plan.config(trial.point) == first.plan.config(point)
    with pytest.raises(Error, match="another config"):
        directory.read_trials(tmp_path, plan("stop.epochs=2"))


def test_the_default_space_follows_the_scripts_rate_and_spares_schedules():
    first = [Trial("trial-001", {}, "finished", score=1, rate=0.04)]
    assert search(first).space == {
        "sync.beta": Range(0.09, 1.2),
        "sync.tau": Range(1, 64, whole=True),
        "sync.eta": Range(0.01, 0.16),
    }
    assert list(search(first, "sync.eta=[[0, 0.04]]").space) == ["sync.beta", "sync.tau"]
    assert list(search(first, "sync.rule=diloco").space) == ["sync.tau", "sync.eta"]


def test_a_grid_may_span_rules_with_and_without_a_beta():
    rules = Search(plan("stop.epochs=1", "sync.beta=0.5", grid=["sync.rule=easgd,asgd"]), None)
    while point := rules.next_point():
        rules.trials.append(Trial("", point))
    assert [rules.plan.trial_config(t.point).sync.rule for t in rules.trials] == ["easgd", "asgd"]


def test_a_trial_that_diverged_after_a_good_score_does_not_win():
    scores = [("failed", 9), ("finished", None), ("finished", 1), ("finished", 2), ("begun", None)]
    trials = [Trial(str(n), {}, state, score=score) for n, (state, score) in enumerate(scores)]
    ranked = search(trials, "validation.goal=max").ranked
    assert [trial.name for trial in ranked] == ["3", "2", "0", "1"]


def test_the_sampler_closes_in_on_the_best_and_keeps_away_from_failures():
    past = []
    for _ in range(30):
        point = propose({"x": Range(1e-4, 1e4)}, past, seed=0)
        past.append((point, math.inf if point["x"] > 1 else abs(math.log10(point["x"]) + 2)))
    late = [cost for _, cost in past[15:]]
    assert sum(cost < 1 for cost in late) > 7  # at random: 1 in 4


def test_a_small_space_is_tried_once_and_then_the_search_ends():
    past = []
    while point := propose({"x": Choices([[1], "b", 3])}, past, seed=0):
        past.append((point, 1.0))
    assert sorted(str(point["x"]) for point, _ in past) == ["3", "[1]", "b"]


@pytest.mark.slow
def test_a_trials_warnings_reach_the_terminal_once(lab):
    script = SCRIPT.replace('"loss"', '"accuracy"')
    process = sweep(lab, "--grid=user.x=1,2", "--set=validation.metric=accuracy", script=script)
    assert process.ends().err.count("the lowest accuracy counts as best") == 1


def test_a_trial_that_was_stopped_short_is_not_ranked():
    assert not Trial("trial-001", {}, "finished", reason="stop", score=0.0).eligible
