from platoon_like.config.schema import Config, Stop, Validation
from platoon_like.controller.validation import EarlyStopping
from platoon_like.ipc.scores import Score


def reasons(stopping, values):
    found = []
    for value in values:
        stopping.record(score := Score(0, {"loss": value}))
        found.append(stopping.reason(score))
    return found


def test_patience_counts_validations_since_the_best():
    stopping = EarlyStopping(Config(validation=Validation(patience=2)))
    assert reasons(stopping, [3, 3, 2, None, 2]) == [None] * 4 + ["patience"]
    assert stopping.leader.metrics == {"loss": 2}


def test_a_target_is_reached_in_the_goals_direction():
    assert reasons(EarlyStopping(Config(stop=Stop(target=0.0))), [None, 0.1, 0.0]) == [
        None,
        None,
        "target",
    ]
    config = Config(validation=Validation(goal="max"), stop=Stop(target=0.9))
    assert reasons(EarlyStopping(config), [0.5, 0.95]) == [None, "target"]
