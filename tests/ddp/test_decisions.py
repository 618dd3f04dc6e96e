"""The parts of `platoon-like torchrun` that need no ranks."""

import numpy as np
import pytest
import torch

from platoon_like.config import entries
from platoon_like.config.resolve import as_tables
from platoon_like.errors import UsageError
from platoon_like.launcher.ddp.arguments import parse
from platoon_like.launcher.ddp.settings import config_for
from platoon_like.worker.ddp.cost import avoidable_wait
from platoon_like.worker.ddp.meter import Meter, agreement
from platoon_like.worker.ddp.tally import StepTimer
from platoon_like.worker.ddp.writes import Writes


@pytest.mark.parametrize(
    ("line", "theirs"),
    [
        ("--tau 4 --nproc_per=2 a.py --tau 9 --t 1", "--nproc_per=2 a.py --tau 9 --t 1"),
        ("-r 3 --tau=4 -m -c x.toml a.b -- -c", "-r 3 -m a.b -- -c"),
        ("--standalone -cx --set a=1 --tau 4 --set=b=2 a.py", "--standalone a.py"),
    ],
)
def test_our_flags_are_those_before_the_script(line, theirs):
    ours, others = parse(line.split())
    assert (ours.tau, others) == ("4", theirs.split())


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("sync.eta", 0.1, "sync.eta has no meaning under torchrun"),
        ("stop.steps", 10, "stop.steps has no meaning"),
        ("sync.rule", "diloco", "needs `platoon-like run`"),
        ("sync.warmup", 0.25, "the budget is not known"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(key, value, words):
    with pytest.raises(UsageError, match=words):
        config_for(2, [], [entries.checked(key, value)])


def test_the_rule_is_auto_and_a_resolved_config_can_be_given_again():
    config = config_for(3, [entries.checked("sync.tau", 2)], [])
    assert (config.sync.rule, config.sync.warmup, config.sync.tau) == ("auto", "auto", 2)
    assert config_for(3, list(entries.from_tables(as_tables(config))), []) == config


def test_a_steps_time_leaves_out_rare_pauses():
    timer = StepTimer(windows=3)
    for seconds in [9.0] * 10 + [1.0, 3.0, 2.0] * 3 + [60.0] + [2.0] * 10:
        timer.add(seconds)
    assert timer.seconds == 2.0


def test_only_what_every_rank_waits_can_be_saved_and_a_rare_pause_does_not_count():
    assert avoidable_wait([[80.0, 90.0], [70.0, 3.0], [60.0, 5.0]]) == 4.0 / 10


def test_waits_count_although_the_ranks_are_slow_in_different_windows():
    assert avoidable_wait([[6.0, 0.0], [0.0, 6.0]] * 2) == 2.0 / 10


@pytest.mark.parametrize("passes", [1, 3])
def test_agreement_is_that_of_the_ranks_whole_gradients(passes):
    """DDP may average after each pass of an accumulation, which hides the whole ones."""
    generator = torch.Generator().manual_seed(0)
    gradients = 0.3 + torch.randn(4, passes, 20_000, generator=generator)
    samples = []
    for own in gradients:
        meter = Meter([weight := torch.zeros(20_000, requires_grad=True)], lambda seconds: None)
        for done in range(passes):
            meter.begin_pass()
            (weight @ own[done]).backward()
            weight.grad = gradients[:, : done + 1].sum(1).mean(0)
            meter.end_pass()
        samples.append(meter.take())
    whole = gradients.sum(1).numpy()
    expected = np.square(whole.mean(0)).sum() / np.square(whole).sum(1).mean()
    assert agreement(samples) == pytest.approx(expected, rel=1e-4 if passes == 1 else 0.02)


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(50, 50), torch.nn.BatchNorm1d(50))


@pytest.mark.parametrize(
    ("write", "names", "new_weights"),
    [
        (lambda model: None, [], False),
        (lambda model: model[0].weight.data.mul_(2), ["0.weight"], True),
        (lambda model: setattr(model[0].bias, "data", torch.ones(50)), ["0.bias"], True),
        (lambda model: model[0].weight.detach()[0, 1].zero_(), ["0.weight"], False),
        (lambda model: model[1].running_mean.add_(1), ["1.running_mean"], False),
    ],
)
def test_a_write_is_found_however_it_is_made(model, write, names, new_weights):
    writes = Writes(model.state_dict(keep_vars=True))
    writes.mark()
    write(model)
    assert writes.take() == (frozenset(names), new_weights)


def test_a_clamp_that_changes_nothing_is_no_write_once_it_is_a_habit(model):
    writes, found = Writes(model.state_dict(keep_vars=True)), []
    for _ in range(3):
        writes.mark()
        model[0].bias.detach().clamp_(max=100)
        found.append(set(writes.take().names))
    assert found == [{"0.bias"}, set(), set()]
