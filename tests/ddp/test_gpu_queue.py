"""How the ranks would behave on a GPU, shown with doubles. None of this runs on one."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from simulated_ranks import MODULE, run_of
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from platoon_like.ddp import mean
from platoon_like.ddp.agreement import Meter
from platoon_like.ddp.devices import Gpu
from platoon_like.ddp.elastic import Elastic
from platoon_like.ddp.equal import NCCL_BYTES, Equal
from platoon_like.ddp.late.loop import PlainLoop
from platoon_like.ddp.late.stretch import Stretch
from platoon_like.ddp.optimizers import Optimizers
from platoon_like.ddp.peers import wait

CUDA = torch.device("cuda:0")


class Queue:
    """A GPU's queue on a virtual clock. The host runs ahead of it, until it waits for an event."""

    def __init__(self):
        self.host = self.gpu = self.idle = 0.0

    def launch(self, seconds, host_seconds=0.0):
        self.idle += max(self.host - self.gpu, 0)
        self.gpu = max(self.gpu, self.host) + seconds
        self.host += host_seconds

    def record_event(self, event):
        event.at = max(self.gpu, self.host)
        return event

    def event(queue, enable_timing):
        class Event:
            def synchronize(self):
                queue.host = max(queue.host, self.at)

            def elapsed_time(self, later):
                assert later.at <= queue.host, "CUDA refuses an event that is not over"
                return 1000 * (later.at - self.at)

        return Event()


class Alone:
    """Peers whose notes are all like this rank's."""

    def __init__(self, device, machines="aa"):
        self.device, self.machines, self.size = device, list(machines), len(machines)
        self.group = self.own_group = SimpleNamespace(rank=lambda: 0, alltoall_base=self._send)
        self.collective_count = lambda: 0

    def compare(self, note, lag=2):
        yield from wait(lag)
        return [note] * self.size

    def _send(self, received, rows, *_):
        assert received.device == rows.device == CUDA and rows.is_contiguous()
        return mock.Mock()


def train_on_a_virtual_gpu(link, free_bytes=2**34):
    """A step computes for 61 ms, and the host takes 6.5 ms to launch it."""
    queue = Queue()
    cuda = {"Stream": mock.Mock(), "Event": queue.event, "current_stream": lambda _: queue}
    with mock.patch.multiple(torch.cuda, mem_get_info=lambda _: (free_bytes, 2**36), **cuda):
        run = run_of(Alone(device := Gpu(CUDA)))
        rule = Equal(run)
        for _ in range(100):
            queue.launch(0.021, host_seconds=0.0025)
            began = device.mark()
            queue.launch(0.040, host_seconds=0.004)
            waiting = device.mark()
            queue.launch(link[rule._bits])
            run.timer.add(began, waiting, device.mark())
            rule.end_step()
    assert queue.idle == 0  # so no measurement has emptied the queue
    return run.status


def test_steps_are_timed_as_the_gpu_takes_them_and_not_as_the_host_launches_them():
    status = train_on_a_virtual_gpu({32: 0.060, 16: 0.032, 8: 0.019})
    assert status.step_seconds == pytest.approx((0.121, 0.080))
    assert "with 8 bits: 1.5 times as fast" in status.verdict()[0]


def test_a_fast_link_stays_with_ddp():
    assert train_on_a_virtual_gpu({32: 0.002}).verdict() == [
        "DDP's all-reduce costs 3% of a step here, so the run stayed with DDP"
    ]


def test_a_way_of_sending_is_left_out_if_there_is_no_room_for_it():
    room = NCCL_BYTES + mean.room_for(1000, 8)
    assert "with 8 bits" in train_on_a_virtual_gpu({32: 0.06, 8: 0.02}, room + 1).verdict()[0]
    assert "a GPU has no room" in train_on_a_virtual_gpu({32: 0.06}, room).verdict()[0]


class NoCrossing(TorchDispatchMode):
    """Fake tensors refuse mixed devices and `item()`, but not a copy, which also waits."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            tensors = [each for each in (*args, result) if isinstance(each, torch.Tensor)]
            assert len({each.device for each in tensors}) == 1, "a copy between host and GPU"
        return result


class WithoutDeviceGuards(TorchFunctionMode):
    """A CPU build cannot select a GPU, as these methods do. So they go to the operators."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        aten = torch.ops.aten
        match getattr(function, "__name__", None):
            case "contiguous" | "copy_" as name:
                return getattr(aten, name)(*args)
            case "__getitem__":
                return self._index(*args)
            case "__setitem__":
                return aten.copy_(self._index(*args[:2]), args[2])
            case "data_ptr":
                return 0
        return function(*args, **kwargs or {})

    def _index(self, tensor, index):
        axis = 0
        for part in index if isinstance(index, tuple) else [index]:
            if part is None:
                tensor = tensor.unsqueeze(axis)
            elif isinstance(part, slice):
                tensor = torch.ops.aten.slice(tensor, axis, part.start, part.stop, part.step or 1)
            else:
                tensor, axis = tensor.select(axis, part), axis - 1
            axis += 1
        return tensor


