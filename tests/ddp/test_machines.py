"""`platoon-like torchrun` on several machines, which are agents on the loopback address."""

import os
import re
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import TIMEOUT, until

from platoon_like.config.schema import NEVER
from platoon_like.worker.ddp.pace import LEAD
from platoon_like.worker.ddp.plan import Action, Contribution, Plan

AT_ONCE = ["--set=sync.warmup=1", "--tau=1", "--set=cluster.bits=1"]
CASES = """
    evaluation_sees_the_center_and_training_goes_on_from_its_own
    loaded_weights_win an_ema_is_evaluated_as_it_was_swapped_in
    what_cannot_go_on_goes_back_to_ddp writes_win_after_leftover_batches_and_in_one_row
    one_rank_takes_an_input_gradient_and_saves_during_an_accumulation a_rollback_after_nan
    a_forked_child_ends all_work_is_in_the_center_after_the_others_have_ended
""".split()  # noqa: SIM905


def at(passes, **more):
    return Contribution(passes, passes, wants_one_bit=True, **more)


def under_way():
    plan = Plan(every=1)
    assert plan.next([at(1), at(1)]) is Action.JOIN_WHOLE
    assert plan.next([at(2), at(3)]) is Action.JOIN_BY_BITS
    assert plan.next([at(2), at(4)]) is Action.NOTHING
    return plan


def test_a_look_gets_a_whole_join_once_all_have_come_that_far_and_hides_no_earlier_one():
    plan = under_way()
    assert plan.next([at(3), at(5, looks=[5])]) is Action.JOIN_BY_BITS
    assert (plan.looked_at, plan.settled) == (5, 1)
    talk = [at(4, looks=[4]), at(5, looks=[5])]
    assert (plan.next(talk), plan.settled) == (Action.JOIN_WHOLE, 4)
    assert plan.next(talk) is Action.NOTHING


def test_loaded_weights_are_joined_whole():
    plan = under_way()
    assert plan.next([at(4, looks=[4]), at(4)]) is Action.JOIN_WHOLE
    actions = [plan.next([at(n, written_at=4), at(n)]) for n in (4, 5, 6)]
    assert actions == [Action.NOTHING, Action.JOIN_WHOLE, Action.JOIN_BY_BITS]


def test_a_machine_leaves_once_the_others_have_its_work_and_none_goes_further():
    plan, left = under_way(), at(NEVER, leaves_at=5)
    actions = [plan.next([left, at(n)]) for n in (4, 5, 5)]
    assert (actions, plan.limit) == ([Action.JOIN_BY_BITS, Action.JOIN_WHOLE, Action.PART], 5)


@given(st.integers(1, 50), st.integers(0, 30))
def test_a_slow_link_holds_no_rank_up_for_long_and_none_can_miss_a_review(steps_a_talk, fails_at):
    plan, passes, limit = Plan(every=1), 0, LEAD
    for talk in range(31):
        said, before = at(passes, has_failed=talk >= fails_at), passes
        passes = min(passes + steps_a_talk, limit)  # while the talk is under way
        plan.next([said, said])
        limit = plan.limit
        assert talk != fails_at or passes < plan.review_at < NEVER
    assert passes - before == steps_a_talk


@pytest.mark.parametrize("ranks", [[1, 1], pytest.param([2, 1, 1], marks=pytest.mark.slow)])
def test_the_habits_of_ddp_scripts_work_across_machines(commands, lab, ranks):
    agents = commands.on_machines(ranks, "machines.py", *CASES, flags=AT_ONCE)
    outputs = [agent.ends().out for agent in agents]
    assert re.findall(r"passed: (\w+)", outputs[0]) == CASES
    assert all("leaving DDP at step 2" in a.err and "behind" not in a.err for a in agents)
    assert len(list(lab.dir.rglob("summary.json"))) == len(ranks)


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_machine_that_is_killed_or_frozen_ends_the_others(commands, lab, blow):
    """If the frozen one has torchrun's store, the other agents stand still too."""
    flags = [*AT_ONCE, "--set=cluster.timeout_seconds=5"]
    survivor, victim = commands.on_machines([1, 1], "endless.py", "with_no_collective", flags=flags)
    pid = int(until(lambda: re.search(r"process (\d+) trains", victim.out))[1])
    os.kill(pid, blow)
    if blow == signal.SIGSTOP:
        survivor.send_signal(blow)
        assert "torchrun has not noticed" in survivor.ends(-signal.SIGKILL).err
        os.kill(pid, signal.SIGCONT)
    assert survivor.wait(TIMEOUT) and "another machine is gone or silent" in survivor.err
    victim.ends(1)
