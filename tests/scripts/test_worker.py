"""The worker API, with dicts of arrays."""

import numpy as np
import pytest
from safetensors.numpy import load_file

START = """
    worker = platoon_like.Worker()
    model = {"w": np.zeros(3)}
"""


def test_steps_follow_a_numpy_replay_through_schedules(lab):
    script = """
        worker.attach(model)
        trace = []
        for _ in range(23):
            model["w"] = model["w"] - worker.eta * (model["w"] - 5)  # a new array each time
            worker.step(examples=10)
            trace.append(model["w"][0])
        assert worker.finish()
        mark("trace", [*trace, model["w"][0], worker.steps, worker.examples])
    """
    schedules = {
        "tau": [[0, 4], [120, 2]],
        "eta": [[0, 0.1], [50, 0.3]],
        "alpha": [[0, 0.5], [200, 0.1]],
    }
    lab.run((START, script), n=1, **{f"sync__{key}": value for key, value in schedules.items()})
    x, c, trace = 0.0, 0.0, []
    for step in range(1, 25):
        if step <= 23:
            x -= (0.1 if step <= 5 else 0.3) * (x - 5)
        if step in (4, 8, 12, 14, 16, 18, 20, 22, 24):  # the last is finish()'s
            d = (0.5 if step < 20 else 0.1) * (x - c)
            x, c = x - d, c + d
        trace.append(x)
    assert lab.value("trace") == [*trace[:-1], c, 23, 230]
    assert load_file(lab.dir / "center.safetensors")["w"].tolist() == [c] * 3


@pytest.mark.slow
def test_workers_agree_until_attach_and_differ_after(lab):
    script = """
        import random
        draw = lambda: [random.random(), np.random.rand()]
        before = draw()
        model["w"] += worker.rank + 1
        worker.attach(model)
        mark(worker.rank, [before, model["w"], draw(), worker.seed, worker.size, worker.user])
        worker.step()
    """
    process = lab.run((START, script), user__width=3)
    one, other = lab.value(0), lab.value(1)
    assert one[:2] == other[:2] and one[1][0] in (1, 2)
    assert not {*one[2], one[3]} & {*other[2], other[3]}
    assert one[4:] == [2, {"width": 3}]
    assert "warning" not in process.err


@pytest.mark.slow
def test_surprises_are_warned_of(lab):
    script = """
        worker.attach(model)
        np.random.seed(0)
        worker.step()
    """
    process = lab.run((START, script), "--eta=0.1", stop__epochs=2, validation__metric="val_acc")
    for warning in ("same random numbers from numpy.random,", "eta is set", "stop.epochs", "goal"):
        assert process.err.count(warning) == 1, process.err


def test_unequal_workers_see_each_example_once_an_epoch(lab):
    script = """
        worker.attach(model)
        batches, seen = worker.batches(1001, 10), {}
        for epoch in worker.epochs():
            seen[epoch] = []
            for indices in batches:
                seen[epoch] += indices.tolist()
                time.sleep(0.001 * worker.rank)
                worker.step()
        mark(worker.rank, [seen, len(batches), worker.finish(), worker.progress])
    """
    lab.run((START, script), n=3, stop__epochs=3)
    seen, lengths, chosen, progress = zip(*map(lab.value, range(3)), strict=True)
    assert [list(epochs) for epochs in seen] == [["0", "1", "2"]] * 3
    for epoch in "012":
        assert sorted(index for epochs in seen for index in epochs[epoch]) == list(range(1001))
    assert (lengths, sum(chosen), progress) == ((34,) * 3, 1, (1,) * 3)
    assert (lab.summary["reason"], lab.summary["examples"]) == ("epochs", 3003)


@pytest.mark.slow
def test_each_epoch_has_its_own_seeded_order_even_after_a_break(lab):
    script = """
        worker.attach(model)
        firsts = [next(iter(worker.batches(50, 5))) for _ in worker.epochs(2)]
        mark("firsts", [*firsts, next(iter(worker.batches(50, 5)))])
    """
    lab.run((START, script), n=1, run__seed=4)
    expected = [
        np.random.default_rng([4, epoch]).permutation(50)[:5].tolist() for epoch in range(3)
    ]
    assert lab.value("firsts") == expected


