"""What a worker notices of a PyTorch script: tensors that move, and its own streams and graphs."""

import pytest
import torch
from torch import nn

from platoon_like.worker.adapters.torch import streams
from platoon_like.worker.adapters.torch.module import ModuleModel

CHANGES = {
    "data": lambda layer: setattr(layer.weight, "data", layer.weight.data.clone()),
    "replaced": lambda layer: setattr(layer, "bias", nn.Parameter(layer.bias.data)),
    "added": lambda layer: layer.register_buffer("new", torch.zeros(1)),
    "deleted": lambda layer: delattr(layer, "bias"),
    "layer": lambda layer: layer.add_module("inner", nn.ReLU()),
}
STEPS = 12  # within which a model of 1,000 tensors has been seen whole


@pytest.fixture
def large():
    model = ModuleModel(nn.Sequential(*(nn.Linear(1, 1) for _ in range(500))), [], (), [])
    model.survey()
    assert not model.moved()
    return model


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_one_layer_is_found_by_a_whole_look_and_by_one_of_the_quick_ones(large, change):
    change(large.user_model[317])
    assert not all(quick := [large._moves.found(1) for _ in range(STEPS)]) and any(quick)
    assert large.moved(STEPS) and large.moved()


def test_a_move_of_the_whole_model_and_one_that_repeats_are_found_at_once(large):
    large.user_model.double()
    assert all(large._moves.found(1) for _ in range(STEPS))
    for _ in range(STEPS):
        assert large.moved(1)
        large.survey()
        CHANGES["data"](large.user_model[317])


def test_a_round_averages_a_tensor_that_has_only_just_moved(sim):
    means = []

    def script(worker, _):
        worker.attach(model := nn.Sequential(*(nn.Linear(1, 1) for _ in range(500))))
        worker.step()
        model[317].weight.data = torch.full((1, 1), 2.0 * worker.rank)
        worker.step()
        means.append(model[317].weight.item())
        worker.finish()

    sim.script, sim.pytorch = script, True
    sim.start(2, sync__rule="local-sgd", sync__tau=1).end()
    assert means == [1.0, 1.0]


@pytest.fixture
def cuda(monkeypatch):
    """Stand-ins for PyTorch's classes, which its CPU build cannot make."""

    class Stream:
        def __new__(cls, stream_id=7):
            made = object.__new__(cls)
            made.stream_id = made.cuda_stream = stream_id
            return made

    class CUDAGraph:
        def capture_begin(self):
            self.captured = True

    for kind in (Stream, CUDAGraph):
        monkeypatch.setattr(streams, kind.__name__, kind)
    monkeypatch.setattr(streams, "GRAPHS", (CUDAGraph,))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream(stream_id=0))
    streams.watch.cache_clear()
    yield streams
    streams.watch.cache_clear()


@pytest.mark.parametrize("is_early", [False, True])
def test_one_stream_is_waited_for_unless_the_script_has_made_another(cuda, is_early):
    early = [cuda.Stream() for _ in range(is_early)]
    assert cuda.only("cuda:0") == (None if early else 0)
    cuda.Stream()
    assert cuda.only("cuda:0") is None


def test_a_graph_is_noticed_on_any_stream_and_whenever_it_was_made(cuda):
    watch, order = cuda.watch(), []
    assert not watch.has_graphs
    graph = cuda.CUDAGraph()
    watch.before_a_capture.append(lambda: order.append(hasattr(graph, "captured")))
    graph.capture_begin()
    assert (order, graph.captured, watch.has_graphs) == ([False], True, True)
    assert cuda.Watch().has_graphs
