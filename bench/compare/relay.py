"""A switch that delays every packet, since many kernels lack netem. It takes MS PORT..."""

import collections
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, TUN_WITH_NO_HEADER = 0x400454CA, 0x1001
IPV4, DESTINATION_END = 4, 19  # the last byte of that address, which counts the machines from 1


def open_port(name: str) -> int:
    port = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(port, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITH_NO_HEADER))
    return port


delay, ports = float(sys.argv[1]) / 1000, list(map(open_port, sys.argv[2:]))
queue = collections.deque[tuple[float, bytes]]()
print(flush=True)
while True:
    wait = max(queue[0][0] - time.monotonic(), 0) if queue else None
    if 0 in (ready := select.select([0, *ports], [], [], wait)[0]):
        break
    queue.extend((time.monotonic() + delay, os.read(port, 1 << 16)) for port in ready)
    while queue and queue[0][0] <= time.monotonic():
        if (packet := queue.popleft()[1])[0] >> 4 == IPV4:
            os.write(ports[packet[DESTINATION_END] - 1], packet)
