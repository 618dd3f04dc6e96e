"""What several machines decide and compute, with no network. test_torchrun.py has whole runs."""

import contextlib
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import ROOT
from msgspec.structs import replace

from platoon_like import Error
from platoon_like.center.layout import Layout, Tensor
from platoon_like.center.locks import Locks
from platoon_like.center.native import Op
from platoon_like.center.store import Center
from platoon_like.cluster import link
from platoon_like.config import entries, resolve
from platoon_like.config.machines import Machines, require_same
from platoon_like.config.schema import Config, Sync
from platoon_like.controller.cluster import network
from platoon_like.controller.cluster.messages import Contribution, MachineStage, MachineState
from platoon_like.controller.cluster.plan import WHOLE_EVERY, ClusterAction, ClusterPlan
from platoon_like.controller.lifecycle import Ending
from platoon_like.controller.period import AutoTau
from platoon_like.ipc.address import Address
from platoon_like.ipc.notes import LockstepNote
from platoon_like.launcher import torchrun
from platoon_like.run import directory
from platoon_like.system import shared_memory
from platoon_like.worker.data.orders import MachineShare, Shuffled

NOTE = LockstepNote(weight=1, examples=1, batch=1, round_at=9, rates=[], eta=None)


def said(*messages, steps=0, syncs=0, note=None, one_bit=False):
    return Contribution(list(messages), 0, steps, syncs, note, one_bit)


def started(workers, lockstep=False):
    plan = ClusterPlan(workers, every=4)
    assert plan.next([said(MachineState(MachineStage.READY)), said()]) is ClusterAction.NOTHING
    assert plan.next([said(), said(MachineState(MachineStage.READY))]) is ClusterAction.START
    assert (
        plan.next([said(MachineState(MachineStage.TRAINING, lockstep))] * 2)
        is ClusterAction.NOTHING
    )
    return plan


def test_machines_are_joined_by_the_runs_steps_and_weigh_as_their_workers():
    plan = started([3, 1])
    assert plan.next([said(steps=12, syncs=3), said(steps=3, syncs=1)]) is ClusterAction.NOTHING
    assert plan.next([said(steps=13, syncs=3), said(steps=3, syncs=1)]) is ClusterAction.JOIN
    assert plan.shares == [0.75, 0.25]
    assert plan.next([said(steps=90, syncs=3), said(steps=30, syncs=1)]) is ClusterAction.NOTHING


def test_a_machine_that_is_done_holds_nobody_back_and_still_sends_the_rest_of_its_work():
    plan = started([1, 1])
    assert (
        plan.next([said(steps=8, syncs=1), said(MachineState(MachineStage.OVER), syncs=1)])
        is ClusterAction.JOIN
    )
    assert plan.shares == [0.5, 0.5]
    assert (
        plan.next([said(MachineState(MachineStage.OVER), steps=9, syncs=2), said(syncs=1)])
        is ClusterAction.FINISH
    )
    assert plan.shares == [1, 0.5]


def test_the_first_join_is_whole_and_so_is_one_now_and_then_if_any_machine_wants_one_bit():
    plan, whole = started([1, 1]), []
    for join in range(2 * WHOLE_EVERY + 1):
        counts = {"steps": 4 * (join + 1), "syncs": join + 1}
        assert plan.next([said(**counts), said(**counts, one_bit=join != 7)]) is ClusterAction.JOIN
        whole += [join] * plan.whole
    assert whole == [0, 7, WHOLE_EVERY, 2 * WHOLE_EVERY]


@pytest.mark.parametrize(
    ("given", "bits", "every"),
    [
        ({}, 32, 4),
        ({"sync.rule": "auto"}, "auto", 1),
        ({"sync.rule": "auto", "cluster.bits": 32}, 32, 4),
        ({"sync.rule": "auto", "cluster.every": 3}, "auto", 3),
        ({"cluster.bits": 1}, 1, 1),
    ],
)
def test_joins_that_may_have_one_bit_are_made_at_every_step(given, bits, every):
    cluster = resolve.resolve([entries.checked(*pair) for pair in given.items()]).cluster
    assert (cluster.bits, cluster.every) == (bits, every)


