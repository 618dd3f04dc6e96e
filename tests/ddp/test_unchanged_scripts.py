"""`platoon-like torchrun` with real ranks. Starting them is slow, so each run has many cases."""

import importlib.util
import json
import os
import re
import signal
from pathlib import Path

import pytest
from lab import PLAIN_RANKS, until

from platoon_like import Error
from platoon_like.cli.report.findings import findings
from platoon_like.cli.report.history import History
from platoon_like.run import weights
from platoon_like.run.directory import RunDir

AT_ONCE = ["--set", "sync.warmup=1"]
SWITCHED = re.findall(
    r"^def (\w+)\(\):",
    Path(__file__).with_name("scripts").joinpath("switched.py").read_text(),
    re.M,
)
ON_ANY_DEVICE = [case for case in SWITCHED if case != "synchronised_batch_norm"]
STAYING = {
    "gradients_that_agree": "the gradients agree by",
    "zero": "as with ZeRO",
    "uneven_inputs": "the script uses Join",
    "master_weights": "keeps changing its weights",
    "weights_that_the_script_moves": "keeps changing its weights",
    "an_unknown_gain": "it is not known how Adadelta's steps",
    "a_slow_rank": "DDP's all-reduce costs at most",
}


def passed(process):
    return re.findall(r"passed: (\w+)", process.ends().out)


def log_of(lab):
    return (lab.dir / "logs/controller.log").read_text()


def switched(lab):
    until((lab.dir / "summary.json").exists)
    return until(lambda: (status := lab.client.status())["step_seconds"]["switched"] and status)


@pytest.mark.parametrize("tau", [1, 1000])
def test_the_habits_of_ddp_scripts_work_after_the_switch(commands, tau):
    cases = [case for case in ON_ANY_DEVICE if tau == 1 or "compiled" not in case]
    commands.lab.env["CUDA_VISIBLE_DEVICES"] = "8,9"  # which torchrun deals out, and nobody uses
    flags = [*AT_ONCE, f"--tau={tau}", *["--virtual-local-rank"] * (tau > 1)]
    run = commands.ours("switched.py", *cases, flags=flags)
    assert passed(run) == cases
    assert "too far behind" not in run.err


@pytest.mark.gpu
def test_they_work_on_gpus(gpu_commands):
    run = gpu_commands.ours("switched.py", *SWITCHED, flags=[*AT_ONCE, "--tau=1"])
    assert passed(run) == SWITCHED


def test_a_run_that_stays_has_torchruns_weights_and_says_why(commands, lab):
    expected = commands.theirs("chosen.py", *STAYING).ends().out
    cases = [*STAYING, "a_logged_mean", "noise"]
    run = commands.ours("chosen.py", *cases, flags=["--set=sync.worth=1"]).ends()
    assert run.out.startswith(expected)
    assert "equal weights and optimizers: (True, True)" in run.out
    assert "the script's own collectives make the ranks wait" in run.err
    assert [reason for reason in STAYING.values() if reason not in log_of(lab)] == []
    ending = r"DDP saved \d+% of a typical step, so the run stayed with DDP, apart from"
    assert re.search(ending, run.err.splitlines()[-1])
    assert lab.summary["sync"]["switched_at"] is None
    assert all(lab.summary["step_seconds"].values())

    run = commands.ours("chosen.py", *STAYING, flags=["--rule", "allreduce"]).ends()
    assert run.out == expected
    assert run.err.endswith("the rule is allreduce, so the run stayed with DDP\n")


@pytest.mark.parametrize("way", ["commands", pytest.param("gpu_commands", marks=pytest.mark.gpu)])
def test_waiting_alone_is_a_reason_to_leave(request, way):
    cases = ["ranks_that_are_slow_in_turn", "ranks_with_buffers_that_are_slow_in_turn"]
    assert passed(request.getfixturevalue(way).ours("chosen.py", *cases)) == cases


def test_a_run_that_leaves_tells_what_it_has_gained(commands, double_lab):
    """Its center is on two imaginary GPUs."""
    lab, flags = double_lab, ["--set=sync.worth=0", "--set=sync.center=['cuda:0','cuda:1']"]
    run = commands.ours("chosen.py", "noise", flags=flags).ends()
    assert lab.summary["center"] == "cuda:0,cuda:1"
    assert "equal weights and optimizers: (False, False)" in run.out
    assert "collectives" not in run.err
    step, summary = lab.summary["sync"]["switched_at"], lab.summary
    assert 30 < step < 70
    assert f"leaving DDP at step {step}, because noise dominates" in run.err
    gain = run.err.splitlines()[-1].removeprefix("platoon-like: ")
    ratio = summary["step_seconds"]["ddp"] / summary["step_seconds"]["switched"]
    assert gain.endswith(f"from step {step} on: {ratio:.2f} times as fast")
    assert (summary["state"], summary["examples"]) == ("finished", 2 * 130 * 8)
    assert [worker["steps"] for worker in summary["workers"]] == [130, 130]
    assert gain in findings(History.read(RunDir(lab.dir), "run"))


