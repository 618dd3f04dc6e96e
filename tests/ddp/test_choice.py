"""The choice of bits, and the tuning of elastic exchanges, from made-up times."""

import itertools
import random

import pytest

from platoon_like.ddp.choice import Choice
from platoon_like.ddp.timer import Step, Timing, least_wait, pooled
from platoon_like.ddp.tuning import Tuning, best_period

SLOW, FAST = {32: 0.3, 16: 0.15, 8: 0.08}, {32: 0.003, 16: 0.002, 8: 0.001}
FORWARD, BACKWARD = 0.04, 0.06


def follow(choice, link, steps, pause=lambda step: 0, longer=lambda step: 0, ways=(16, 8)):
    """The bits of each step. The script may `pause`, or its backward pass be `longer`."""
    sent = []

    def timing(bits):
        sent.append(bits)
        backward = BACKWARD + longer(len(sent)) + link(len(sent))[bits]
        transfer = link(len(sent))[bits]
        return Timing(FORWARD + pause(len(sent)) + backward, backward, transfer, transfer)

    while len(sent) < steps:
        choice.take([timing(bits) for bits in choice.plan], ways)
        sent += [choice.bits] * choice.rest
    return sent[:steps]


def test_where_nothing_can_pay_no_step_has_fewer_bits():
    assert set(follow(choice := Choice(0.1), lambda _: FAST, 50_000)) == {32}
    assert choice.why_ddp() == "DDP's all-reduce costs 3% of a step here"
    assert choice.speed_up() is choice.advice("equal") is None


def test_a_slow_link_gets_8_bits_after_one_round_and_a_true_ratio():
    sent = follow(choice := Choice(0.1), lambda _: SLOW, 50_000)
    assert set(sent[38:500]) == {8} and sent.count(32) < 100
    assert choice.speed_up() == (
        "steps took 400 ms as DDP's, and 180 ms with 8 bits: 2.2 times as fast, "
        "from 8 steps of each"
    )
    assert choice.advice("equal").startswith("ranks still wait for 44% of a step; --rule auto")
    assert choice.advice("auto") is None


def test_16_bits_are_taken_where_coding_8_costs_more_than_it_saves():
    follow(choice := Choice(0.1), lambda _: {32: 0.1, 16: 0.05, 8: 0.07}, 100)
    assert choice.bits == 16


@pytest.mark.parametrize("at", range(9, 39, 4))
@pytest.mark.parametrize("kind", ["evaluation", "cold cache", "ramp", "stall"])
def test_what_the_script_does_during_a_trial_is_not_taken_for_a_speed_up(kind, at):
    changes = {
        "evaluation": {"pause": lambda step: 30 * (step == at)},
        "cold cache": {"pause": lambda step: 0.3 * (8 < step < at)},
        "ramp": {"longer": lambda step: 0.5 * (step > at)},
        "stall": {"longer": lambda step: 5 * (step == at)},
    }
    follow(choice := Choice(0.1), lambda _: dict.fromkeys(SLOW, 0.1), 300, **changes[kind])
    assert (choice.bits, choice.speed_up()) == (32, None)
    assert choice.why_ddp().startswith("in a trial")


def test_a_noisy_link_is_timed_for_longer_and_its_stalls_count():
    stalls = random.Random(0)

    def link(_):
        return {bits: 0.01 * bits * (stalls.random() < 0.5) for bits in SLOW}

    follow(choice := Choice(0.1), link, 200)
    assert choice.bits == 8 and choice.trial.steps > 8
    assert choice.trial.ddp_seconds / choice.trial.seconds == pytest.approx(0.26 / 0.14, rel=0.3)


def test_the_choice_follows_a_link_that_changes():
    sent = follow(Choice(0.1), lambda step: SLOW if 1000 < step < 5000 else FAST, 30_000)
    assert (sent[900], sent[4000], sent[29_000]) == (32, 8, 32)


def test_with_a_worth_of_0_the_fewest_bits_are_taken_and_no_ratio_is_claimed():
    sent = follow(choice := Choice(0), lambda _: FAST, 1000)
    assert [bits for bits, _ in itertools.groupby(sent)] == [32, 8]
    assert choice.speed_up() is choice.why_ddp() is None


def test_with_no_way_allowed_it_only_measures():
    assert set(follow(choice := Choice(0), lambda _: SLOW, 1000, ways=[])) == {32}
    assert "costs 75% of a step" in choice.why_ddp() and "equal" in choice.advice("allreduce")


def test_waiting_for_a_slower_rank_is_not_taken_for_the_links_cost():
    each_rank = [[Step(1, 0.9, 0.8), Step(1, 0.1, 0)] * 4, [Step(1, 0.1, 0), Step(1, 0.9, 0.8)] * 4]
    (choice := Choice(0.1)).take(pooled(each_rank), [8])
    assert choice.why_ddp() == "DDP's all-reduce costs 0% of a step here"
    assert choice.advice("equal").startswith("ranks wait for the slowest one for 40%")
    assert least_wait(each_rank) == pytest.approx(0.4)
    assert least_wait([[Step(1, 0.9, 0.8)], [Step(1, 0.1, 0)]]) == 0


@pytest.mark.parametrize(
    ("given", "steps", "bits", "tau"),
    [
        ("auto", {8: 0.6}, 8, 1),
        ("auto", {8: 3, 1: 0.5}, 1, 1),
        ("auto", {8: 24, 1: 4}, 1, 4),
        ("auto", {8: 5, 1: 4.5}, 8, 5),  # the link's delay decides
        (32, {32: 6}, 32, 6),
    ],
)
def test_exchanges_take_fewer_bits_before_a_longer_period(given, steps, bits, tau):
    tuning = Tuning(given, ranks=2)
    for _ in range(5):
        taken = steps[tuning.bits]
        tuning.take(taken, wait=max(1 - tuning.tau / taken, 0))
    assert (tuning.bits, tuning.tau) == (bits, tau)


def test_a_period_is_short_where_it_costs_more_examples_than_it_saves_time():
    assert (best_period(3, ranks=2), best_period(3, ranks=128), best_period(1e9, 2)) == (3, 1, 1000)
