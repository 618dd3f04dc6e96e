"""Real commands and scripts in a folder of their own, and a search for what they leave behind."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from platoon_like import Client

ROOT = Path(__file__).parents[2]
PLAIN_RANKS = Path(__file__).with_name("plain_ranks")
TIMEOUT = 120

PRELUDE = '''
import atexit, gc
gc.set_threshold(100_000)  # or collections take much of a large import's time
atexit.register(gc.freeze)  # and of the exit's
import json, os, signal, sys, time, traceback
from pathlib import Path
import numpy as np
import platoon_like

def note_assertion(kind, error, trace):
    """The run may restart this worker and finish well, and the test must still fail."""
    if kind is AssertionError:
        note = Path(os.environ["LAB"], f"{os.getpid()}.assertion")
        note.write_text("".join(traceback.format_exception(error)))
    sys.__excepthook__(kind, error, trace)

sys.excepthook = note_assertion

def mark(name, value=None):
    """Leave a value for the test or for another worker."""
    part = Path(f"{os.urandom(8).hex()}.part")  # another process may leave the same mark
    part.write_text(json.dumps(value, default=lambda a: a.tolist()))
    part.rename(f"{name}.json")

def marked(name):
    return Path(f"{name}.json").exists()

def wait(name):
    while not marked(name):
        time.sleep(0.005)
    return json.loads(Path(f"{name}.json").read_text())

def barrier(name):
    mark(f"{name}-{worker.rank}")
    for rank in range(worker.size):
        wait(f"{name}-{rank}")

'''


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def records(path):
    """Of a JSON Lines file, without one that is still being written."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


def notes(lab, name):
    """The lines that scripts have added to NAME.jsonl."""
    path = lab.folder / f"{name}.jsonl"
    return records(path) if path.exists() else []


class Process(subprocess.Popen):
    def __init__(self, command, folder, env, number):
        self._files = [folder / f"{number}.out", folder / f"{number}.err"]
        with self._files[0].open("wb") as out, self._files[1].open("wb") as err:
            super().__init__(command, cwd=folder, env=env, stdout=out, stderr=err)

    @property
    def out(self):
        return self._files[0].read_text(errors="replace")

    @property
    def err(self):
        return self._files[1].read_text(errors="replace")

    def ends(self, status=0):
        assert self.wait(TIMEOUT) == status, self.out + self.err
        return self

    def refuses(self, status, *words):
        """It ends with one clear message."""
        self.ends(status)
        assert "Traceback" not in self.out + self.err, self.err
        for word in words:
            assert word in self.err, self.err
        return self


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.dir = folder / "run"
        self.client = Client(self.dir)
        self.env = {
            **os.environ,
            "LAB": str(folder),
            "CUDA_VISIBLE_DEVICES": "",
            "TMPDIR": str(folder),
            "OPENBLAS_THREAD_TIMEOUT": "4",  # or idle threads spin for a third of each start
        }
        self._started = []

    def script(self, *parts, name="train.py"):
        (self.folder / name).write_text(PRELUDE + "\n".join(map(textwrap.dedent, parts)))
        return name

    def python(self, *arguments, **env):
        command = [sys.executable, *map(str, arguments)]
        self._started.append(Process(command, self.folder, self.env | env, len(self._started)))
        return self._started[-1]

    def cli(self, *arguments):
        return self.python("-m", "platoon_like", *arguments)

    def plain_torchrun(self, *arguments):
        """PyTorch's own."""
        path = os.pathsep.join(filter(None, [self.env.get("PYTHONPATH"), str(PLAIN_RANKS)]))
        return self.python("-m", "torch.distributed.run", *arguments, PYTHONPATH=path)

    def launch(self, body, *flags, n=2, **settings):
        """Settings are written like `stop__epochs=3`."""
        sets = [f"--set={k.replace('__', '.')}={json.dumps(v)}" for k, v in settings.items()]
        count = ["-n", n] if n else []
        script = self.script(*body) if isinstance(body, tuple) else self.script(body)
        return self.cli("run", script, "--run-dir", self.dir, *count, *sets, *flags)

    def run(self, body, *flags, **settings):
        return self.launch(body, *flags, **settings).ends()

    def controller(self, *flags):
        return self.cli("controller", "--run-dir", self.dir, *flags)

    def worker(self, script, *arguments, **env):
        return self.python(script, *arguments, PLATOON_LIKE_RUN=str(self.dir), **env)

    def mark(self, name):
        (part := self.folder / f"{name}.part").write_text("null")
        part.rename(self.folder / f"{name}.json")  # or a script may read it empty

    def value(self, name):
        path = self.folder / f"{name}.json"
        until(path.exists)
        return json.loads(path.read_text())

    def training(self, workers):
        """Wait until that many workers have taken a step, and return the status."""

        def stepping():
            status = self.client.status()
            assert status["state"] in ("starting", "running"), status
            return sum(w["steps"] > 0 for w in status["workers"]) >= workers and status

        until((self.dir / "summary.json").exists)
        return until(stepping)

    @property
    def summary(self):
        return json.loads((self.dir / "summary.json").read_text())

    def events(self, kind):
        return [event for event in records(self.dir / "events.jsonl") if event["event"] == kind]

    def processes(self):
        """Every live process that descends from this lab's commands."""
        marker, found = f"LAB={self.folder}".encode(), []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if marker in path.read_bytes().split(b"\0"):
                    found.append(int(path.parent.name))
        return found

    def leftovers(self):
        if found := self.processes() + list(self.folder.glob("platoon-like-alone-*")):
            return found  # and folders may yet vanish under the search below
        for log in self.folder.rglob("events.jsonl"):
            for pid in re.findall(r'"start","time":[\d.]+,"pid":(\d+)', log.read_text()):
                name = f"platoon-like-{pid}-*"
                found += [*Path("/dev/shm").glob(name), *Path("/tmp").glob(name)]
        return found

    def close(self):
        deadline = time.monotonic() + 10
        while (left := self.leftovers()) and time.monotonic() < deadline:
            time.sleep(0.02)
        for pid in self.processes():
            os.kill(pid, signal.SIGTERM)
        for process in self._started:
            process.wait(TIMEOUT)
        assert not left, "left behind"
        failed = [path.read_text() for path in self.folder.glob("*.assertion")]
        assert not failed, "\n".join(failed)