@pytest.mark.parametrize(("budget", "value"), [("examples", 95), ("seconds", 0.3)])
def test_a_budget_ends_the_loops(lab, budget, value):
    script = """
        worker.attach(model)
        for _ in worker.epochs():
            for _ in worker.batches(1000, 10):
                worker.step(loss=np.float32(0.5))
        mark("end", [worker.running, worker.progress])
    """
    lab.run((START, script), n=1, **{f"stop__{budget}": value})
    summary = lab.summary
    assert lab.value("end") == [False, 1]
    assert (summary["state"], summary["reason"]) == ("finished", budget)
    assert summary["workers"][0]["metrics"] == {"loss": 0.5}
    assert summary["examples"] == 100 if budget == "examples" else summary["seconds"] >= value


def test_sync_pull_and_close(lab):
    script = """
        with platoon_like.Worker() as worker:
            model = {"w": np.zeros((2, 3), order="F")}
            worker.attach(model)
            model["w"] += np.arange(6).reshape(2, 3) * 16
            worker.sync()
            assert model["w"][0, 1] == 12
            worker.pull()
            assert model["w"][0, 1] == 4
            model["w"] *= 2
            worker.step()
        worker.close()
        assert not worker.running
    """
    lab.run(script, "--alpha=0.25", n=1)
    assert load_file(lab.dir / "center.safetensors")["w"].tolist() == [[0, 5, 10], [15, 20, 25]]


@pytest.mark.slow
def test_alpha_follows_the_workers_that_still_train(lab):
    script = """
        worker.attach(model)
        if worker.rank == 1:
            wait("measured")
            worker.close()
            mark("left")
        else:
            pulls = []
            for _ in range(2):
                worker.pull()
                before = model["w"][0]
                model["w"] += 1
                worker.sync()
                pulls.append(1 + before - model["w"][0])
                mark("measured")
                wait("left")
            mark("pulls", pulls)
    """
    lab.run((START, script))
    assert lab.value("pulls") == pytest.approx([0.45, 0.9])
    assert lab.summary["sync"]["alpha"] == 0.45


def test_a_script_run_alone_trains_as_if_we_were_not_there(lab):
    script = """
        seen = []
        worker.attach(model, validate=lambda m: seen.append(m["w"][0]) or {"accuracy": 1})
        for _ in worker.epochs(2):
            for _ in worker.batches(13, 1):
                model["w"] += 1
                worker.step()
        mark("alone", [worker.finish(), model["w"][0], seen, worker.size, worker.eta])
    """
    lab.python(lab.script(START, script)).ends()
    assert lab.value("alone") == [True, 26, [13, 26, 26], 1, None]
    assert not (lab.folder / "runs").exists()


def test_misuse_is_explained(lab):
    script = """
        from pytest import raises
        def refused(message, call, *arguments):
            with raises(platoon_like.Error, match=message):
                call(*arguments)

        base = np.zeros(10)
        refused("before attach", worker.step)
        refused("not a list", worker.attach, [base])
        refused("'w' is a float", worker.attach, {"w": 1.0})
        refused("'w' is complex128", worker.attach, {"w": base.astype(complex)})
        refused("'w' is a strided", worker.attach, {"w": base[::2]})
        refused("'w' is read-only", worker.attach, {"w": np.frombuffer(bytes(8))})
        refused("'a' and 'b' overlap", worker.attach, {"a": base[:6], "b": base[4:]})
        refused("no trainable", worker.attach, {"n": np.arange(3)})
        worker.attach(model)
        refused("twice", worker.attach, model)
        refused("batch_size must be", worker.batches, 10, 0)
        worker.batches(10, 2)
        refused("epochs of 10 examples, not 11", worker.batches, 11, 2)
        refused("examples must be a whole number", worker.step, 0.37)
        refused("no command 'x'", worker.request, "x")
        model["w"] = np.zeros(4)
        refused(r"changed after attach.*\\[4\\]", worker.sync)
        refused(r"changed after attach.*\\[4\\]", worker.sync)
        model["w"] = np.zeros(3)
        worker.finish()
        refused("after finish", worker.step)
    """
    lab.run((START, script), n=1)


@pytest.mark.parametrize("pause", ["before its first step", "in a validation"])
@pytest.mark.slow
def test_weights_from_before_a_long_pause_do_not_drag_the_center_back(lab, pause):
    script = f"""
        worker = platoon_like.Worker()
        model = {{"w": np.zeros(1)}}
        def pause(_=None):
            mark("paused")
            wait("far")
            return {{"loss": 0}}
        worker.attach(model, validate=pause if worker.rank else None)
        if worker.rank:
            {"pause()" if "first" in pause else "pass"}
            worker.step()
            mark("after", model["w"][0])
        else:
            wait("paused")
            for _ in range(50):
                model["w"][:] = 1
                worker.step()
            mark("far")
        worker.finish()
    """
    lab.run(script, "--tau=1", validation__every=1)
    assert lab.value("after") == pytest.approx(1)