def test_the_period_counts_the_workers_of_other_machines():
    def tau(own, elsewhere):
        chooser, workers = AutoTau(in_rounds=False), range(own)
        for n in (0, 10):
            counts = {"steps": n, "syncs": n, "train_seconds": n, "sync_seconds": n}
            chosen = chooser.update(
                [mock.Mock(pid=r, wait_seconds=0, **counts) for r in workers], elsewhere
            )
        return chosen

    assert tau(1, 7) == tau(8, 0) < tau(1, 0)


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_dead_machines_lock_is_awaited(tmp_path, monkeypatch, capsys, is_taken):
    monkeypatch.setattr(directory, "LOCK_SECONDS", 0.1)
    monkeypatch.setattr(directory, "LEASE_SECONDS", 60 if is_taken else 0.2)
    run = directory.RunDir(tmp_path)
    with contextlib.ExitStack() as held:
        held.enter_context(run.locked())
        run.publish(replace(Address.new(tmp_path), host="dead"))
        if is_taken:  # once the wait has been announced
            monkeypatch.setattr(directory, "print", lambda *_, **__: held.close(), raising=False)
        with contextlib.nullcontext() if is_taken else pytest.raises(Error, match="still live"):
            run.locked().__enter__()
    assert is_taken or "for dead to let go" in capsys.readouterr().err


def test_gradients_wait_for_every_machine_that_still_averages():
    plan = started([1, 1], lockstep=True)
    assert plan.next([said(note=NOTE), said()]) is ClusterAction.NOTHING
    assert plan.next([said(note=NOTE), said(note=NOTE)]) is ClusterAction.SUM_GRADIENTS
    assert (
        plan.next([said(note=NOTE), said(MachineState(MachineStage.OVER, True))])
        is ClusterAction.SUM_GRADIENTS
    )
    assert plan.next([said(note=NOTE), said(Ending("failed", "", 1))]) is ClusterAction.PART


@given(workers=st.lists(st.integers(1, 4), min_size=2, max_size=4), size=st.integers(16, 99))
def test_the_machines_shares_are_what_dealing_to_all_workers_in_turn_gives(workers, size):
    whole = Shuffled(size, 0)
    owners = np.repeat(range(len(workers)), workers)[np.arange(size) % sum(workers)]
    for machine in range(len(workers)):
        share = MachineShare(whole, Machines(workers, machine))
        parts = [share.indices(1, at, min(at + 3, share.size)) for at in range(0, share.size, 3)]
        expected = whole.indices(1, 0, size)[owners == machine]
        np.testing.assert_array_equal(np.concatenate(parts), expected)


def test_a_join_moves_the_center_and_every_worker_once_and_keeps_the_work_done_meanwhile():
    layout, locks = Layout((Tensor("w", "float64", (8,), (0,)),)), Locks().initialise()
    center = Center.create("host", 2 * layout.size, name := f"/join-{os.getpid()}", locks, 2)
    shared_memory.remove(name)
    walk = center.make_pass("cpu", int)
    walk.configure(Machines([1, 1]).rule(Sync()), 1, 0)

    def run(op, x, x0=None, alpha=0.0):
        walk.bind(layout.rows([x.ctypes.data], [] if x0 is None else [x0.ctypes.data]))
        walk.run(op, alpha)
        return x

    c, x, snapshot, mean = np.random.default_rng(0).normal(size=(4, 8))
    run(Op.PUSH, c)
    run(Op.JOIN, mean, snapshot)
    owed, had = mean - snapshot, np.zeros(8)
    for _ in range(2):  # the second time, it has had the correction
        expected_x = x + owed - 0.25 * (x - c)
        expected_c, owed = c + owed + 0.25 * (x - c), 0
        np.testing.assert_allclose(run(Op.CORRECTED_EXCHANGE, x, had, 0.25), expected_x)
        np.testing.assert_allclose(run(Op.PULL, c), expected_c)


def test_configs_may_differ_in_their_devices_and_in_nothing_else():
    def dumped(text):
        return resolve.dump(resolve.load(text))

    one = dumped('run.devices = ["cpu"]')
    require_same([one, dumped('run.devices = ["cpu", "cpu"]')])
    with pytest.raises(Error, match=r"user\.width is 3 on machine 1 and not set on machine 0"):
        require_same([one, dumped('run.devices = ["cpu"]\nuser.width = 3')])


