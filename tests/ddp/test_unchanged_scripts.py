"""The rules with real ranks and real DDP. Starting them is slow, so each run has many cases."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from platoon_like.cli.report.findings import findings
from platoon_like.cli.report.history import History
from platoon_like.run.directory import RunDir

IN_8_BITS = ["--set=sync.bits=8", "--set=sync.late=false"]
APART = ["--set=sync.warmup=1", "--tau=1"]
HABITS, LOOPS = (
    re.findall(r"^def (\w+)\(\):", (Path(__file__).parent / "scripts" / name).read_text(), re.M)
    for name in ("habits.py", "late.py")
)
ON_ANY_DEVICE = [case for case in HABITS if case != "synchronised_batch_norm"]
LEFT_TO_DDP = [
    "uneven_inputs",
    "a_hook_of_its_own",
    "a_built_in_hook",
    "a_private_member_that_is_missing",
    "sparse_gradients",
]


def passed(process):
    return re.findall(r"passed: (\w+)", process.ends().out)


def last_line(process):
    return process.ends().err.splitlines()[-1].removeprefix("platoon-like: ")


@pytest.fixture(params=["equal", "auto"])
def flags(request, lab):
    lab.env["APART"] = "1" * (request.param == "auto")
    return APART if lab.env["APART"] else IN_8_BITS


@pytest.mark.smoke
def test_the_habits_of_ddp_scripts_work(commands, flags):
    assert passed(commands.ours("habits.py", *ON_ANY_DEVICE, flags=flags)) == ON_ANY_DEVICE


@pytest.mark.gpu
def test_they_work_on_gpus(gpu_commands, flags):
    assert passed(gpu_commands.ours("habits.py", *HABITS, flags=flags)) == HABITS


@pytest.mark.parametrize("way", ["commands", pytest.param("gpu_commands", marks=pytest.mark.gpu)])
def test_a_late_mean_is_right_or_on_time(request, way):
    commands = request.getfixturevalue(way)
    run = commands.ours("late.py", *LOOPS, flags=["--set=sync.bits=32", "--set=sync.late=true"])
    assert passed(run) == LOOPS
    *_, why, cost = commands.lab.summary["verdict"]
    assert "because the script has CUDA graphs" in why and last_line(run) == cost
    assert re.fullmatch(r"the mean came one step late in .* costs about 0.\d% more examples", cost)


def test_they_work_on_machines_of_unlike_size(commands, lab, flags):
    cases = [case for case in ON_ANY_DEVICE if "compiled" not in case]
    flags = [*flags, *["--set=cluster.bits=1"] * bool(lab.env["APART"])]
    first, second = commands.on_machines([2, 1], "habits.py", *cases, flags=flags)
    assert passed(first) == cases and last_line(first)[:20] == last_line(second)[:20]
    assert len(list(lab.dir.rglob("summary.json"))) == 2


def test_a_run_that_stays_has_torchruns_weights_and_says_why(commands, lab):
    expected = commands.theirs("chosen.py", "plain", *LEFT_TO_DDP).ends().out
    run = commands.ours("chosen.py", "plain", *LEFT_TO_DDP, flags=["--set=sync.worth=1"])
    assert run.ends().out == expected
    run = commands.ours("chosen.py", *LEFT_TO_DDP, flags=IN_8_BITS)
    assert expected.endswith(run.ends().out)
    assert last_line(run) == "the model has sparse gradients, so the run stayed with DDP"
    run = commands.ours("chosen.py", "plain", flags=["--rule=allreduce", "--set=sync.worth=0"])
    assert expected.startswith(run.ends().out)
    assert re.search(r"costs \d+% of a step here, and the rule is allreduce, so the run", run.err)
    assert lab.summary["step_seconds"] == {"ddp": None, "switched": None}


def test_a_machine_that_runs_plain_torchrun_keeps_the_job_with_ddp(commands):
    theirs, ours = commands.plain_and_ours("chosen.py", "plain", flags=IN_8_BITS)
    assert passed(theirs) == ["plain"]
    assert last_line(ours).startswith("some ranks were started without platoon-like")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["commands", pytest.param("gpu_commands", marks=pytest.mark.gpu)])
def test_the_default_settings_end_with_a_measured_figure(request, way):
    commands = request.getfixturevalue(way)
    run = commands.ours("chosen.py", "a_large_model_with_a_small_batch").ends()
    print(run.err)
    verdict = commands.lab.summary["verdict"]
    assert re.search("% of a step|times as fast|varied too much", verdict[0])
    assert last_line(run) == verdict[-1]


def test_auto_leaves_for_noise_and_not_for_unlike_data(commands, lab):
    flags = ["--rule=auto", "--set=sync.worth=0"]
    run = commands.ours("chosen.py", "unlike_data", "noise", flags=flags).ends()
    summary = lab.summary
    assert 120 + 30 < (step := summary["sync"]["switched_at"]) < 300
    assert f"\nplatoon-like: step {step}: leaving DDP, because noise dominates" in run.err
    assert "with the learning rate raised 1.41 times" in last_line(run)
    assert (summary["state"], summary["examples"]) == ("finished", 2 * (120 * 32 + 180 * 8))
    assert [worker["steps"] for worker in summary["workers"]] == [300, 300]
    assert findings(History.read(RunDir(lab.dir), "run")) == [last_line(run)]


def compare_libraries(commands, names):
    results = []
    for flags in (None, IN_8_BITS, APART):
        start = commands.theirs if flags is None else commands.ours
        start("libraries.py", *names, **{"flags": flags} if flags else {}).ends()
        results.append(json.loads((commands.lab.folder / "results.json").read_text()))
    for name in names:
        theirs, in_8_bits, apart = (each[name] for each in results)
        assert [each["apart"] for each in (theirs, in_8_bits, apart)] == [False, False, True], name
        before, after = theirs["losses"]
        assert 0 < abs(in_8_bits["losses"][1] - after) < 0.05 * (before - after), name
        assert before - apart["losses"][1] > 0.8 * (before - after), name


@pytest.mark.slow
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
