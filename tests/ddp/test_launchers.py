"""`platoon-like torchrun` and `platoon-like exec` as launchers: commands, faults and endings."""

import os
import re
import signal
import socket
import sys
from pathlib import Path

import pytest
from lab import PLAIN_RANKS, until

from platoon_like import Error
from platoon_like.run import weights

SPAWNING = Path(__file__).with_name("scripts") / "spawning.py"
IN_8_BITS, APART = ["--set=sync.bits=8", "--set=sync.late=false"], ["--set=sync.warmup=1"]


def switched(lab):
    until((lab.dir / "summary.json").exists)
    return until(lambda: (status := lab.client.status())["sync"].get("switched_at") and status)


def test_commands_a_restart_and_the_loss_of_the_controller(commands, lab):
    lab.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or gloo may find its old addresses
    run = commands.ours("endless.py", "until_told", flags=[*APART, "--max-restarts=1"])
    switched(lab)
    assert lab.client.set(tau=3, alpha=0.25)["tau"] == 3
    until(lambda: lab.client.status()["sync"]["alpha"] == 0.25)
    saved = weights.read(Path(lab.client.save()["path"]))
    assert sorted(saved) == ["0.bias", "0.weight", "2.bias", "2.weight"]
    refusals = {
        lab.client.valid: "does its own evaluation",
        lab.client.stop: f"kill {run.pid}",
        lambda: lab.client.set(eta=1): "the script's own",
    }
    for command, words in refusals.items():
        with pytest.raises(Error, match=words):
            command()

    until((lab.folder / "checkpoint.pt").exists)
    (lab.folder / "fail").touch()
    until(lambda: [w["restarts"] for w in lab.client.status()["workers"]] == [1, 1])
    until(lambda: len(lab.events("warmed-up")) == 2 and lab.client.status()["sync"]["tau"] == 3)
    assert run.out.count("resumed at step") == 2

    os.kill(lab.events("start")[0]["pid"], signal.SIGKILL)
    (lab.folder / "finish").touch()
    assert "passed: until_told" in run.ends().out and "the controller was lost" in run.err
    assert lab.summary["state"] == "finished"
    assert "resumed at step" in commands.theirs("endless.py", "until_told").ends().out
    commands.executed("true").ends()
    assert not (lab.dir / "center.safetensors").exists()


@pytest.mark.parametrize(
    ("end", "status", "state", "reason"),
    [
        (signal.SIGINT, 1, "interrupted", "SIGINT"),
        (signal.SIGKILL, -signal.SIGKILL, "interrupted", "the launcher was killed"),
        ("fail", 1, "failed", "rank 1: exit status 1"),
    ],
)
def test_an_end_has_torchruns_status_and_leaves_nothing(commands, lab, end, status, state, reason):
    run = commands.ours("endless.py", "until_told", flags=APART)
    switched(lab)
    run.send_signal(end) if end != "fail" else (lab.folder / end).touch()
    run.ends(status)
    until(lambda: lab.summary["state"] == state)
    assert lab.summary["reason"] == reason or end == "fail"  # the other rank may be noticed first


def test_a_frozen_controller_holds_up_neither_the_training_nor_the_end(commands, lab):
    run = commands.ours("endless.py", "until_told", flags=APART)
    switched(lab)
    os.kill(lab.events("start")[0]["pid"], signal.SIGSTOP)
    (lab.folder / "finish").touch()
    assert "passed: until_told" in run.ends().out and "the controller was lost" in run.err


@pytest.mark.parametrize(
    ("ending", "flags"),
    [
        ("late_threads destroy", APART),
        ("late_threads", IN_8_BITS),
        ("a_collective_under_way destroy", ["--tau=4", *APART]),
        ("a_fork_after_the_group_is_gone", IN_8_BITS),
        ("a_second_process_group", APART),
        ("an_early_exit_handler", APART),
    ],
)
def test_a_rank_neither_hangs_nor_crashes_as_it_ends(commands, ending, flags):
    run = commands.ours("endings.py", *ending.split(), flags=flags).ends()
    assert "Traceback" not in run.err and "False" not in run.out


def test_nor_do_the_ranks_that_we_are_compared_with(commands):
    commands.theirs("endings.py", "late_threads").ends()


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


def test_a_child_that_a_handler_detaches_lives_on(commands, lab):
    (script := lab.folder / "upload.py").write_text(
        "import os, signal, subprocess, sys\n"
        "def upload(*_):\n"
        "    command = 'while [ ! -e ended ]; do sleep 0.1; done; touch uploaded'\n"
        "    subprocess.Popen(command, shell=True, start_new_session=True)\n"
        "    sys.exit()\n"
        "signal.signal(signal.SIGTERM, upload)\n"
        "open('ready' + os.environ['RANK'], 'w')\n"
        "while True: signal.pause()\n"
    )
    run = commands.ours(script)
    until(lambda: len(list(lab.folder.glob("ready?"))) == 2)
    run.terminate()
    run.ends(1)
    (lab.folder / "ended").touch()
    until((lab.folder / "uploaded").exists)


@pytest.mark.parametrize("launcher", ["spawn", "lightning", "accelerate"])
def test_exec_reaches_the_ranks_of_another_launcher(commands, lab, launcher):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    accelerate = "-m accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port"
    before = [*accelerate.split(), port] * (launcher == "accelerate")
    run = commands.executed(sys.executable, *before, SPAWNING, launcher, flags=IN_8_BITS).ends()
    assert "gradients went in 8 bits" in run.err
    assert [(w["rank"], w["steps"]) for w in lab.summary["workers"]] == [(0, 30), (1, 30)]


def test_a_directory_that_cannot_be_made_costs_one_line(commands, lab):
    lab.dir.touch()
    run = commands.executed(sys.executable, SPAWNING, "spawn", flags=IN_8_BITS).ends()
    assert len(re.findall("platoon-like: .*the job goes on with no run directory", run.err)) == 1
    assert "gradients went in 8 bits" in run.err


def test_a_wrapper_that_replaces_pythonpath_is_told_so(commands):
    run = commands.executed("env", "PYTHONPATH=.", "RANK=0", sys.executable, "-c", "").ends()
    assert "A rank must keep the PYTHONPATH" in run.err


def test_exec_has_the_commands_status_and_passes_signals_on(commands, lab):
    commands.executed("sh", "-c", "exit 7").ends(7)
    assert (lab.summary["state"], lab.summary["reason"]) == ("failed", "exit status 7")
    run = commands.executed("sh", "-c", "touch ready; exec sleep 100")
    until((lab.folder / "ready").exists)
    run.terminate()
    run.ends(128 + signal.SIGTERM)
    assert (lab.summary["state"], lab.summary["reason"]) == ("interrupted", "SIGTERM")
    commands.executed("train.py").refuses(2, "put python before a script")
