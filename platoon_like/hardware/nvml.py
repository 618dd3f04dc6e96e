"""What NVML adds: the routes between GPUs, and their free memory. A run works without it.

NVML ignores CUDA_VISIBLE_DEVICES and has an order of its own, so it is never given an index.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any, Concatenate, ParamSpec, TypeVar

from platoon_like.hardware.machine import Gpu, Route, bus_id

_ANCESTORS = {  # by nvmlGpuTopologyLevel_t
    0: Route.ONE_SWITCH,  # two GPUs on one board
    10: Route.ONE_SWITCH,
    20: Route.SWITCHES,
    30: Route.HOST_BRIDGE,
    40: Route.WITHIN_NODE,
    50: Route.BETWEEN_NODES,
}

Routes = dict[tuple[str, str], tuple[Route, int]]
P = ParamSpec("P")
T = TypeVar("T")


def _asking(question: Callable[Concatenate[Any, P], T]) -> Callable[P, T | None]:
    """Wrap a function so that it gets pynvml first, and returns None if NVML cannot answer."""

    def ask(*arguments: P.args, **keywords: P.kwargs) -> T | None:
        with contextlib.suppress(ImportError):
            import pynvml

            with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as session:
                pynvml.nvmlInit()
                session.callback(pynvml.nvmlShutdown)
                return question(pynvml, *arguments, **keywords)
        return None

    return ask


@_asking
def routes(nvml: Any, gpus: Sequence[Gpu]) -> Routes:
    """The route and the number of NVLinks, for those pairs of bus ids that NVML knows."""
    found: Routes = {}
    handles = {gpu.bus: nvml.nvmlDeviceGetHandleByPciBusId(gpu.bus) for gpu in gpus}
    ends = {bus: _nvlink_ends(nvml, handle) for bus, handle in handles.items()}
    for bus, other in permutations(handles, 2):
        pair = handles[bus], handles[other]
        with contextlib.suppress(nvml.NVMLError, KeyError):
            found[bus, other] = _ANCESTORS[nvml.nvmlDeviceGetTopologyCommonAncestor(*pair)], 0
        with contextlib.suppress(nvml.NVMLError):
            status = nvml.nvmlDeviceGetP2PStatus(*pair, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
            if status == nvml.NVML_P2P_STATUS_OK:
                # If no NVLink leads straight to the other GPU, all reach it through switches.
                found[bus, other] = Route.NVLINK, ends[bus][other] or ends[bus].total()
    return found


@_asking
def free_memory(nvml: Any, gpu: Gpu) -> int:
    return int(nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)).free)


@_asking
def driver_version(nvml: Any) -> str:
    return str(nvml.nvmlSystemGetDriverVersion())


def _nvlink_ends(nvml: Any, handle: Any) -> Counter[str | None]:
    """How many live NVLinks lead to each bus id. A switch may have none."""
    ends = Counter[str | None]()
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(nvml.NVMLError):
            if nvml.nvmlDeviceGetNvLinkState(handle, link):
                end = None
                with contextlib.suppress(nvml.NVMLError, ValueError):
                    end = bus_id(nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId)
                ends[end] += 1
    return ends
