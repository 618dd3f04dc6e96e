"""Runs that version 0.1.0 saved under `auto`. The fixture's README says how they were made."""

import shutil
from pathlib import Path

import pytest

FIXTURE = Path(__file__).parents[1] / "fixtures" / "auto"


def losses(output):
    """By step, from lines such as `[0] 16 0.8125`."""
    return {int(step): float(loss) for _, step, loss in map(str.split, output.splitlines())}


@pytest.mark.parametrize(("run", "saved_at"), [("before-switch", 16), ("after-switch", 61)])
def test_the_loss_goes_on_as_it_would_have_under_that_version(lab, run, saved_at):
    shutil.copytree(FIXTURE, lab.folder, dirs_exist_ok=True)
    (lab.folder / run).rename(lab.dir)
    resumed = losses(lab.cli("run", "train.py", "--run-dir", "run", "--resume").ends().out)
    whole = losses((FIXTURE / "losses.txt").read_text())
    assert resumed == pytest.approx({step: whole[step] for step in range(saved_at, 120)}, rel=0.05)
    assert 0 < lab.summary["sync"]["switched_at"] < 60
