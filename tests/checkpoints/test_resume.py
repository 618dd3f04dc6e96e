"""Checkpoints, and runs that go on from them."""

import os
import signal
import tracemalloc
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from lab import until
from resuming import TRAIN, checkpoints, epochs_ahead, manifest, seen
from safetensors.numpy import load_file

from platoon_like import Error
from platoon_like.run import weights as files
from platoon_like.worker import serialize


@pytest.mark.parametrize(
    ("number", "workers", "rule"),
    [(signal.SIGINT, 2, "easgd"), (signal.SIGTERM, 3, "asgd"), (signal.SIGUSR1, 1, "diloco")],
)
def test_after_a_signal_a_resume_trains_each_example_once_an_epoch(lab, number, workers, rule):
    process = lab.launch(TRAIN, user__pause=0.002, sync__rule=rule)
    pids = [worker["pid"] for worker in lab.training(2)["workers"]]
    if number is not signal.SIGINT:  # as a scheduler does it
        for pid in (*pids, lab.events("start")[0]["pid"]):
            os.kill(pid, number)
    process.send_signal(number)
    process.refuses(128 + number, "checkpoint at")
    before, epochs = lab.summary, epochs_ahead(lab)
    lab.run(TRAIN, "--resume", n=workers, stop__epochs=epochs)
    assert seen(lab) == {f"{index}": epochs for index in range(103)}
    assert lab.summary["examples"] == 103 * epochs and lab.summary["sync"]["rule"] == rule
    assert lab.value("start-0")[:2] == [before["workers"][0]["steps"]] * 2
    assert lab.value("epoch-0") == epochs - 1


@pytest.mark.slow
def test_after_a_kill_no_batch_is_skipped(lab):
    process = lab.launch(TRAIN, user__pause=0.001, checkpoint__every_seconds=0.05)
    lab.training(2)
    until(lambda: len(lab.events("checkpoint")) > 3)
    os.kill(lab.events("start")[0]["pid"], signal.SIGKILL)
    process.ends(1)
    saved, epochs = manifest(lab)["position"], epochs_ahead(lab)
    (lab.folder / "seen.txt").unlink()
    lab.run(TRAIN, "--resume", stop__epochs=epochs)
    order = np.concatenate([np.random.default_rng([0, e]).permutation(103) for e in range(epochs)])
    spans = [*saved["owed"], (saved["cursor"], len(order))]
    assert seen(lab) == Counter(f"{index}" for begin, end in spans for index in order[begin:end])
    assert len(checkpoints(lab)) == 2


@pytest.mark.slow
def test_a_finished_run_goes_on_with_a_larger_budget(lab):
    lab.run(TRAIN, "--resume", n=1, stop__examples=150)
    drawn, center = lab.value("start-0")[3], load_file(lab.dir / "center.safetensors")["w"][0]
    own = load_file(checkpoints(lab)[-1] / "worker-0.safetensors")["weights.w"][0]
    lab.run(TRAIN, "--resume", n=2)  # the budget is met, and nothing changes
    assert load_file(lab.dir / "center.safetensors")["w"][0] == center != own
    assert lab.value("start-0")[2] == own and lab.value("start-1")[2] == center
    assert lab.value("start-0")[3] != drawn
    lab.run(TRAIN, "--resume", stop__examples=10**6, stop__epochs=4)
    assert set(seen(lab).values()) == {4}


@pytest.mark.slow
def test_best_patience_and_live_settings_survive(lab):
    process = lab.launch(TRAIN, "--tau=2", n=1, user__pause=0.005, validation__every=40)
    lab.training(1)
    lab.client.set(tau=3, eta=0.5)
    until(lambda: len(lab.events("validation")) > 1)
    process.send_signal(signal.SIGTERM)
    process.ends(143)
    best, done = lab.summary["best"], len(lab.events("validation"))
    lab.run(TRAIN, "--resume", "--eta=0.25", n=1, validation__patience=done + 1)
    assert (lab.summary["reason"], lab.summary["best"]) == ("patience", best)
    assert len(lab.events("validation")) == done + 3  # two more misses, and the final one
    assert (lab.summary["sync"]["tau"], lab.summary["sync"]["eta"]) == (3, 0.25)


@pytest.mark.slow
def test_a_busy_worker_keeps_its_previous_state(lab):
    process = lab.launch(TRAIN, user__pause=0.001, checkpoint__wait_seconds=2)
    lab.training(2)
    until(lambda: lab.client.save() and len(manifest(lab)["states"]) == 2)
    before = manifest(lab)["states"]
    lab.mark("busy")
    lab.value("is-busy")
    printed = lab.cli("save", lab.dir).ends().out.strip()
    assert printed == str(checkpoints(lab)[-1]) and manifest(lab)["states"]["1"] == before["1"]
    lab.mark("free")
    lab.client.stop()
    assert "worker 1 is busy, and keeps its previous state" in process.ends().err


