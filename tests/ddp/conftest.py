import socket
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")


class Commands:
    """Both commands, for a script in `scripts/` and the cases that it is to run."""

    def __init__(self, lab):
        self.lab = lab
        self._flags = ["--standalone", "--local-addr=127.0.0.1", "--monitor-interval=0.1"]
        self._flags += ["--nproc-per-node", 2]
        lab.env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def theirs(self, script, *cases):
        return self.lab.plain_torchrun(*self._flags, SCRIPTS / script, *cases)

    def ours(self, script, *cases, flags=()):
        own = ["--run-dir", self.lab.dir, *flags]
        return self.lab.cli("torchrun", *self._flags, *own, SCRIPTS / script, *cases)

    def executed(self, *command, flags=()):
        return self.lab.cli("exec", "--run-dir", self.lab.dir, *flags, "--", *command)

    def on_machines(self, ranks, script, *cases, flags=()):
        """An agent for each, with that many `ranks`. They are given the same directory."""
        common = [*_flags_for_machines(len(ranks)), "--run-dir", self.lab.dir, *flags]
        common += [SCRIPTS / script, *cases]
        return [
            self.lab.cli("torchrun", f"--node-rank={node}", f"--nproc-per-node={own}", *common)
            for node, own in enumerate(ranks)
        ]

    def plain_and_ours(self, script, *cases, flags=()):
        """Two machines of one rank, of which the first runs PyTorch's own torchrun."""
        common = [*_flags_for_machines(2), "--nproc-per-node=1", SCRIPTS / script, *cases]
        own = ["--run-dir", self.lab.dir, *flags]
        theirs = self.lab.plain_torchrun("--node-rank=0", *common)
        return theirs, self.lab.cli("torchrun", "--node-rank=1", *own, *common)


def _flags_for_machines(machines):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return f"--nnodes={machines} --master-addr=127.0.0.1 --master-port={port}".split()


@pytest.fixture
def commands(lab):
    return Commands(lab)


@pytest.fixture
def gpu_commands(gpu_lab):
    gpu_lab.env["ON_GPU"] = "1"
    return Commands(gpu_lab)