class FakeGpu:
    """It runs jobs at once. What is downloaded is `figures`, since fake tensors have no values."""

    device, has_thread = CUDA, False

    mark = itertools.count(1.0).__next__

    def seconds(self, began, ended):
        return ended - began

    def start(self, job):
        result = job()
        return SimpleNamespace(wait=lambda: result)

    def share_with_jobs(self, values):
        assert values.device == CUDA

    def download(self, values):
        assert values.device == CUDA
        return lambda: SimpleNamespace(tolist=lambda: [0, True, False])


@contextlib.contextmanager
def fake_cuda():
    with FakeTensorMode(), NoCrossing(), WithoutDeviceGuards(), torch.no_grad():
        yield


def test_the_doubles_do_notice_a_wait_and_a_mix():
    with fake_cuda():
        values = torch.zeros(3, device=CUDA)
        for mistake in (values.cpu, values.sum().item, lambda: values + torch.zeros(3)):
            with pytest.raises((AssertionError, RuntimeError)):
                mistake()


@pytest.mark.parametrize("machines", ["aa", "aaa", "aabb", "aabbcc"])
@pytest.mark.parametrize("bits", [32, 16, 8, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mean_makes_the_host_wait_nowhere_and_mixes_no_devices(machines, bits, dtype):
    peers = Alone(FakeGpu(), machines)
    with fake_cuda():
        values = torch.zeros(700, dtype=dtype, device=CUDA)
        average = mean.Mean(peers.group, machines, peers.device, feedback=True)
        assert average.start(values, bits, [630, 70]).wait() is values


def test_nor_does_measuring_the_agreement():
    with fake_cuda():
        gradients, meter = torch.zeros(700, device=CUDA), Meter()
        bucket = SimpleNamespace(buffer=lambda: gradients, parameters=lambda: gradients.split(300))
        for _ in range(2):
            meter.see_own(bucket)
            meter.see_means()
        assert meter.figures(CUDA).device == CUDA


@pytest.mark.parametrize("bits", [8, 1])
def test_nor_does_an_elastic_step_with_its_reviews(bits):
    run = run_of(peers := Alone(FakeGpu(), "aaa"), sync__rule="auto", cluster__bits=bits)
    with fake_cuda(), mock.patch.object(Optimizers, "obstacle", lambda _: None):
        parameters = [torch.nn.Parameter(torch.zeros(n, 10, device=CUDA)) for n in (7, 64)]
        optimizer = mock.Mock(param_groups=[{"params": parameters, "lr": 0.1}])
        (optimizers := Optimizers(peers, needs_rate_factor=True)).follow(parameters)
        optimizers.knows = lambda _: True
        rule = Elastic(run, [MODULE], parameters, optimizers, "a test", False, None)
        for _ in range(12):
            with rule.forward(MODULE, trains=True):
                pass
            with rule.backward(accumulates=True):
                rule.begin_averaging()
                for parameter in parameters:
                    parameter.grad = torch.ones_like(parameter)
            rule.await_mean()
            run.timer.add(*(peers.device.mark() for _ in range(3)))
            assert rule.end_step() is rule
            with rule.optimizer_step(optimizer):
                pass
    assert run.status.exchanges >= 6


def test_nor_does_a_late_step_except_for_figures_that_it_has_asked_for_earlier():
    (peers := Alone(FakeGpu(), "aaa")).device.upload = lambda values: torch.zeros(3, device=CUDA)
    figures = SimpleNamespace(item=lambda: False)
    peers.device.download = lambda values: lambda: figures
    with fake_cuda():
        parameters = [torch.nn.Parameter(torch.zeros(n, 10, device=CUDA)) for n in (7, 64)]
        optimizer = torch.optim.AdamW(parameters)
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
            moments = {key: torch.ones_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": 50, **moments}
        stretch = Stretch(loop := PlainLoop(parameters, peers.device), peers, 8)
        lateness = []
        for _ in range(3):
            loop.after_optimizer(optimizer)
            for _ in range(2):
                with stretch.forward():
                    pass
                loop.before_backward()
            figures.tolist = lambda: [1, 1, 0, 0]  # the norms of a plain step
            fault = loop.fault()
            figures.tolist = lambda: [1, 0, 0, 0]  # the flags of ranks that are all late
            lateness.append(stretch.hand_over(fault))
            loop.begin_step()
    assert lateness == [False, True, True]
