"""Reading a machine: from sysfs trees made here, and from doubles of the driver and NVML."""

import json
import os
import shutil
import subprocess

import msgspec
import pytest
from lab import ROOT

from platoon_like.hardware.machine import Link, Machine, Node, Route
from platoon_like.hardware.reader import read_machine

NO_CUPY = "sys.modules['cupy'] = None"
NO_NVML = "sys.modules['pynvml'] = None"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def root(tmp_path):
    """Two sockets of two cores with two threads each, and a third node that has only memory."""
    root = tmp_path / "root"
    nodes = {"node0/cpulist": "0-1,4-5", "node1/cpulist": "2-3,6-7", "node2/cpulist": ""}
    write(root / "sys/devices/system/node", nodes | {"has_memory": "0-2"})
    for cpu in range(8):
        siblings, socket = f"{cpu % 4},{cpu % 4 + 4}", cpu % 4 // 2
        files = {"thread_siblings_list": siblings, "physical_package_id": socket}
        write(root / f"sys/devices/system/cpu/cpu{cpu}/topology", files)
    homes = {"1a": -1, "3a": 0, "3b": 0, "af": 1}
    write(root / "sys/bus/pci/devices", {f"0000:{b}:00.0/numa_node": n for b, n in homes.items()})
    return root


def test_cores_are_read_within_the_allowed_set(root):
    write(root, {"proc/self/status": "Name:\tpython\nMems_allowed_list:\t1-3"})
    machine = read_machine(gpus=False, root=root, allowed={2, 6, 7})
    assert machine.nodes == (Node(0, 0, ()), Node(1, 1, ((2, 6), (7,))))
    assert machine.memory_nodes == (1, 2)


def test_with_no_sysfs_there_is_one_node(tmp_path):
    machine = read_machine(gpus=False, root=tmp_path, allowed={1, 3})
    assert (machine.nodes, machine.cpu_quota) == ((Node(0, 0, ((1,), (3,))),), None)


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
    ],
)
def test_a_containers_quota(root, files, quota):
    write(root / "sys/fs/cgroup", files)
    assert read_machine(gpus=False, root=root, allowed={0}).cpu_quota == quota


def read_double(lab, root, buses, setup="", **env):
    script = f"""
        {setup}
        import msgspec
        from platoon_like.hardware.reader import read_machine
        machine = read_machine(gpus=True, root=Path("{root}"), allowed=set(range(8)))
        mark("machine", msgspec.to_builtins(machine))
    """
    lab.python(lab.script(script), DOUBLE_BUSES=buses, **env).ends()
    return msgspec.convert(lab.value("machine"), Machine)


def test_over_the_double_gpus_are_matched_by_bus_whatever_their_order(double_lab, root):
    machine = read_double(double_lab, root, "AF,3B,C1,1A,3A,C0,3C")
    assert [gpu.node for gpu in machine.gpus] == [1, 0, None, None, 0, None, None]
    assert machine.gpus[0].uuid == "GPU-afafafaf-afaf-afaf-afaf-afafafafafaf"
    routes = [link.route.value for link in machine.gpus[1].links]
    assert routes == ["SYS", "X", "SYS", "NODE", "NV", "SYS", "PIX"]
    assert machine.link("cuda:1", "cuda:4") == Link(Route.NVLINK, True, 2)
    assert machine.link("cuda:2", "cuda:5") == Link(Route.NVLINK, True, 6)


def test_over_the_double_without_nvml_routes_follow_the_nodes(double_lab, root):
    machine = read_double(double_lab, root, "3A,3B,AF", NO_NVML, DOUBLE_REFUSES="peer")
    links = (Link(Route.WITHIN_NODE, False), Link(Route.BETWEEN_NODES, False))
    assert machine.gpus[0].links[1:] == links


