"""Real processes, really pinned."""

import os

import pytest

from platoon_like.hardware import memory
from platoon_like.hardware.machine import cpus_of
from platoon_like.hardware.reader import read_machine

MACHINE = read_machine(gpus=False)
ALLOWED = sorted(os.sched_getaffinity(0))
two_cores = pytest.mark.skipif(len(MACHINE.cores) < 2, reason="needs two cores")
policies = pytest.mark.skipif(
    bool(MACHINE.no_memory_policy) or 0 not in MACHINE.memory_nodes, reason="needs memory policies"
)

OBSERVE = """
    import threading, threadpoolctl
    born = sorted(os.sched_getaffinity(0))
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    worker = platoon_like.Worker()
    worker.attach({"w": np.ones(3)})
    tasks = {tuple(sorted(os.sched_getaffinity(int(t)))) for t in os.listdir("/proc/self/task")}
    pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    if "torch" in sys.modules:
        pools.add(torch.get_num_threads())
    maps = Path("/proc/self/numa_maps")
    mark(f"seen-{worker.rank}", {
        "born": born,
        "tasks": list(tasks),
        "pools": list(pools),
        "omp": os.environ.get("OMP_NUM_THREADS"),
        "policy": maps.read_text().split()[1] if maps.exists() else "default",
    })
    barrier("observed")
"""


@pytest.fixture(autouse=True)
def no_thread_counts(lab):
    lab.env = {name: value for name, value in lab.env.items() if not name.endswith("NUM_THREADS")}


def only_cpu(index):
    return f'--set=run.cpus=["{ALLOWED[index]}"]'


@two_cores
def test_launched_workers_are_born_on_disjoint_cores(lab):
    process = lab.run(OBSERVE)
    seen = [lab.value(f"seen-{rank}") for rank in range(2)]
    assert cpus_of(one["born"] for one in seen) == tuple(ALLOWED)
    (event,) = lab.events("placement")
    for one, row in zip(seen, event["workers"], strict=True):
        assert one["tasks"] == [one["born"]] and one["omp"] == str(row["threads"])
        assert f" {row['cpus']} " in process.err
    assert process.err.count("shared memory") == 2 and "center: 0.00 MB on host" in process.err


@pytest.mark.slow
def test_off_pins_nobody_and_the_users_thread_count_stands(lab):
    lab.env["OMP_NUM_THREADS"] = "3"
    lab.run(OBSERVE, run__cpus="off")
    assert (lab.value("seen-1")["tasks"], lab.value("seen-1")["omp"]) == ([ALLOWED], "3")


@pytest.mark.slow
def test_too_few_cores_give_one_line_and_a_run_that_works(lab):
    narrowed = f"""
        from platoon_like import cli
        os.sched_setaffinity(0, [{ALLOWED[-1]}])
        cli.main()
    """
    launcher = lab.script(narrowed, name="launcher.py")
    process = lab.python(launcher, "run", lab.script(OBSERVE), "--run-dir", lab.dir).ends()
    assert process.err.count("2 workers share 1 core, so none is pinned") == 1
    assert lab.value("seen-0")["tasks"] == [ALLOWED[-1:]]


@two_cores
@pytest.mark.slow
def test_a_worker_started_by_hand_moves_every_thread_and_shrinks_its_pools(lab):
    controller = lab.controller("-n1", only_cpu(-1))
    lab.worker(lab.script("import torch", OBSERVE)).ends()
    controller.ends()
    seen = lab.value("seen-0")
    assert (seen["born"], seen["tasks"]) == (ALLOWED, [ALLOWED[-1:]])
    assert (seen["pools"], seen["omp"]) == ([1], "1")


@two_cores
def test_a_worker_started_by_hand_keeps_what_the_user_gave_it(lab):
    controller = lab.controller("-n1", only_cpu(-1))
    script = lab.script(f"os.sched_setaffinity(0, [{ALLOWED[0]}])", OBSERVE)
    worker = lab.worker(script, OMP_NUM_THREADS="2").ends()
    controller.ends()
    assert f"started on CPUs {ALLOWED[0]} and stays there" in worker.err
    seen = lab.value("seen-0")
    assert ALLOWED[-1:] not in seen["tasks"] and (seen["pools"], seen["omp"]) == ([2], "2")


@two_cores
def test_a_lone_script_is_left_alone(lab):
    lab.python(lab.script(OBSERVE)).ends()
    assert (lab.value("seen-0")["tasks"], lab.value("seen-0")["omp"]) == ([ALLOWED], None)


@two_cores
@policies
def test_over_the_double_a_run_on_two_imaginary_sockets(double_lab):
    lab, (near, far) = double_lab, MACHINE.cores[:2]
    two_sockets = f"""
        from msgspec.structs import replace
        from platoon_like.config import placement
        from platoon_like.hardware import machine, reader
        real = reader.read_machine(gpus=True)
        nodes = machine.Node(0, 0, ({near},)), machine.Node(1, 1, ({far},))
        gpus = replace(real.gpus[0], node=1), replace(real.gpus[1], node=0)
        placement.machine_for = lambda _: machine.Machine(nodes, gpus, memory_nodes=(0,))
        sys.exit(platoon_like.Controller("run", {{"sync": {{"center": "host"}}}}).serve())
    """
    controller, script = lab.python(lab.script(two_sockets, name="serve.py")), lab.script(OBSERVE)
    for process in [lab.worker(script), lab.worker(script), controller]:
        process.ends()
    seen = [(one["tasks"], one["policy"]) for one in map(lab.value, ["seen-0", "seen-1"])]
    assert seen == [([list(far)], "default"), ([list(near)], "prefer:0")]
    assert "crosses CPU sockets" in controller.err and "host, node 0" in controller.err


@policies
def test_a_memory_policy_survives_exec_and_is_undone_after_a_block(lab):
    script = """
        import subprocess
        from platoon_like.hardware.affinity import Affinity
        from platoon_like.hardware import memory, pinning
        policy = lambda: Path("/proc/self/numa_maps").read_text().split()[1]
        affinity = Affinity((), 1, memory=(0,))
        pin = lambda: pinning.before_exec(affinity)
        child = subprocess.check_output(
            ["cat", "/proc/self/numa_maps"], text=True, preexec_fn=pin
        )
        with memory.preferring((0, 1)):
            inside = [policy().partition(":")[0], memory.obstacle()]
        mark("seen", [child.split()[1], *inside, policy()])
    """
    lab.python(lab.script(script)).ends()
    taken = "one is already set, as by numactl"
    assert lab.value("seen") == ["prefer:0", "interleave", taken, "default"]


def test_a_refused_memory_policy_is_a_reason_and_no_error(monkeypatch):
    monkeypatch.setattr(memory, "_GET", -1)
    monkeypatch.setattr(memory, "_SET", -1)
    with memory.preferring((0,)):
        assert "the system refuses it" in read_machine(gpus=False).no_memory_policy


@pytest.mark.parametrize(
    ("cpus", "words"),
    [
        (["0"], "lists 1 and needs 2"),
        (["9999", "9999"], "names 9999, and this process may use only"),
        (["3-1", "0"], "a range must rise"),
        ([0, 1], 'run.cpus must be "auto", "off" or'),
    ],
)
def test_cpus_that_cannot_be_followed_are_refused(lab, cpus, words):
    lab.launch(OBSERVE, run__cpus=cpus).refuses(2, words)
