"""Signals at awkward moments, and what the checkpoint then holds."""

import os
import shutil
import signal

import pytest
from lab import until
from resuming import TRAIN, checkpoints, epochs_ahead, manifest, seen


@pytest.mark.slow
def test_a_signal_to_every_process_of_a_job_spares_its_loaders(lab):
    script = """
        import torch
        worker = platoon_like.Worker()
        worker.attach(torch.nn.Linear(1, 1))
        loader = worker.loader(range(10**6), 1, num_workers=1)
        for _ in loader:
            worker.step()
    """
    process = lab.launch(script, n=1)
    lab.training(1)
    for pid in lab.processes():
        os.kill(pid, signal.SIGTERM)
    process.refuses(143, "checkpoint at")
    assert list(manifest(lab)["states"]) == ["0"]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.slow
def test_a_worker_that_dies_before_it_has_saved(lab, deterministic):
    process = lab.launch(TRAIN, run__deterministic=deterministic, user__pause=0.01)
    pid = lab.training(2)["workers"][1]["pid"]
    lab.mark("busy")
    lab.value("is-busy")
    process.terminate()
    until(lambda: "writing a checkpoint" in process.err)
    os.kill(pid, signal.SIGKILL)
    process.refuses(143, "worker 1 is gone")
    assert len(checkpoints(lab)) == (not deterministic)


@pytest.mark.slow
def test_a_round_that_cannot_end_is_trained_again(lab):
    settings = {"sync__rule": "local-sgd", "checkpoint__wait_seconds": 0.2, "user__pause": 0.005}
    lab.mark("busy")
    process = lab.launch(TRAIN, **settings)
    lab.value("is-busy")
    process.terminate()
    process.ends(143)
    position = manifest(lab)["position"]
    assert [position[key] for key in ("examples", "steps", "cursor", "owed")] == [0, 0, 0, []]


@pytest.mark.slow
def test_a_synchronous_run_does_not_wait_a_long_period_to_save(lab):
    process = lab.launch(TRAIN, sync__rule="diloco", sync__tau=10**9, user__pause=0.001)
    lab.training(2)
    process.terminate()
    process.ends(143)
    assert len(manifest(lab)["states"]) == 2


@pytest.mark.slow
def test_a_deterministic_run_saves_after_a_long_validation(lab):
    script = TRAIN.replace('m["w"][0]}', 'mark("scoring") or wait("go") or time.sleep(1) or 0}')
    process = lab.launch(script, run__deterministic=True, checkpoint__wait_seconds=0.2)
    lab.value("scoring")
    process.terminate()
    lab.mark("go")
    process.refuses(143, "checkpoint at")


@pytest.mark.slow
def test_a_batch_of_the_last_epoch_is_trained_on_by_whoever_is_left(lab):
    script = TRAIN.replace("worker.step()", "worker.rank and wait('free'); worker.step()")
    script = script.replace("worker.epochs()", "worker.epochs(1)")
    process = lab.launch(script, checkpoint__wait_seconds=0.2, user__pause=0.05)
    lab.training(1)
    until(lambda: lab.client.status()["examples"] == 99)
    process.terminate()
    process.ends(143)
    assert lab.summary["examples"] == 99
    lab.run(script, "--resume", n=1)
    assert lab.summary["examples"] == 103 and sorted(seen(lab).values()) == [1] * 99 + [2] * 4


@pytest.mark.slow
def test_checkpoints_go_on_after_their_folder_is_deleted(lab):
    process = lab.launch(TRAIN, user__pause=0.005)
    lab.training(2)
    lab.client.save()
    shutil.rmtree(lab.dir / "checkpoints")
    lab.client.save()
    process.terminate()
    process.ends(143)
    lab.run(TRAIN, "--resume", stop__epochs=epochs_ahead(lab))
    assert lab.value("start-0")[0] > 0
