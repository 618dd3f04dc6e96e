"""Transformers' Trainer through deaths, stops and resumes."""

import pytest
from huggingface_scripts import REPORTING, SETUP
from lab import notes, until


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_worker_comes_back_and_early_stopping_ends_the_run(lab, victim):
    script = f"""
        def after_step(step):
            if worker.rank == {victim} and step > 32 and not marked("killed"):
                mark("killed")
                os.kill(os.getpid(), 9)
            if worker.rank == {victim} and marked("killed"):
                mark("back")
            if marked("killed") and not marked("back"):
                time.sleep(0.5)

        train([transformers.EarlyStoppingCallback(3)], max_steps=100_000)
    """
    lab.run((SETUP, REPORTING, script), sync__warmup=80)
    steps = [step for _, step, _ in notes(lab, "evaluations")]
    assert steps[:3] == [10, 20, 30] and len(steps) == 5 and steps == sorted(set(steps))
    assert lab.summary["workers"][victim]["restarts"] == 1
    assert lab.value("state-0")[0] == "out/checkpoint-20"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
def test_an_interrupted_run_is_resumed_and_a_finished_one_trains_no_more(lab, workers):
    script = """
        def after_step(step):
            if step > 32 and not marked("resumed"):
                mark(f"waiting-{worker.rank}")
                time.sleep(0.3)

        trainer = train(max_steps=60)
        assert trainer.lr_scheduler.get_last_lr()[0] == 0
        history = trainer.state.log_history
        mark(f"history-{worker.rank}", [e["step"] for e in history if "eval_loss" in e])
    """
    process = lab.launch((SETUP, REPORTING, script), sync__warmup=0.25)
    lab.value("waiting-0")
    process.terminate()
    process.ends(143)
    lab.mark("resumed")
    lab.run((SETUP, REPORTING, script), "--resume", n=workers)
    assert lab.value("history-0") == [10, 20, 30, 40, 50, 60]
    assert lab.summary["sync"]["rule"] == "auto"
    trained = sum(notes(lab, "trained"))
    lab.run((SETUP, REPORTING, script), "--resume", n=workers)
    assert sum(notes(lab, "trained")) == trained and lab.value("state-0")[1] == 60


@pytest.mark.slow
def test_the_last_evaluation_is_repeated_if_its_worker_is_killed(lab):
    script = """
        def score(step):
            if step == 32 and not marked("killed"):
                mark("killed"), os.kill(os.getpid(), 9)
            return -abs(step - 20)

        train(num_train_epochs=4)
    """
    lab.run((SETUP, REPORTING, script), sync__warmup=0.25)
    assert notes(lab, "evaluations")[-1][:2] == [0, 32]
    assert (lab.folder / "out/checkpoint-32").exists()


@pytest.mark.slow
def test_valid_waits_for_the_trainers_next_evaluation_and_stop_ends_it(lab):
    script = """
        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True:
                    yield from examples(1)

        data = Endless()
        train(max_steps=100_000)
    """
    process = lab.launch((SETUP, REPORTING, script), "--rule=easgd")
    until(lambda: len(notes(lab, "evaluations")) > 2)
    assert lab.client.valid()["metrics"]["loss"] in [n[2] for n in notes(lab, "evaluations")]
    lab.client.stop()
    process.ends()
    assert notes(lab, "evaluations")[-1][1] == lab.value("state-0")[1] < 100_000
    assert lab.summary["sync"]["rule"] == "easgd"


@pytest.mark.slow
def test_when_the_lead_is_gone_for_good_the_next_evaluates_saves_and_logs(lab):
    script = """
        def after_step(step):
            if worker.rank == 0 and step > 22:
                os.kill(os.getpid(), 9)
            time.sleep(0.03)

        train(num_train_epochs=8, disable_tqdm=False)
    """
    lab.run((SETUP, REPORTING, script), "--rule=allreduce", run__max_restarts=0)
    expected = [[0, 10], [0, 20], *([1, step] for step in (30, 40, 50, 60, 64))]
    assert [note[:2] for note in notes(lab, "evaluations")] == expected
    assert lab.value("state-1") == ["out/checkpoint-20", 64] and [1, 55] in [
        note[:2] for note in notes(lab, "logs")
    ]