def test_commands_a_restart_and_the_loss_of_the_controller(commands, lab):
    lab.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or gloo may find its old addresses
    (lab.folder / "finish").touch()
    commands.theirs("endless.py", "until_told").ends()
    (lab.folder / "finish").unlink()
    run = commands.ours("endless.py", "until_told", flags=[*AT_ONCE, "--max-restarts=1"])
    switched(lab)
    assert "resumed at step 10" in run.out
    assert lab.client.set(tau=3, alpha=0.25)["tau"] == 3
    saved = weights.read(Path(lab.client.save()["path"]))
    assert sorted(saved) == ["0.bias", "0.weight", "2.bias", "2.weight"]
    refusals = {
        lab.client.valid: "only the script evaluates",
        lab.client.stop: f"kill {run.pid}",
        lambda: lab.client.set(eta=1): "the script's own",
    }
    for command, words in refusals.items():
        with pytest.raises(Error, match=words):
            command()

    (lab.folder / "fail").touch()
    until(lambda: [w["restarts"] for w in lab.client.status()["workers"]] == [1, 1])
    until(lambda: len(lab.events("warmed-up")) == 2)
    assert run.out.count("resumed at step") == 4

    os.kill(lab.events("start")[0]["pid"], signal.SIGKILL)
    (lab.folder / "finish").touch()
    assert passed(run) == ["until_told"]
    assert "the controller was lost" in run.err
    assert lab.summary["state"] == "finished"
    assert "resumed at step" in commands.theirs("endless.py", "until_told").ends().out


@pytest.mark.parametrize(
    ("end", "status", "state", "reason"),
    [
        (signal.SIGINT, 1, "interrupted", "SIGINT"),
        (signal.SIGKILL, -signal.SIGKILL, "interrupted", "the launcher was killed"),
        ("fail", 1, "failed", "rank 1: exit status 1"),
    ],
)
def test_an_end_has_torchruns_status_and_leaves_nothing(commands, lab, end, status, state, reason):
    run = commands.ours("endless.py", "until_told", flags=AT_ONCE)
    switched(lab)
    run.send_signal(end) if end != "fail" else (lab.folder / end).touch()
    run.ends(status)
    until(lambda: lab.summary["state"] == state)
    assert lab.summary["reason"] == reason or end == "fail"  # the other rank may be noticed first


@pytest.mark.parametrize(
    ("ending", "flags"),
    [
        ("late_threads destroy", AT_ONCE),
        ("late_threads", AT_ONCE),
        ("a_collective_under_way destroy", AT_ONCE),
        ("a_fork_after_the_group_is_gone", []),
    ],
)
def test_a_rank_neither_hangs_nor_crashes_over_gloos_threads(commands, ending, flags):
    commands.ours("endings.py", *ending.split(), flags=flags).ends()


def test_nor_do_the_ranks_that_we_are_compared_with(commands):
    commands.theirs("endings.py", "late_threads").ends()


def test_an_exit_handler_sees_the_center_however_early_it_was_registered(commands):
    run = commands.ours("endings.py", "an_early_exit_handler", flags=AT_ONCE).ends()
    assert run.out.count("True") == 2 and "leaving DDP" in run.err


def test_a_script_with_no_ddp_runs_as_under_torchrun(commands, lab):
    (lab.folder / "site").mkdir()
    (lab.folder / "site/sitecustomize.py").write_text("own = True")
    lab.env["PYTHONPATH"] = f"{lab.folder / 'site'}:{PLAIN_RANKS}"  # so that both commands have it
    script = lab.folder / "plain.py"
    script.write_text(
        "import sys, sitecustomize\n"
        "print(sys.argv, sys.path, sitecustomize.own, 'torch' in sys.modules, end='\\n' * 2)\n"
    )
    arguments = ["--tau", "3", "--", "-c", "a b"]
    ours = commands.ours(script, *arguments).ends()
    assert ours.out.split() == commands.theirs(script, *arguments).ends().out.split()
    assert "trains no DistributedDataParallel module" in ours.err.splitlines()[-1]


def compare_libraries(commands, names):
    results = []
    for start in (commands.theirs, lambda *cases: commands.ours(*cases, flags=AT_ONCE)):
        start("libraries.py", *names).ends()
        results.append(json.loads((commands.lab.folder / "results.json").read_text()))
    for name in names:
        theirs, ours = (each[name] for each in results)
        (before, after), (_, our_after) = theirs["losses"], ours["losses"]
        assert (theirs["apart"], ours["apart"]) == (False, True), name
        assert before - our_after > 0.8 * (before - after) > 0, (name, theirs, ours)


@pytest.mark.parametrize(
    ("needed", "names"),
    [
        ("lightning", ["huggingface", "accelerate", "lightning", "fabric"]),
        ("trl", ["sft", "dpo", "grpo"]),
        ("sentence_transformers", ["sentence_transformers"]),
    ],
)
def test_a_library_learns_as_under_torchrun(commands, needed, names):
    if not importlib.util.find_spec(needed):
        pytest.skip(f"{needed} is not installed")
    compare_libraries(commands, names)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("needed", "names"),
    [("transformers", ["huggingface", "accelerate"]), ("lightning", ["lightning", "fabric"])],
)
def test_a_library_learns_on_gpus(gpu_commands, needed, names):
    if not importlib.util.find_spec(needed) or gpu_commands.lab.gpus < 2:
        pytest.skip(f"it needs {needed}, and a GPU for each of two ranks")
    compare_libraries(gpu_commands, names)