@pytest.mark.parametrize("free", [0, 123_456])
def test_over_the_double_without_nvml_the_driver_gives_the_free_memory(double_lab, free):
    script = f"""
        {NO_NVML}
        import ctypes
        from platoon_like.hardware import driver, reader
        free = reader.free_memory(reader.read_machine(gpus=True), "cuda:1")
        contexts = ctypes.c_int.in_dll(ctypes.CDLL(driver.DRIVER), "double_retained")
        mark("found", [free, contexts.value])
    """
    double_lab.python(double_lab.script(script), DOUBLE_FREE=str(free)).ends()
    assert double_lab.value("found") == [free, 0]


@pytest.mark.slow
def test_over_the_double_a_run_takes_the_nvlink_pair(double_lab):
    double_lab.env["DOUBLE_BUSES"] = "AF,3B,1A,3A"
    double_lab.run("platoon_like.Worker().attach({'w': np.ones(3)})", n=2)
    assert [worker["device"] for worker in double_lab.summary["workers"]] == ["cuda:1", "cuda:3"]


def doctor(lab, *flags, setup=""):
    script = f"""
        {setup}
        from platoon_like.cli import doctor
        from platoon_like import cli
        doctor.MEASURED_BYTES = 4 << 20
        cli.main()
    """
    return lab.python(lab.script(script), "doctor", *flags).ends().out


@pytest.mark.slow
def test_doctor_needs_no_gpu_and_no_cupy(lab):
    report = json.loads(doctor(lab, "--json", setup=NO_CUPY))
    assert (report["gpus"], report["center"]) == ([], "host")
    assert [row["device"] for row in report["workers"]] == ["cpu", "cpu"]
    assert [path["bytes_per_second"] > 0 for path in report["paths"]] == [True, True]
    assert report["free_shared_memory"] > 0 and report["versions"]["numpy"]
    assert "runs use the CPU" in report["notes"][0]


def test_over_the_double_doctor_says_what_to_install(double_lab):
    text = doctor(double_lab, setup=f"{NO_CUPY}; {NO_NVML}")
    assert "platoon_like[cuda12]" in text and "pip install nvidia-ml-py" in text
    assert "0000:1b:00.0" in text and "GB/s" not in text


@pytest.mark.slow
def test_over_the_double_doctor_measures_each_path_and_finds_the_broken_one(double_lab):
    double_lab.env |= {"DOUBLE_BUSES": "3A,3B", "DOUBLE_REFUSES": "writes"}
    lines = [" ".join(line.split()) for line in doctor(double_lab).splitlines()]
    assert {"driver 550.1", "cuda 12.4", "cuda:0 X NV2"} <= set(lines)
    assert sum(line.endswith("GB/s") for line in lines) == 2  # the host's
    for start in (
        "1 cuda:1 cuda:0 peer, NVLink x2 failed: a test pattern that cuda:1 wrote",
        "the center would go in host memory, not on cuda:0",
        "center: host",
    ):
        assert any(line.startswith(start) for line in lines), lines


@pytest.mark.parametrize(("refuses", "major"), [("", 13), ("turing", 12)])
def test_over_the_double_cuda_13_is_not_chosen_for_a_v100(double_lab, refuses, major):
    double_lab.env |= {"DOUBLE_CUDA": "13000", "DOUBLE_REFUSES": refuses}
    assert f"platoon_like[cuda{major}]" in doctor(double_lab, setup=NO_CUPY)


@pytest.mark.parametrize(("capabilities", "major"), [("9.0 7.5", 13), ("10.0 7.0", 12)])
def test_nor_does_the_demo_choose_it(tmp_path, capabilities, major):
    """With stand-ins for nvidia-smi and the installation."""
    (tmp_path / "scripts").mkdir()
    smi = f'[ -z "$1" ] && echo "CUDA Version: 13.0" || printf "%s\\n" {capabilities}'
    for name, body in {"nvidia-smi": smi, "scripts/setup": "echo $2; exit 1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    demo = shutil.copy(ROOT / "scripts/demo", tmp_path / "scripts")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run([demo], env=env, capture_output=True).stdout == b"demo,cuda%d\n" % major
