"""The command line and the config of `platoon-like torchrun`."""

import pytest

from platoon_like.config import entries
from platoon_like.config.resolve import as_tables, resolve
from platoon_like.errors import UsageError
from platoon_like.launcher.ddp.arguments import parse
from platoon_like.launcher.ddp.settings import config_for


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
        ("sync.eta", 0.1, "sync.eta has no meaning for a DDP script"),
        ("stop.steps", 10, "stop.steps has no meaning"),
        ("sync.rule", "diloco", "needs `platoon-like run`"),
        ("sync.warmup", 0.25, "budget is not known"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(key, value, words):
    with pytest.raises(UsageError, match=words):
        config_for(2, [], [entries.checked(key, value)])


@pytest.mark.parametrize(
    ("given", "rule"),
    [
        ({}, "equal"),
        ({"sync.bits": 16, "sync.worth": 0}, "equal"),
        ({"sync.late": False}, "equal"),
        ({"sync.tau": 2}, "auto"),
        ({"sync.rho": 2}, "auto"),
        ({"cluster.bits": 1}, "auto"),
        ({"cluster.every": 2}, "auto"),
        ({"sync.rule": "easgd", "sync.alpha": 0.2}, "easgd"),
    ],
)
def test_the_rule_follows_from_the_keys_and_a_resolved_config_can_be_given_again(given, rule):
    config = config_for(3, list(map(entries.checked, given, given.values())), [])
    assert config.sync.rule == rule
    assert config_for(3, list(entries.from_tables(as_tables(config))), []) == config


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"sync.rule": "equal", "sync.tau": 2}, "needs --rule auto"),
        ({"sync.rule": "allreduce", "sync.bits": 8}, "bit for bit"),
        ({"sync.rule": "allreduce", "sync.late": True}, "sync.late needs the rule equal"),
        ({"sync.tau": 2, "sync.late": True}, "and the rule is auto"),
        ({"sync.late": 1}, 'true, false or "auto"'),
        ({"sync.center": "host"}, "no meaning for a DDP script"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(given, words):
    with pytest.raises(UsageError, match=words):
        config_for(2, [], list(map(entries.checked, given, given.values())))


@pytest.mark.parametrize(
    "given", [("sync.rule", "equal"), ("sync.bits", 8), ("sync.late", False), ("cluster.bits", 8)]
)
def test_workers_refuse_what_only_a_ddp_script_has(given):
    with pytest.raises(UsageError, match="is for `platoon-like torchrun`"):
        resolve([entries.checked(*given)])
