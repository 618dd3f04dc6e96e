"""What version 0.1.0 wrote must still be read. The fixture's README says how it was made."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from platoon_like.cli.report.command import report

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def released(lab):
    """A lab whose folder holds a copy of the fixture."""
    shutil.copytree(FIXTURE, lab.folder, dirs_exist_ok=True)
    return lab


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_status_answers_with_all_that_the_summary_holds(released):
    saved = released.summary
    status = json.loads(released.cli("status", "run", "--json").ends().out)
    assert {key: status[key] for key in saved} == saved
    assert "interrupted (SIGTERM)" in released.cli("status", "run").ends().out


@pytest.mark.slow
def test_a_report_has_the_runs_score_and_curves(released):
    page = report([released.dir], None, released.folder / "table.csv", None).read_text()
    assert "the run was interrupted after 78 examples: SIGTERM" in page
    for title in ("Validation loss", "Training loss", "Distance from the center", "Placement"):
        assert f"<h3>{title}</h3>" in page
    (row,) = read_csv(released.folder / "table.csv")
    assert (row["tau"], row["workers"], row["best"][:6]) == ("2", "2", "0.6529")


def test_a_resume_trains_each_example_once_an_epoch_over_both_parts(released):
    before = released.summary
    process = released.cli("run", "train.py", "--run-dir", "run", "--resume").ends()
    assert sorted(process.out.splitlines()) == [
        f"[{rank}] starting at step 10, with the counter at 10" for rank in range(2)
    ]
    seen = Counter(map(int, (released.folder / "seen.txt").read_text().split()))
    assert seen == dict.fromkeys(range(50), 3)
    after = released.summary
    assert (after["state"], after["reason"], after["examples"]) == ("finished", "epochs", 150)
    assert after["best"]["metrics"]["loss"] < before["best"]["metrics"]["loss"]


@pytest.mark.slow
def test_a_sweep_continues_from_its_interrupted_trial(released):
    flags = ("-n", 1, "--set", "stop.epochs=3", "--grid", "sync.beta=5,0.5,0.9")
    released.cli("sweep", "train.py", "--run-dir", "sweep", *flags).ends()
    rows = read_csv(released.folder / "sweep/results.csv")
    assert sorted((row["trial"], row["state"], row["examples"]) for row in rows) == [
        ("trial-001", "refused", ""),
        ("trial-002", "finished", "150"),
        ("trial-003", "finished", "150"),
    ]
    log = (released.folder / "sweep/trial-002/logs/worker-0.log").read_text()
    assert log.splitlines()[-1] == "starting at step 17, with the counter at 17"


@pytest.mark.parametrize(
    ("name", "flags"),
    [("ordinary", ["-n", 1]), ("deterministic", ["-n", 2, "--set=run.deterministic=true"])],
)
def test_a_seed_gives_the_same_batches_and_random_numbers(lab, name, flags):
    process = lab.cli("run", FIXTURE / "order.py", "--set=run.seed=7", *flags).ends()
    by_worker = sorted(process.out.splitlines(), key=lambda line: line.split()[0])
    assert by_worker == (FIXTURE / f"order-{name}.txt").read_text().splitlines()
