"""Settings that keep the center from moving are warned of, at the start and at a `set`."""

import pytest

from platoon_like.config.schema import Sync
from platoon_like.controller.reporting import advice
from platoon_like.ipc import messages

SO = ", so the center does not move, and the workers learn nothing from each other"
BY_BETA, BY_RHO = "alpha = beta / workers is 0", "alpha = rho * tau * eta is 0"
GAPS = [(0, 0.0), (10, 0.0), (20, 0.5), (3000, 0.0)]


@pytest.mark.parametrize(
    ("sync", "examples", "causes"),
    [
        (Sync(alpha=0), 0, ["alpha is 0"]),
        (Sync(rule="easgd-sync", beta=0), 0, [BY_BETA]),
        (Sync(rho=0), 0, [BY_RHO]),
        (Sync(rho=1, eta=[(0, 0.01), (50, 0.0)]), 0, [f"{BY_RHO} from 50 examples on"]),
        (Sync(beta=GAPS), 20, [f"{BY_BETA} from 3,000 examples on"]),
        (
            Sync(alpha=GAPS),
            0,
            ["alpha is 0 from 0 to 20 examples", "alpha is 0 from 3,000 examples on"],
        ),
        (Sync(rho=1), 0, []),
        (Sync(alpha=0.5, eta=0), 0, []),
        (Sync(rule="local-sgd", alpha=0), 0, []),
    ],
)
def test_every_way_to_an_alpha_of_zero(sync, examples, causes):
    assert list(advice.frozen_center(sync, examples, False)) == [cause + SO for cause in causes]


def test_an_outer_rate_of_zero_freezes_the_center_too():
    assert list(advice.frozen_center(Sync(rule="diloco", outer_lr=0), 0, warming_up=True)) == [
        "sync.outer_lr is 0, so the center does not move once the warm-up is over"
    ]


def test_a_run_is_warned_once_and_its_center_really_stays(sim):
    sim.start(sync__alpha=0)
    assert f"warning: alpha is 0{SO}\n" in sim.log
    sim.end()
    assert sim.log.count("alpha is 0") == 1 and not sim.center.any()


def test_whoever_sets_it_is_told_each_time_and_so_is_a_resume(sim):
    def warnings(**changes):
        return sim.send(messages.Set(changes)).value(messages.Changed).warnings

    sim.start()
    assert [warnings(beta=beta) for beta in (0, 0.5, 0)] == [[BY_BETA + SO], [], [BY_BETA + SO]]
    assert sim.log.count(BY_BETA) == 1
    sim.bring(sim.scripts[0], "stepping")
    sim.interrupt()
    sim.end()
    assert sim.start().log.count(BY_BETA) == 2


def test_whoever_sets_something_gets_the_other_warnings_that_it_causes(sim):
    sim.start(run__deterministic=True)
    assert sim.send(messages.Set({"tau": 3})).value(messages.Changed).warnings == [
        "a live set depends on timing, so this run will not repeat bit for bit"
    ]
