"""`auto` trains apart only while that saves more time than it costs in examples."""

import pytest

from platoon_like.config import price, warmup
from platoon_like.config.price import Method
from platoon_like.config.warmup import Evidence


@pytest.mark.parametrize("method", Method)
def test_the_price_follows_the_measurements_and_goes_on_rising(method):
    prices = [price.examples(method, workers) for workers in range(1, 65)]
    assert prices == sorted(prices) and prices[63] == pytest.approx(prices[7] + 3 * 0.09)
    assert tuple(prices[workers - 1] for workers in (1, 2, 4, 8)) == price.AT_EVERY_STEP[method]
    assert price.examples(method, 8, tau=3) == pytest.approx(prices[7] * (1 + 2 * 0.22))


@pytest.mark.parametrize(
    ("changes", "leaves", "words"),
    [
        ({"workers": 2}, True, "1.01 times the examples, and at best 0.89 times the time"),
        ({"workers": 64}, False, "take 12% of a step; training apart should need 1."),
        ({"workers": 64, "cost": 0.5}, True, "should need"),
        ({"workers": 2, "exchange": 0.12, "tau": 1}, False, "1.01 times the time"),
        ({"workers": 2, "exchange": 0.12}, True, "1.05 times the examples"),  # at τ = 2
        ({"workers": 2, "tau": 21}, False, "1.72 times the examples"),
        ({"workers": 2, "apart_seconds": 0.098}, False, "100.0 ms in lockstep, and 98.0 ms"),
        ({"workers": 2, "apart_seconds": 0.09}, True, "should need"),
        ({"workers": 8}, False, "1.15 times the examples"),
        ({"workers": 8, "method": Method.NESTEROV}, True, "should need"),
        ({"workers": 8, "method": Method.RANKS}, True, "1.11 times the examples"),
    ],
)
def test_lockstep_is_left_only_if_the_saving_exceeds_the_price(changes, leaves, words):
    usual = {"step": 50, "agreement": 0.1, "cost": 0.12, "step_seconds": 0.1}
    evidence = Evidence(**usual | {"method": Method.PLAIN} | changes)
    decision, why = warmup.decide(evidence, worth=0.1)
    assert decision == leaves and words in why
    assert warmup.decide(evidence, worth=0)[0]
