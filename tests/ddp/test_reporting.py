"""What a rank counts and reports, and what the controller makes of it. No process is started."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lab import records, until
from simulated_ranks import MODULE, run_of, with_peers
from torch.distributed.nn import all_reduce
from torch.nn.parallel import DistributedDataParallel as DDP

from platoon_like.config import entries
from platoon_like.controller.ddp.dispatch import Dispatcher
from platoon_like.ddp.elastic import Elastic
from platoon_like.ddp.equal import Equal
from platoon_like.ddp.rank import Rank
from platoon_like.ddp.reporter import Reporter
from platoon_like.ddp.status import Status
from platoon_like.ddp.warmup import Warmup
from platoon_like.ddp.wrapped import OWN_HOOK, Wrapped
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.address import Address
from platoon_like.ipc.channel import Listener
from platoon_like.launcher.ddp.settings import config_for
from platoon_like.run.directory import RunDir
from platoon_like.system.process import Process

AUTO = [entries.checked("sync.rule", "auto")]


@pytest.fixture
def ddp(monkeypatch):
    """A real DDP module, in a world of one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DDP(torch.nn.Linear(4, 1))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_only_a_backward_pass_that_ddp_averages_is_a_step(ddp):
    (rank := Rank(config_for(1, [], []), None)).wrap(ddp)

    def backward(syncs=True, of_ddp=True):
        with contextlib.nullcontext() if syncs else ddp.no_sync():
            with rank.forward(ddp, x := torch.ones(3, 4)):
                loss = all_reduce(ddp(x)).sum()  # which also sends in the backward pass
            loss = loss if of_ddp else torch.ones(1, requires_grad=True).exp()
            with rank.backward([loss], accumulates=True):
                loss.backward()
        return rank.status.steps

    assert [backward(), backward(syncs=False), backward(of_ddp=False), backward()] == [1, 1, 1, 2]
    assert rank.status.examples == 12
    rank.wrap(DDP(torch.nn.Linear(1, 1)))  # as for an evaluation
    assert rank.status.verdict() == ["one rank has nobody to wait for, so the run stayed with DDP"]
    rank.close()


def test_our_hook_can_leave_the_gradients_as_ddp_has_them_and_yields_to_the_scripts(ddp):
    (wrapped := Wrapped(ddp)).hook(Wrapped.as_ddp)
    ddp(torch.ones(3, 4)).sum().backward()
    assert wrapped.is_hooked and ddp.module.bias.grad == 3
    other = DDP(torch.nn.Linear(1, 1))
    other.register_comm_hook(None, lambda state, bucket: None)
    (wrapped := Wrapped(other)).hook(Wrapped.as_ddp)
    assert (wrapped.is_hooked, wrapped.obstacle()) == (False, OWN_HOOK)


def end_step(run, rule):
    run.timer.add(*(run.status.steps + share for share in (0.5, 0.99, 1.0)))
    run.status.steps += 1
    return rule.end_step()


def test_the_last_line_counts_every_step_that_was_not_as_ddps():
    def script(rank, peers):
        rule = Equal(run := run_of(peers, sync__bits=8))
        for _ in range(100):
            end_step(run, rule)
        before = run.status.verdict()
        run.status.follow_ddp("of Join")
        return before + run.status.verdict()

    assert with_peers("aa", script)[0] == [
        "gradients went in 8 bits, which was not timed against DDP",
        "of Join, so the run stayed with DDP, apart from 85 steps",
    ]


@pytest.mark.parametrize("uneven", [False, True])
def test_a_warm_up_of_examples_ends_in_all_ranks_at_once(uneven):
    def script(rank, peers):
        rule = Warmup(run := run_of(peers, sync__rule="easgd", sync__warmup=400, sync__bits=32))
        optimizer = torch.optim.SGD([weight := torch.nn.Parameter(torch.zeros(3))], 0.1)
        module = mock.Mock(parameters=lambda: [weight])
        while not isinstance(rule, Elastic):
            run.status.examples += 20 * rank if uneven else 10
            rule.average(module, mock.Mock(buffer=weight.detach))
            rule = end_step(run, rule)
            with rule.optimizer_step(optimizer), rule.forward(MODULE, trains=False):
                pass
        return run.status.switched_at

    first, second = with_peers("aa", script)
    assert 20 < first == second <= 20 + 8  # a review takes six steps, and its note two


@pytest.fixture
def served(tmp_path):
    """A rank's status, and a function that gives the controller a command."""
    (run := RunDir(tmp_path)).claim(config := config_for(1, [], AUTO), under_torchrun=True)
    dispatcher, lock, status = Dispatcher(run, Process.current()), threading.Lock(), Status(config)
    address, status.rank, status.examples = Address.new(tmp_path), 1, 48

    def serve():
        with contextlib.closing(Listener(address)) as listener:
            run.publish(address)
            while not dispatcher.ended:
                for request, caller in listener.receive(0.01):
                    with lock:
                        dispatcher.handle(request, caller)

    def command(request):
        with lock:
            dispatcher.handle(request, caller := mock.Mock())
        return caller

    (server := threading.Thread(target=serve)).start()
    with mock.patch("platoon_like.ddp.reporter.PERIOD_SECONDS", 0.01):
        reporter = Reporter(status, run)
        until(lambda: command(messages.Status()).reply.call_args.args[0].workers)
        yield status, command
        reporter.close()
    command(messages.JobEnded("finished", "script"))
    server.join()
    address.clean_up()
    assert (run.read_summary().state, run.read_summary().examples) == ("finished", 48)


def test_a_set_reaches_the_rank_once_and_warns_of_a_center_that_stands_still(served):
    status, command = served
    assert (
        "does not move" in command(messages.Set({"alpha": 0})).reply.call_args.args[0].warnings[0]
    )
    assert isinstance(command(messages.Set({"alpha": 2})).refuse.call_args.args[0], Error)
    command(messages.Set({"tau": 3}))
    until(lambda: len(status.changes) >= 2)
    assert list(status.changes) == [{"alpha": 0}, {"tau": 3}]


@pytest.mark.parametrize("failure", [None, "the disk is full"])
def test_a_save_is_answered_once_the_rank_has_made_it(served, failure):
    status, command = served
    caller = command(messages.Save())
    until(lambda: status.is_save_due)
    assert not caller.method_calls
    status.save_failure, status.is_save_due = failure, False
    assert until(lambda: caller.method_calls)[0][0] == ("refuse" if failure else "reply")


def test_an_incident_is_logged_once(served, tmp_path):
    status, command = served
    for _ in range(2):
        status.announce("too many skips", "warning")
    status.steps = 5
    until(lambda: command(messages.Status()).reply.call_args.args[0].workers[0].steps)
    events = records(tmp_path / "events.jsonl")
    assert [each["text"] for each in events if each["event"] == "warning"] == ["too many skips"]
