"""DOUBLE_REFUSES lists what this imaginary machine cannot do: ipc, peer, register, launch.

It may also list what goes wrong between two GPUs, with no error: reads, writes, hang, crash; and
"large", for allocations above 8 MiB.

Each context that a process makes leaves a file, context-PID-GPU, in the test's folder.
"""

import collections
import ctypes
import mmap
import os
import signal
import threading
import types
from pathlib import Path

memcpyDefault = 4
done = device_waits = 0
events = [None]  # how much of the queue each waits for
queue = collections.deque()
pinned, peers = {}, set()

_allocations, _aliases = {}, {}
_thread = threading.local()
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class CUDARuntimeError(RuntimeError):
    pass


def refuses(what):
    return what in os.environ.get("DOUBLE_REFUSES", "")


def _protect(access):
    for address, (mapping, _) in _allocations.items():
        assert _mprotect(address, len(mapping), access) == 0


def map_device_memory(fd, flags=mmap.MAP_SHARED):
    mapping = mmap.mmap(fd, 0, flags)
    if refuses("large") and len(mapping) > 8 << 20:
        raise CUDARuntimeError("cudaErrorMemoryAllocation")
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    _allocations[address] = (mapping, fd)
    _protect(0)
    return address


def alias(address):
    """Where host code may reach the same memory."""
    for begin, (mapping, fd) in _allocations.items():
        if begin <= address < begin + len(mapping):
            second = _aliases[begin] = _aliases.get(begin) or mmap.mmap(fd, 0)
            return ctypes.addressof(ctypes.c_char.from_buffer(second)) + address - begin
    return address


def visible(begin, end):
    sizes = pinned | {address: len(m) for address, (m, _) in _allocations.items()}
    return any(address <= begin and end <= address + size for address, size in sizes.items())


def run_until(position):
    global done
    _protect(mmap.PROT_READ | mmap.PROT_WRITE)
    while done < position:
        done += 1
        queue.popleft()()
    _protect(0)


def drain():
    run_until(done + len(queue))


def getDevice():
    """As in CUDA, every new thread begins on GPU 0."""
    return getattr(_thread, "device", 0)


def use_context():
    Path(os.environ["LAB"], f"context-{os.getpid()}-{getDevice()}").touch()


def setDevice(index):
    _thread.device = index
    use_context()


def deviceSynchronize():
    global device_waits
    use_context()
    device_waits += 1
    drain()


def streamSynchronize(stream):
    use_context()
    drain()


def deviceEnablePeerAccess(index):
    if refuses("peer"):
        raise CUDARuntimeError("cudaErrorPeerAccessUnsupported")
    if (getDevice(), index) in peers:
        raise CUDARuntimeError("cudaErrorPeerAccessAlreadyEnabled")
    peers.add((getDevice(), index))


def eventRecord(event, stream):
    events[event] = done + len(queue)


def memcpyAsync(destination, source, size, kind, stream):
    queue.append(lambda: ctypes.memmove(destination, source, size))


def ipcGetMemHandle(address):
    mapping, fd = _allocations[address]
    if refuses("ipc") or len(mapping) % (2 << 20):
        raise CUDARuntimeError("cudaErrorNotSupported")
    return f"{os.getpid()} {fd} {getDevice()}".encode().ljust(64)


def ipcOpenMemHandle(handle):
    use_context()
    pid, fd, owner = map(int, handle.split())
    if type(handle) is not bytes or pid == os.getpid():
        raise CUDARuntimeError("cudaErrorDeviceUninitialized")
    fd = os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR)
    return map_device_memory(fd) if owner == getDevice() else _map_peer_memory(fd)


def _map_peer_memory(fd):
    if refuses("peer"):
        raise CUDARuntimeError("cudaErrorPeerAccessUnsupported")
    if refuses("hang"):
        signal.pause()
    if refuses("crash"):
        signal.raise_signal(signal.SIGKILL)
    if refuses("reads"):
        os.pwrite(fd, b"junk", 3 << 20)
    return map_device_memory(fd, mmap.MAP_PRIVATE if refuses("writes") else mmap.MAP_SHARED)


def ipcCloseMemHandle(address):
    use_context()
    drain()
    _allocations.pop(address)[0].close()


def hostRegister(address, size, flags):
    use_context()
    if refuses("register") or address % mmap.PAGESIZE or address in pinned:
        raise CUDARuntimeError("cudaErrorInvalidValue")
    pinned[address] = size


def hostUnregister(address):
    use_context()
    drain()
    del pinned[address]


def pointerGetAttributes(address):
    return types.SimpleNamespace(devicePointer=address if address in pinned else 0)
