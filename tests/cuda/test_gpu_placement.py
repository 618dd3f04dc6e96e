"""Placement on real GPUs, checked against nvidia-smi, CuPy and sysfs."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from scenarios import ON_GPU

from platoon_like.hardware import driver, nvml
from platoon_like.hardware.machine import bus_id, parse_ranges
from platoon_like.hardware.reader import read_machine

pytestmark = pytest.mark.gpu

WHERE = """
    worker = platoon_like.Worker()
    worker.attach({"w": put(np.ones(3))})
    bus = cupy.cuda.runtime.deviceGetPCIBusId(cupy.cuda.runtime.getDevice())
    mark(f"where-{worker.rank}", [bus, sorted(os.sched_getaffinity(0))])
"""


def test_the_gpus_are_those_that_nvidia_smi_lists():
    listing = subprocess.check_output(["nvidia-smi", "-L"], text=True)
    assert all(gpu.uuid in listing for gpu in read_machine(gpus=True).gpus), listing


def test_nvml_knows_each_gpu_and_route():
    pytest.importorskip("pynvml")
    gpus = read_machine(gpus=True).gpus
    assert all(0 < nvml.free_memory(gpu) <= gpu.memory for gpu in gpus)
    buses = len({gpu.bus for gpu in gpus})
    assert len(nvml.routes(gpus)) == buses * (buses - 1)


def test_the_driver_gives_each_gpus_free_memory():
    gpus = read_machine(gpus=True).gpus
    assert all(0 < driver.free_memory(index) < gpu.memory for index, gpu in enumerate(gpus))


def test_each_worker_runs_near_its_gpu(gpu_lab):
    gpu_lab.run((ON_GPU, WHERE), n=None)
    places = [gpu_lab.value(f"where-{rank}") for rank in range(gpu_lab.gpus)]
    assert [bus_id(bus) for bus, _ in places] == [g.bus for g in read_machine(gpus=True).gpus]
    for bus, cpus in places:
        local = Path(f"/sys/bus/pci/devices/{bus_id(bus)}/local_cpulist")
        near = parse_ranges(local.read_text()) & os.sched_getaffinity(0) if local.exists() else ()
        if len(near) >= 2 * gpu_lab.gpus:
            assert set(cpus) <= near
    assert [event["problem"] for event in gpu_lab.events("proof")] == [None] * gpu_lab.gpus


def test_a_uuid_selects_its_gpu(gpu_lab):
    last = read_machine(gpus=True).gpus[-1]
    gpu_lab.env["CUDA_VISIBLE_DEVICES"] = last.uuid
    gpu_lab.run((ON_GPU, WHERE), n=None)
    assert [worker["device"] for worker in gpu_lab.summary["workers"]] == ["cuda:0"]
    assert bus_id(gpu_lab.value("where-0")[0]) == last.bus


def test_doctor_measures_the_paths_that_a_run_would_take(gpu_lab):
    report = json.loads(gpu_lab.cli("doctor", "--json").ends().out)
    taken = [path for path in report["paths"] if path["center"] == report["center"]]
    assert len(taken) == gpu_lab.gpus
    assert all(path["bytes_per_second"] for path in taken), report