def test_a_machine_with_another_version_is_refused_by_name():
    torchrun._require_same_version([ours := torchrun._version()] * 2)
    with pytest.raises(Error, match=re.escape(f"node 2 has 0.0.1, and node 0 has {ours}")):
        torchrun._require_same_version([ours, ours, "0.0.1"])


@pytest.mark.parametrize("state", ["interrupted", "failed"])
def test_the_slurm_template_requeues_an_interrupted_run(tmp_path, state):
    """With stand-ins for the commands that it calls."""
    commands = {
        "srun": 'echo "$@" "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT s"; exit 1',
        "scontrol": '[ "$1" = show ] && printf "a\\nb\\n" || echo "$@"',
        "platoon-like": f"""echo '{{"state": "{state}"}}'""",
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    template = ROOT / "scripts/slurm-nodes.sbatch"
    job = subprocess.run(["bash", template], env=env, capture_output=True, text=True)
    assert "--rdzv-endpoint a:29400" in job.stdout and "--run-dir runs/7 --resume" in job.stdout
    assert "110 s" in job.stdout
    assert (job.returncode, "requeue 7" in job.stdout) == (1, state == "interrupted")


def test_a_run_on_one_machine_opens_no_tcp_socket_and_needs_no_pytorch(lab):
    (lab.folder / "torch.py").write_text("raise ImportError('not installed')")
    lab.env["PYTHONPATH"] = os.pathsep.join([str(lab.folder), str(ROOT)])
    script = """
        worker = platoon_like.Worker()
        worker.attach({"w": np.zeros(3)})
        while worker.running:
            worker.step()
        worker.finish()
    """
    process = lab.launch(script)
    lab.training(2)
    tables = (Path(f"/proc/net/{name}") for name in ("tcp", "tcp6"))
    rows = (row for table in tables if table.exists() for row in table.read_text().splitlines())
    tcp = {f"socket:[{row.split()[9]}]" for row in rows}
    held = set()
    for fd in (fd for pid in lab.processes() for fd in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            held.add(str(fd.readlink()))
    assert any(name.startswith("socket:") for name in held) and not held & tcp
    lab.client.stop()
    process.ends()


@pytest.mark.parametrize("resumed", [False, True])
def test_a_join_that_comes_while_a_worker_takes_its_weights_reaches_it_once(
    sim, monkeypatch, resumed
):
    """The run has one machine, and the rule and the joins of several."""

    def join():
        layout, mean, own = (center := sim.controller._center).layout, np.ones(1), np.zeros(1)
        center.run(Op.JOIN, layout.rows([mean.ctypes.data], [own.ctypes.data]), 0, "cpu")

    def script(worker, script):
        worker.attach(model := {"w": np.zeros(1)})
        replica = worker._participant.replica
        weights, anchor = replica.copy_out(), replica._anchor
        replica._anchor = lambda **how: (join(), anchor(**how))
        replica.copy_in(weights) if resumed else worker.pull()
        worker.sync()
        found.append(model["w"][0])
        worker.finish()

    rule = Machines([1, 1]).rule(Sync())
    monkeypatch.setattr(Machines, "rule", lambda *_: rule)
    found, sim.script = [], script
    sim.start(1).end()
    assert found == [1] and sim.center == 1


@pytest.mark.parametrize(
    ("text", "blamed"),
    [
        ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer", True),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
        ("DefaultCPUAllocator: can't allocate memory", False),
    ],
)
def test_only_a_failure_of_the_link_is_blamed_on_another_machine(text, blamed):
    with pytest.raises(Error if blamed else RuntimeError) as raised:
        link.Link._run(mock.Mock(), mock.Mock(side_effect=RuntimeError(text)))
    assert ("another machine is gone" in str(raised.value)) == blamed


def test_the_networks_thread_reports_its_own_errors_as_they_are(monkeypatch):
    failing = mock.Mock(side_effect=RuntimeError("CUDA error 700"))
    monkeypatch.setattr(link.Link, "between_controllers", failing)
    monkeypatch.setattr(network.threading, "Thread", mock.Mock())
    context = mock.MagicMock(roster=mock.Mock(machines=Machines([1, 1])))
    block = mock.MagicMock(**{"summing.wait_for.side_effect": SystemExit})
    context.__iter__.return_value = [None, Config(), block, None, None]
    thread = network.Network(context, None)
    with pytest.raises(SystemExit):
        thread._serve()
    assert thread.inbox.get().failure.reason == "RuntimeError: CUDA error 700"