@pytest.mark.slow
def test_a_restarted_worker_takes_its_optimizer_from_the_checkpoint(lab):
    script = """
        import torch
        worker = platoon_like.Worker()
        model = torch.nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        worker.attach(model, optimizer)
        if worker.steps:
            mark("restored", int(optimizer.state[model.weight]["step"]))
        while worker.running:
            model(torch.ones(1)).backward()
            optimizer.step()
            worker.step()
    """
    process = lab.launch(script, n=1)
    pid = lab.training(1)["workers"][0]["pid"]
    lab.client.save()
    os.kill(pid, signal.SIGKILL)
    assert lab.value("restored") == manifest(lab)["states"]["0"]["steps"]
    lab.client.stop()
    process.ends()


@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_and_a_wrong_resume_harms_nothing(lab):
    lab.run(TRAIN, n=1, stop__epochs=1)
    lab.run(TRAIN, "--resume", n=1, stop__epochs=2)
    kept = {path: path.read_bytes() for path in lab.dir.rglob("*.safetensors")}
    lab.launch(TRAIN, "--resume", user__size=4).refuses(2, "differs from the checkpoint's", "'w'")
    lab.launch(TRAIN).refuses(2, "already holds a run", "--resume")
    lab.cli("run", "train.py", "--resume").refuses(2, "--run-dir")
    assert kept == {path: path.read_bytes() for path in lab.dir.rglob("*.safetensors")}

    center = checkpoints(lab)[-1] / "center.safetensors"
    center.write_bytes(center.read_bytes()[:-1] + b"\x01")
    process = lab.run(TRAIN, "--resume", n=1, stop__epochs=2)
    assert "is damaged" in process.err and "resumed at 103 examples" in process.err

    (checkpoints(lab)[-1] / "seal.json").write_text('{"format": 2}')
    lab.launch(TRAIN, "--resume").refuses(2, "format 2")
    for folder in checkpoints(lab):
        (folder / "seal.json").write_text("")
    lab.launch(TRAIN, "--resume").refuses(1, "every checkpoint")


@pytest.mark.slow
def test_a_live_run_is_not_resumed(lab):
    process = lab.launch(TRAIN, n=1, user__pause=0.01)
    lab.training(1)
    lab.launch(TRAIN, "--resume").refuses(2, "still live")
    lab.client.stop()
    process.ends()


@pytest.mark.slow
def test_by_hand_a_run_resumes(lab):
    script = lab.script(TRAIN)
    for epochs in (1, 2):
        controller = lab.controller("-n", 1, "--resume", f"--set=stop.epochs={epochs}")
        until(lambda: "waiting for workers" in controller.err)  # noqa: B023
        lab.worker(script).ends()
        controller.ends()
    assert set(seen(lab).values()) == {2}


def test_state_comes_back_as_it_was(tmp_path):
    plain = {
        1: (None, 2.5, [True, "x"], b"\x00"),
        "odd": [float("inf"), 2**100, {3}, Counter({4: 1}), deque([1], 5)],
    }
    arrays = [np.arange(6).reshape(2, 3).T, np.float32(0.1), np.empty((0, 2))]
    tensors = [torch.rand(2, 3).T.bfloat16(), torch.tensor(7), torch.empty(0, 2)]
    files.write(path := Path(tmp_path, "state"), serialize.pack([plain, arrays, tensors]), {})
    back = serialize.unpack(files.read(path), "cpu")
    assert repr(back[0]) == repr(plain)
    assert [repr(np.asarray(a).copy()) for a in back[1]] == [repr(np.asarray(a)) for a in arrays]
    torch.testing.assert_close(back[2], tensors, rtol=0, atol=0)
    with pytest.raises(Error, match=r"checkpoint\['f'\] is a function"):
        serialize.pack({"f": lambda: 0})


def test_a_resumed_worker_needs_one_copy_of_its_model_beside_the_center(sim):
    def script(worker, script):
        model = {"w": np.ones(10**6)}
        tracemalloc.start()
        worker.attach(model)
        peaks.append(tracemalloc.get_traced_memory()[1] / model["w"].nbytes)
        tracemalloc.stop()
        model["w"] += 1
        worker.step()
        worker.finish()

    peaks, sim.script = [], script
    sim.start(1).end()
    sim.start(1).end()
    assert peaks[0] < 0.1 and 1 < peaks[1] < 1.1
