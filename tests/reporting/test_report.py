import csv
import math
import sys
import time
from html.parser import HTMLParser

import numpy as np
import pytest
import runs
from msgspec.structs import replace
from runs import history, progress, validation, worker

from platoon_like import Error
from platoon_like.cli.report import curves
from platoon_like.cli.report.command import report
from platoon_like.cli.report.comparison import Comparison
from platoon_like.cli.report.findings import findings
from platoon_like.cli.report.history import History
from platoon_like.controller.context import Context
from platoon_like.controller.members.roster import Mode, Roster
from platoon_like.controller.reporting.reporter import Reporter
from platoon_like.ipc.block import Block
from platoon_like.run.log import Log

ENDLESS = """
    worker = platoon_like.Worker()
    model = {"w": np.ones(4)}
    worker.attach(model, validate=lambda m: {"loss": m["w"][0]})
    while worker.running:
        model["w"] *= 0.999
        worker.step(loss=model["w"][0])
        time.sleep(0.001)
    worker.finish()
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self._text = [], [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self._text).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if self.lasttag != "style":
            self._text.append(data)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_real_run_is_reported_while_live_and_when_ended(lab):
    process = lab.launch(ENDLESS, validation__every=50)
    lab.training(2)
    lab.client.set(tau=3)
    lab.client.valid()
    assert "running" in Page(report([lab.dir], None, None, None)).text
    lab.client.stop()
    process.ends()
    assert lab.cli("report", "run").ends().out == "run/report.html\n"
    page = Page(lab.dir / "report.html")
    for words in ("finished", "Validation loss", "Training loss", "shared memory", "set tau=3"):
        assert words in page.text
    assert "Distance from the center" in page.text
    assert page.tags.count("svg") == 6
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links)


def test_a_crashed_run_is_read_up_to_its_last_whole_event(tmp_path):
    events = [
        validation(500, loss=3),
        {"event": "novelty"},
        progress(2000),
        validation(2000, loss=2),
    ]
    stale = {"examples": 500, "metrics": {"loss": 3}}
    run = history(tmp_path, *events, '{"event":"progress","exam', state="running", best=stale)
    assert (run.summary.examples, run.summary.seconds, run.score) == (2000, 20, 2)
    assert findings(run) == ["the run failed after 2,000 examples: the controller died"]


def test_a_resume_voids_what_came_after_the_checkpoint(tmp_path):
    resumed = {"event": "start", "pid": 1, "devices": [], "sync": runs.SYNC}
    resumed |= {"resumed": True, "examples": 200}
    run = history(tmp_path, *map(progress, (100, 200, 300, 400)), resumed, progress(250))
    assert [point.examples for point in run.progress] == [100, 200, 250, 1000]
    assert run.incidents == [(200, "the run was resumed")]


def test_a_run_that_never_trained_has_a_page(tmp_path):
    run = runs.write(tmp_path, state="failed", reason="no data", examples=0, seconds=0, workers=[])
    run.events.unlink()
    text = Page(report([tmp_path], None, None, None)).text
    assert "no data" in text
    assert "There are no curves" in text


LOSS = {"event": "loss", "rank": 1, "cause": "killed", "restarted": True}
LOSS |= {"examples": 5, "seconds": 0.05}
STEADY = [progress(n, distance=min(n, 200)) for n in range(50, 1001, 50)]
DRIFTING = [progress(n, distance=1.005**n) for n in range(50, 1001, 50)]


@pytest.mark.parametrize(
    ("events", "second", "finding"),
    [
        (STEADY, {}, None),
        (DRIFTING, {}, "drifting apart"),
        ([], {"sync_seconds": 2.9, "wait_seconds": 2}, "20% of the workers' time is lost to sync"),
        ([], {"validation_seconds": 19.8}, "50% of the workers' time goes to validation"),
        ([], {"steps": 50}, "worker 1 is slow: 5 steps a second, against the others' 10"),
        ([], {"steps": 50, "train_seconds": 5}, None),  # it only joined late
        ([{"event": "warning", "text": "the run crosses CPU sockets"}] * 2, {}, "crosses CPU"),
        ([LOSS, LOSS], {}, "worker 1 died 2 times and was restarted: killed"),
    ],
)
def test_each_finding_comes_alone(tmp_path, events, second, finding):
    found = findings(history(tmp_path, *events, workers=[worker(0), worker(1, **second)]))
    assert [finding in text for text in found] == ([True] if finding else [])


def test_runs_are_ranked_and_timed_to_the_middle_runs_score(tmp_path, capsys):
    def write(name, scores, **fields):
        events = [validation(250 * n, accuracy=score) for n, score in enumerate(scores, 1)]
        config = {"validation": {"metric": "accuracy", "goal": "max"}, "user": {"size": len(name)}}
        runs.write(tmp_path / "all" / name, events, config, **fields)

    write("slow", [0.1, 0.5, 0.7, 0.6])
    write("quick", [0.2, 0.8, None, 0.9])
    write("broken", [0.3], state="failed", examples=250)
    page = Page(report([tmp_path / "all"], None, tmp_path / "out.csv", None))
    columns = ("run", "best", "seconds_to_target", "examples_to_target", "user.size", "eta")
    assert [[row[key] for key in columns] for row in read_csv(tmp_path / "out.csv")] == [
        ["quick", "0.9", "5.0", "500", "5", "0.05"],
        ["slow", "0.7", "7.5", "750", "4", "0.05"],
        ["broken", "0.3", "", "", "6", "0.05"],
    ]
    assert "α β τ p η ρ user.size examples time best accuracy time to 0.7" in page.text
    warning = "the budgets differ: broken saw 250 examples"
    assert warning in page.text
    assert warning in capsys.readouterr().err


def test_warnings_are_only_for_runs_that_do_not_compare(tmp_path):
    one = history(tmp_path / "a", validation(1000, loss=1))
    close = history(tmp_path / "b", validation(1000, loss=2), examples=1010)
    other = history(tmp_path / "c", config={"validation": {"metric": "error"}})
    assert not list(Comparison([one, close]).warnings())
    assert "validation.metric" in next(Comparison([one, other]).warnings())
    assert [row["seconds_to_target"] for row in Comparison([one, close], 1.5).rows()] == [10, None]


def test_what_users_wrote_stays_text(tmp_path):
    metric, name = "=<script>$\\bad{$</script>", '@<img src=x onerror="f()">'
    for folder, value in ((name, "+1+1\x1b"), ("plain", -1)):
        config = {"validation": {"metric": metric}, "user": {"<b>": value}}
        events = [progress(10, metrics={metric: 1}), validation(10, **{metric: -2})]
        runs.write(tmp_path / folder, events, config, state="failed", reason="<iframe>")
    for folders in ([tmp_path / name], [tmp_path]):
        page = Page(report(folders, None, tmp_path / "out.csv", None))
        assert not {"script", "img", "iframe"} & set(page.tags)
        assert all(words in page.text for words in (metric, name, "user.<b>", "<iframe>"))
    rows = read_csv(tmp_path / "out.csv")
    assert [[row[key] for key in ("run", "metric", "user.<b>", "best")] for row in rows] == [
        [f"'{name}", f"'{metric}", "'+1+1\\x1b", "-2.0"],
        ["plain", f"'{metric}", "-1", "-2.0"],
    ]


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("values", [[0, 0], [1, 1e308, None], [1e-320, 1], [-5]])
def test_odd_values_are_drawn(tmp_path, values):
    runs.write(tmp_path, [validation(n, loss=value) for n, value in enumerate(values)], examples=0)
    assert Page(report([tmp_path], None, None, 1e308)).tags.count("svg") == 2


def test_thinning_keeps_the_ends_and_the_extremes():
    points = np.random.default_rng(0).random((100_000, 3))
    points[:, 0] = np.arange(len(points))
    points[[777, 50_001, 50_002], 2] = -1, 9, math.nan
    kept = curves.thin(points, 100)[:, 0].tolist()
    assert len(kept) <= 100
    assert kept == sorted(kept)
    assert {0, 777, 50_001, 99_999} <= set(kept)


def test_the_page_does_not_grow_with_the_run(tmp_path):
    noise = np.random.default_rng(0).random(50_000).tolist()
    runs.write(tmp_path, [validation(n, loss=value) for n, value in enumerate(noise)])
    assert report([tmp_path], None, None, None).stat().st_size < 100_000


def test_bad_input_gets_one_message(lab, monkeypatch):
    lab.cli("report", "nowhere").refuses(2, "there is no run in")
    run = runs.write(lab.folder / "elsewhere")
    with pytest.raises(Error, match=r"cannot write .*: Is a directory"):
        report([run.path], run.logs, None, None)
    with pytest.raises(Error, match="--target must be a number"):
        report([run.path], None, None, math.nan)
    run.events.unlink()
    (run.path / "resolved.toml").write_text("[run")
    with pytest.raises(Error, match="cannot read"):
        report([run.path], None, None, None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(Error, match=r"needs matplotlib: pip install 'platoon_like\[report\]'"):
        report([run.path], None, None, None)


def test_starting_a_run_loads_nothing_slow(lab):
    slow = {"jinja2", "matplotlib", "optuna", "rich", "tensorboard"}
    code = f"import sys, platoon_like.cli; print({slow} & set(sys.modules))"
    assert lab.python("-c", code).ends().out == "set()\n"


def test_progress_is_dense_at_first_and_a_week_leaves_a_small_file(tmp_path, monkeypatch):
    run, seconds = runs.write(tmp_path), 0.0
    monkeypatch.setattr(time, "monotonic", lambda: seconds)
    config, block = run.read_config(), Block(started=1)
    roster, summary = Roster(config, Mode.LONE), runs.summary(state="running")
    reporter = Reporter(
        Context(run, config, block, roster, Log(run)), lambda: replace(summary, seconds=seconds)
    )
    monkeypatch.setattr(reporter, "record", lambda: None)
    while (seconds := seconds + max(0.1, seconds / 300)) < 7 * 86_400:
        reporter.progress()
    times = [point.seconds for point in History.read(run, "week").progress]
    assert sum(at < 3 for at in times) >= 10
    assert len(times) < 1200
    assert times[-1] > 0.98 * seconds
