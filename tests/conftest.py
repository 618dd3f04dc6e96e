import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import settings
from lab import TIMEOUT, Lab
from simulation import Simulation

from platoon_like import Error, Worker
from platoon_like.center import native
from platoon_like.cli.commands import app
from platoon_like.hardware import driver

DOUBLES = Path(__file__).with_name("doubles")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that start processes are slow, apart from the few that are marked `smoke`."""
    for item in items:
        names = set(item.fixturenames)
        starts_processes = {"lab", "cuda_lab"} & names and "join" not in names
        if starts_processes and not item.get_closest_marker("smoke"):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.gpu_count():
        pytest.skip("no GPU")


@pytest.fixture
def lab(tmp_path):
    """Every test that uses it also checks that no process, segment or socket is left."""
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def sim(tmp_path):
    with contextlib.closing(Simulation(tmp_path / "run")) as simulation:
        yield simulation


@pytest.fixture(scope="session")
def double_env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("double")
    build = ["c++", "-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-shared"]
    build += ["-fPIC", f"-I{Path(native.__file__).parent}"]
    for source, library in (
        ("driver.cpp", "libcuda.so.1"),
        ("nvml.cpp", "libnvidia-ml.so.1"),
        ("kernel_on_cpu.cpp", "kernel.so"),
    ):
        subprocess.run([*build, DOUBLES / source, "-o", folder / library], check=True)
    return {
        "PYTHONPATH": os.pathsep.join([str(DOUBLES), *os.environ.get("PYTHONPATH", "").split()]),
        "LD_LIBRARY_PATH": str(folder),
        "DOUBLE_KERNEL": str(folder / "kernel.so"),
    }


@pytest.fixture
def double_lab(lab, double_env):
    """A lab whose commands see two imaginary GPUs, through the CuPy double."""
    lab.env |= double_env
    lab.gpus = 2
    return lab


@pytest.fixture
def gpu_lab(lab):
    lab.env = {k: v for k, v in lab.env.items() if k != "CUDA_VISIBLE_DEVICES"} | os.environ
    lab.env["TMPDIR"] = str(lab.folder)
    lab.gpus = driver.gpu_count()
    return lab


@pytest.fixture(params=["double", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda_lab(request):
    return request.getfixturevalue(f"{request.param}_lab")


@pytest.fixture
def join(lab, monkeypatch):
    """Start a controller in a thread, and make this process its one worker."""
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)
    with contextlib.ExitStack() as held:

        def join(*flags):
            command = ["controller", f"--run-dir={lab.dir}", "-n1", *map(str, flags)]
            controller = threading.Thread(target=lambda: app(command, standalone_mode=False))
            controller.start()
            held.callback(controller.join, TIMEOUT)
            monkeypatch.setenv("PLATOON_LIKE_RUN", str(lab.dir))
            monkeypatch.setenv("OMP_NUM_THREADS", "1")  # or the worker sets it, for good
            monkeypatch.setattr(sys, "excepthook", sys.excepthook)
            worker = Worker()
            held.callback(worker.__exit__, None, Error("the test is over"), None)
            return worker

        yield join
