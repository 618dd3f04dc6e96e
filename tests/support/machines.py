"""Descriptions of machines, for testing placement."""

from msgspec.structs import replace

from platoon_like.hardware.machine import Gpu, Link, Machine, Node, Route


def build(gpu_nodes, link=None, *, nodes=2, cores=16, sockets=2, allowed=None, **facts):
    """With two hyperthreads a core, numbered as Linux does: all first threads, then all second."""

    def node(number):
        firsts = range(number * cores, (number + 1) * cores)
        whole = ((cpu, cpu + nodes * cores) for cpu in firsts)
        parts = (tuple(cpu for cpu in core if allowed is None or cpu in allowed) for core in whole)
        return Node(number, number * sockets // nodes, tuple(filter(None, parts)))

    def pcie(a, b):
        if gpu_nodes[a] != gpu_nodes[b]:
            return Link(Route.BETWEEN_NODES, True)
        return Link(Route.ONE_SWITCH if a // 2 == b // 2 else Route.WITHIN_NODE, True)

    def gpu(a):
        links = (
            Link(Route.SELF, True) if a == b else (link and link(a, b)) or pcie(a, b)
            for b in range(len(gpu_nodes))
        )
        return Gpu("G", f"GPU-{a}", f"0000:{a:02x}:00.0", 10**10, gpu_nodes[a], links=tuple(links))

    gpus = tuple(map(gpu, range(len(gpu_nodes))))
    return Machine(tuple(map(node, range(nodes))), gpus, tuple(range(nodes)), **facts)


def with_gpus(machine, **changes):
    return replace(machine, gpus=tuple(replace(gpu, **changes) for gpu in machine.gpus))


def _nvlink(counts):
    def link(a, b):
        count = counts.get((min(a, b), max(a, b)))
        return count and Link(Route.NVLINK, True, count)

    return link


EIGHT = [0, 0, 0, 0, 1, 1, 1, 1]
TWO_SOCKETS = build(EIGHT)
ONE_APART = build([0, 1, 1, 1])
CUBE_MESH = build(
    EIGHT,
    _nvlink(
        dict.fromkeys([(0, 1), (0, 2), (1, 3), (4, 5), (4, 6), (5, 7), (2, 6), (3, 7)], 1)
        | dict.fromkeys([(0, 3), (1, 2), (2, 3), (4, 7), (5, 6), (6, 7), (0, 4), (1, 5)], 2)
    ),
)
BRIDGED = build([0, 0, 0, 0], _nvlink({(1, 3): 4}))
NVSWITCH = build(EIGHT, lambda a, b: Link(Route.NVLINK, True, 12))
CONSUMER = build([None, None], lambda a, b: Link(Route.HOST_BRIDGE, False), nodes=1, sockets=1)
NO_NODES = build([None, None], lambda a, b: Link(Route.BETWEEN_NODES, True))
SLURM = build([0, 0], allowed={*range(16, 24), *range(48, 56)})
