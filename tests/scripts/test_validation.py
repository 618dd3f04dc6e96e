import json

import pytest
from safetensors.numpy import load_file

# The center climbs towards the worker, and the loss is lowest as it passes 10.
CLIMB = """
    worker = platoon_like.Worker()
    model = {"w": np.zeros(5)}

    def validate(model):
        mark(f"validated-by-{worker.rank}")
        return {"loss": abs(model["w"][0] - 10), "level": model["w"][0]}

    worker.attach(model, validate=validate)
    while worker.running:
        model["w"] += 1
        worker.step()
    worker.finish()
"""
IDLE = """
    worker = platoon_like.Worker()
    worker.attach({"w": np.full(2, 7.0)}, validate=%s)
    while worker.running:
        worker.step()
        time.sleep(0.001)
    worker.finish()
"""


def test_patience_stops_the_run_and_the_best_weights_are_kept(lab):
    lab.run(CLIMB, "--alpha=0.5", "--tau=1", n=1, validation__every=4, validation__patience=3)
    summary = lab.summary
    assert (summary["reason"], summary["examples"]) == ("patience", 32)
    assert summary["best"] == {"examples": 20, "metrics": {"loss": 0, "level": 10}}
    assert load_file(lab.dir / "best.safetensors")["w"].tolist() == [10] * 5
    assert load_file(lab.dir / "center.safetensors")["w"].tolist() == [16] * 5
    assert [event["examples"] for event in lab.events("validation")] == [*range(4, 33, 4), 32]


@pytest.mark.slow
def test_a_target_stops_the_run(lab):
    settings = {"validation__metric": "level", "validation__goal": "max", "stop__target": 100}
    lab.run(CLIMB, validation__every=50, **settings)
    assert lab.summary["reason"] == "target"
    assert (
        load_file(lab.dir / "best.safetensors")["w"][0]
        == lab.summary["best"]["metrics"]["level"]
        >= 100
    )


@pytest.mark.slow
def test_a_dedicated_validator_does_all_the_validating(lab):
    lab.run(CLIMB, validation__every=50, validation__patience=3, validation__device="cpu")
    assert [path.stem for path in lab.folder.glob("validated-by-*")] == ["validated-by-2"]
    assert lab.summary["reason"] == "patience" and len(lab.summary["workers"]) == 2
    assert (lab.dir / "logs/validator.log").exists()


def test_a_worker_gets_its_weights_and_random_state_back(lab):
    script = """
        import random
        worker = platoon_like.Worker()
        model = {"w": np.zeros(1_000_001)}

        def validate(model):
            random.random(), np.random.rand()
            return {"loss": -worker.steps % 2, "level": model["w"].max()}

        worker.attach(model, validate=validate)
        for _ in range(3):  # a best, a better one, and one that is not
            model["w"][:] = own = np.random.rand(1_000_001)
            states = random.getstate(), np.random.get_state()[2]
            worker.step()
            assert np.array_equal(model["w"], own)
            assert states == (random.getstate(), np.random.get_state()[2])
    """
    lab.run(script, n=1, validation__every=1)
    assert [event["metrics"]["level"] for event in lab.events("validation")] == [0] * 3


@pytest.mark.slow
def test_valid_scores_a_live_run_and_reports_an_ended_one(lab):
    process = lab.launch(IDLE % 'lambda m: {"loss": m["w"][0], "odd": float("nan")}')
    examples = lab.training(2)["examples"]
    live = lab.cli("valid", lab.dir).ends()
    score = json.loads(live.out)
    assert score["metrics"] == {"loss": 7, "odd": None} and score["examples"] >= examples
    assert "ended" not in live.out + live.err
    lab.cli("stop", lab.dir).ends()
    process.ends()
    ended = lab.cli("valid", lab.dir, "--json").ends()
    assert json.loads(ended.out)["examples"] == lab.summary["examples"]
    assert "has ended" in ended.err


@pytest.mark.slow
def test_valid_with_no_function_is_refused_and_the_run_goes_on(lab):
    process = lab.launch(IDLE % "None")
    lab.training(2)
    lab.cli("valid", lab.dir).refuses(1, "no validate function")
    lab.client.stop()
    process.ends()
    lab.cli("valid", lab.dir).refuses(1, "has ended")


@pytest.mark.parametrize(
    ("function", "settings", "status", "message"),
    [
        (
            'lambda m: {"acc": 1}',
            {},
            2,
            "validation.metric is 'loss', but the validate function returns 'acc'",
        ),
        ("lambda m: 0.5", {}, 1, "must return a dict"),
        ('lambda m: {"loss": m["w"]}', {}, 1, "'loss' must be one number"),
        ("None", {"stop__target": 1}, 2, "stop.target is set, but"),
    ],
)
@pytest.mark.slow
def test_a_validation_that_cannot_work_ends_the_run(lab, function, settings, status, message):
    process = lab.launch(IDLE % function, validation__every=5, **settings).refuses(status)
    assert process.err.count(message) == 1, process.err


@pytest.mark.slow
def test_a_loop_with_its_own_data_is_validated_once_an_epoch(lab):
    script = """
        worker = platoon_like.Worker()
        worker.attach({"w": np.ones(1)}, validate=lambda m: {"loss": 1})
        for epoch in worker.epochs(3):
            for _ in range(5):
                worker.step(examples=2)
    """
    lab.run(script, n=1)
    assert [event["examples"] for event in lab.events("validation")] == [12, 20, 30]
