"""Network namespaces for machines, and the virtual switch between them."""

import contextlib
import subprocess
import sys
from pathlib import Path

from trials import Link

DEVICE = "cable"
RELAY = str(Path(__file__).with_name("relay.py"))


def address_of(machine: int) -> str:
    return f"10.0.0.{machine + 1}"


def bytes_carried() -> int:
    """Both ways, over the cable of the machine that this process is on."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    counts = next(line for line in lines if DEVICE in line).partition(":")[2].split()
    return int(counts[0]) + int(counts[8])


class Network(contextlib.ExitStack):
    """Traffic within a namespace goes by its loopback device, and is neither slowed nor counted."""

    def __init__(self, machines: int, link: Link) -> None:
        super().__init__()
        self._switch = self._hold("unshare", "--map-root-user", "--net")
        inside = _entering(self._switch)
        self._holders = [self._hold(*inside, "unshare", "--net") for _ in range(machines)]
        ports = [f"port{machine}" for machine in range(machines)]
        if link.delay_ms:
            self._start(*inside, sys.executable, RELAY, str(link.delay_ms), *ports)
        else:
            _run(self._switch, "ip link add name switch up type bridge")
        for machine, (port, holder) in enumerate(zip(ports, self._holders, strict=True)):
            if link.delay_ms:  # with large packets, so that the relay takes little time
                _run(self._switch, f"ip link set dev {port} mtu 9000 netns {holder} name {DEVICE}")
            else:
                cable = f"type veth peer name {DEVICE} netns {holder}"
                _run(self._switch, f"ip link add name {port} up master switch {cable}")
            _run(holder, f"ip address add {address_of(machine)}/24 dev {DEVICE}")
            for device in ("lo", DEVICE):
                _run(holder, f"ip link set dev {device} up")
            if link.mbit:
                bucket = f"tbf rate {link.mbit}mbit burst 16k latency 1s"
                _run(holder, f"tc qdisc add dev {DEVICE} root {bucket}")

    def entering(self, machine: int) -> list[str]:
        """What comes before a command that is to run there."""
        return _entering(self._holders[machine])

    def _hold(self, *command: str) -> int:
        """A namespace lasts while a process is in it."""
        return self._start(*command, "sh", "-c", "echo; cat")

    def _start(self, *command: str) -> int:
        """It prints a line when it is ready, and lasts until its input is closed."""
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not (process.stdout and self.enter_context(process) and process.stdout.readline()):
            raise SystemExit("this system allows no network namespaces, or no /dev/net/tun")
        return process.pid


def _entering(pid: int) -> list[str]:
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _run(pid: int, command: str) -> None:
    subprocess.run([*_entering(pid), *command.split()], check=True)
