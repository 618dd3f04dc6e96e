"""Runs of the removed trainers on Worker can still be read, and continued as the changelog says."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from lab import ROOT
from safetensors.torch import load_file, load_model

from platoon_like.cli.report.command import report

FIXTURE = Path(__file__).parents[1] / "fixtures" / "trainers"
STEPS = 40  # in all: five epochs of 64 examples, for two ranks with batches of four
# For each library: the examples that the run had trained on, and its best loss.
RUNS = {"huggingface": (252, 0.55879), "lightning": (200, 0.945717)}
# The changelog's names for what the Lightning script writes out.
LOADERS = "train_loader, val_loader", "DataLoader(data, 4), DataLoader(data[:8], 4)"

NOTE_STEPS = """
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    steps = []

    @register_optimizer_step_pre_hook
    def note_step(optimizer, *_):
        (weight,) = trainer.model.parameters()
        if state := optimizer.state.get(weight):
            rate = optimizer.param_groups[0]["lr"]
            steps.append({"lr": rate, "weight": weight.tolist()})
            steps[-1] |= {name: value.tolist() for name, value in state.items()}
"""
LEAVE_NOTES = """
    step = getattr(trainer.state, "global_step", None) or trainer.global_step
    mark(f"rank-{os.environ['RANK']}", {"first": steps[0], "count": len(steps), "last": step})
"""


@pytest.fixture(params=RUNS)
def library(request, lab):
    """The library's name. The lab's folder holds a copy of its run."""
    shutil.copytree(FIXTURE / request.param, lab.folder, dirs_exist_ok=True)
    return request.param


def upgraded(script, library):
    """Apply the changelog's diff for that library."""
    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL)
    (diff,) = (diff for diff in diffs if f"platoon_like.{library}" in diff)
    changes = re.findall(r"^-(.*\n)(?:\+(.*\n))?", diff.replace(*LOADERS), re.MULTILINE)
    for old, new in [("import platoon_like\n", ""), *changes]:
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    assert "platoon_like" not in script
    return script


def trainers_checkpoint(library):
    """Its step, its weights, and the optimizer's state for them."""
    if library == "lightning":
        saved = torch.load(FIXTURE / "lightning/out/last.ckpt")
        step, weights = saved["global_step"], saved["state_dict"]
        (optimizer,) = saved["optimizer_states"]
    else:
        folder = FIXTURE / "huggingface/out/checkpoint-30"
        step = json.loads((folder / "trainer_state.json").read_text())["global_step"]
        weights = load_file(folder / "model.safetensors")
        optimizer = torch.load(folder / "optimizer.pt")
    return step, weights["table.weight"], optimizer["state"][0]


def test_status_answers_with_all_that_the_summary_holds(lab, library):
    status = lab.client.status()
    assert (status["state"], status["examples"]) == ("interrupted", RUNS[library][0])
    assert {key: status[key] for key in lab.summary} == lab.summary


@pytest.mark.slow
def test_a_report_has_the_runs_ending_and_its_curves(lab, library):
    page = report([lab.dir], None, None, None).read_text()
    assert f"the run was interrupted after {RUNS[library][0]} examples: SIGTERM" in page
    assert "<h3>Training loss</h3>" in page and "<h3>Validation " in page


def test_the_weights_load_and_have_their_score(lab, library):
    model, tokens = torch.nn.ModuleDict({"table": torch.nn.Embedding(8, 8)}), torch.arange(8)
    losses = {}
    for name in ("best", "center"):
        load_model(model, lab.dir / f"{name}.safetensors")
        logits = model["table"](tokens)
        losses[name] = torch.nn.functional.cross_entropy(logits, (tokens + 1) % 8).item()
    assert losses["best"] == pytest.approx(RUNS[library][1], abs=1e-5)
    assert losses["center"] < 1  # a guess would have 2.08


@pytest.mark.slow
def test_the_changelogs_steps_continue_it_with_its_optimizer_and_its_step(lab, library):
    script = upgraded((lab.folder / "train.py").read_text(), library)
    lab.script(NOTE_STEPS, script, LEAVE_NOTES)
    lab.cli("torchrun", "--standalone", "--nproc-per-node", 2, "train.py").ends()
    step, weight, state = trainers_checkpoint(library)
    assert 0 < state["step"] < step < STEPS  # worker 0 took fewer steps than the run
    first = {name: value.tolist() for name, value in state.items()}
    first |= {"weight": weight.tolist(), "lr": pytest.approx(0.1 * (1 - step / STEPS))}
    for rank in range(2):
        assert lab.value(f"rank-{rank}") == {"first": first, "count": STEPS - step, "last": STEPS}
