"""What a failure means, and how a member may change its status."""

import pytest

from platoon_like import Error
from platoon_like.config.schema import Config, Run, Validation
from platoon_like.controller.lifecycle import Stage
from platoon_like.controller.members.policy import Failure, FailureKind, FailurePolicy, Remedy
from platoon_like.controller.members.roster import Mode, Roster, Status
from platoon_like.controller.members.watchdog import blockers
from platoon_like.ipc.messages import Problem

RESTART, GO_ON, FAIL_RUN = Remedy
WAY_IN = (
    Status.CONNECTED,
    Status.ATTACHING,
    Status.LOADING,
    Status.READY,
    Status.TRAINING,
)


def decide(
    *,
    workers=2,
    rank=0,
    kind=FailureKind.KILLED,
    stage=Stage.TRAINING,
    status=Status.TRAINING,
    mode=Mode.LAUNCHED,
    stepped=True,
    fatal=False,
    done=False,
    **run,
):
    config = Config(Run(devices=["cpu"] * workers, **run), validation=Validation(device="cpu"))
    roster = Roster(config, mode)
    for member in roster.members:
        member.status, member.has_stepped = Status.TRAINING, stepped
    roster.members[rank].done = done
    failure = Failure(roster.members[rank], Problem("why", fatal=fatal), kind, status)
    return FailurePolicy(config.run, roster).decide(failure, stage)


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        ({}, RESTART),
        ({"kind": FailureKind.RAISED}, RESTART),
        ({"stepped": False}, RESTART),
        ({"max_restarts": 0}, GO_ON),
        ({"mode": Mode.BY_HAND}, GO_ON),
        ({"done": True}, GO_ON),
        ({"max_restarts": 0, "workers": 1}, FAIL_RUN),
        ({"max_restarts": 0, "deterministic": True}, FAIL_RUN),
        ({"mode": Mode.BY_HAND, "deterministic": True}, FAIL_RUN),
        # Any other worker would fail alike.
        ({"kind": FailureKind.RAISED, "stepped": False}, FAIL_RUN),
        ({"kind": FailureKind.RAISED, "fatal": True}, FAIL_RUN),
        # The wrong script, started by hand.
        (
            {
                "kind": FailureKind.RAISED,
                "fatal": True,
                "mode": Mode.BY_HAND,
                "status": Status.CONNECTED,
            },
            GO_ON,
        ),
        # A run that is ending restarts only whom it needs.
        ({"stage": Stage.STOPPING}, GO_ON),
        ({"stage": Stage.STOPPING, "workers": 1}, RESTART),
        ({"stage": Stage.STOPPING, "rank": 2}, RESTART),
        ({"stage": Stage.STOPPING, "rank": 2, "kind": FailureKind.HUNG}, GO_ON),
        ({"stage": Stage.INTERRUPTED, "workers": 1}, GO_ON),
        # The validator is never essential, and an export is.
        ({"rank": 2, "max_restarts": 0, "deterministic": True}, GO_ON),
        (
            {
                "stage": Stage.ENDED,
                "rank": 2,
                "kind": FailureKind.RAISED,
                "status": Status.STARTING,
            },
            GO_ON,
        ),
        ({"stage": Stage.ENDED, "kind": FailureKind.RAISED, "status": Status.RELEASED}, FAIL_RUN),
    ],
    ids=str,
)
def test_what_a_failure_means(case, remedy):
    assert decide(**case) is remedy


def test_a_member_moves_only_as_the_table_allows():
    roster = Roster(Config(Run(devices=["cpu"])), Mode.LAUNCHED)
    (member,) = roster.members
    with pytest.raises(Error, match="worker 0 cannot go from starting to training"):
        roster.move(member, Status.TRAINING)
    for status in (*WAY_IN, Status.WAITING, Status.TRAINING, Status.IDLE, Status.GONE):
        roster.move(member, status)
    assert member.done and roster.training_over()
    for status in Status:
        with pytest.raises(Error):
            roster.move(member, status)


def test_only_the_head_of_a_queue_blocks():
    assert [pid for pid, _ in blockers([(5, 0), (6, 0), (7, 0), (0, 0), (8, 0)])] == [7, 8]
