"""`ox.benchmark`. A clock that the models advance sets the times."""

import copy
import json
import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch, Data, HeteroData

import oversquash_ext as ox
from oversquash_ext._common import measure
from oversquash_ext._tools.benchmark.agreement import _compare

NODES, WIDTH = 12, 4
quickly = partial(ox.benchmark, turns=1, turn_seconds=0)


@pytest.fixture
def graph():
    """Two graphs."""
    edges = torch.randint(NODES // 2, (2, 20))
    edge_index = torch.cat([edges, edges + NODES // 2], 1)
    return Data(torch.randn(NODES, WIDTH), edge_index, batch=torch.arange(NODES) * 2 // NODES)


class Net(nn.Module):
    """Its `forward` takes no batch."""

    def __init__(self, width=WIDTH, pack=lambda out: out):
        super().__init__()
        self.first, self.norm = pyg.GCNConv(width, WIDTH), nn.BatchNorm1d(WIDTH)
        self.last, self.pack = pyg.GATConv(width, WIDTH), pack

    def forward(self, x, edge_index):
        return self.pack(self.last(self.norm(self.first(x, edge_index)), edge_index))


class Restless(Net):
    """Changes its input, draws from every generator, and reaches itself through a closure."""

    def __init__(self):
        super().__init__()
        self.lock, self.scale, self.calls = threading.Lock(), nn.Parameter(torch.ones(())), 0
        self.scaled = lambda x: setattr(self, "calls", self.calls + 1) or x * self.scale

    def forward(self, data):
        data.x *= 1 + random.random() + numpy.random.rand()
        data.edge_index += 1
        x = torch.cat([data.x[:1], nn.functional.dropout(data.x, 0.3, self.training)])
        data.x = super().forward(self.scaled(x), data.edge_index)[:, :2]
        return data


def state_of(model, data):
    grads = [None if own.grad is None else own.grad.clone() for own in model.parameters()]
    streams = torch.get_rng_state(), random.getstate()[1], numpy.random.get_state()[1:3]
    modes = [module.training for module in model.modules()]
    return copy.deepcopy([model.state_dict(), grads, data.to_dict(), streams, modes, model.calls])


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_of_the_users_changes(graph, is_changed, backward):
    model = ox.accelerate(Restless()) if is_changed else Restless()
    model(graph.clone()).x.square().sum().backward()
    before, text = state_of(model, graph), repr(model)
    assert quickly(model, graph, backward=backward, turns=3).agrees
    torch.testing.assert_close(state_of(model, graph), before, rtol=0, atol=0)
    assert repr(model) == text


def test_nothing_changes_when_the_change_fails(graph):
    def failing(model):
        raise KeyError(torch.rand(()))

    model = Restless()
    model(graph.clone()).x.sum().backward()
    before = state_of(model, graph)
    with pytest.raises(KeyError):
        quickly(model, graph, change=failing)
    torch.testing.assert_close(state_of(model, graph), before, rtol=0, atol=0)


class Paced(nn.Linear):
    def __init__(self, tick):
        super().__init__(WIDTH, WIDTH)
        self.tick, self.letter, self.seconds, self.scratch = tick, "b", [3, 4, 5], 10**6

    def forward(self, x):
        self.seconds.append(self.seconds.pop(0))
        self.tick(self.letter, self.seconds[0] / 1000)
        torch.empty(self.scratch, dtype=torch.uint8)
        return super().forward(x)


@pytest.mark.parametrize(
    ("seconds", "ratio", "verdict"),
    [(2, 2, "2.00 times faster."), (8, 0.5, "2.00 times slower."), (3.9, 4 / 3.9, "the spread.")],
)
def test_the_figures(monkeypatch, seconds, ratio, verdict):
    clock = SimpleNamespace(now=0.0, calls="")

    def tick(letter, seconds):
        clock.now, clock.calls = clock.now + seconds, clock.calls + letter

    def change(model):
        model.letter, model.seconds, model.scratch = "a", [seconds], 3 * 10**6

    monkeypatch.setattr(measure, "one_turn", partial(measure.one_turn, clock=lambda: clock.now))
    result = quickly(Paced(tick), torch.ones(1, WIDTH), change=change, turns=3, turn_seconds=0.011)
    calls = int(11 // seconds) + 1
    assert 3 * ("bbb" + calls * "a") in clock.calls
    found = json.loads(json.dumps(result.to_dict()))
    assert found["ratio"] == pytest.approx(ratio)
    assert found["before"]["median_seconds"] == pytest.approx(0.004)
    assert found["before"]["quartile_seconds"] == pytest.approx([0.003, 0.005])
    assert (found["before"]["calls"], found["after"]["calls"]) == (9, 3 * calls)
    assert (found["before"]["peak_bytes"], found["after"]["peak_bytes"]) == (10**6, 3 * 10**6)
    _, _, before, _, speed, agreement = str(result).splitlines()
    assert " ".join(before.split()) == "before 4.00 3.00 to 5.00 9 1.00"
    assert speed.endswith(verdict)
    assert agreement.startswith("Results agree")


def test_each_call_waits_for_its_device(monkeypatch):
    events = []
    waiter = SimpleNamespace(synchronize=lambda device: events.append("wait"))
    monkeypatch.setattr(torch, "get_device_module", lambda device: waiter)
    clock = partial(measure.one_turn, clock=lambda: events.append("clock") or 0)
    monkeypatch.setattr(measure, "one_turn", clock)
    work, prepare = ({"a": partial(events.append, name)} for name in ("work", "prepare"))
    measure.take_turns(work, torch.device("cuda"), 1, 0, prepare)
    assert "prepare wait clock work wait clock" in " ".join(events)


def seen_by(model):
    """For each call of a copy: its last layer's kind, and whether it had gradients."""
    seen = set()

    def note(layer, args):
        seen.add((repr(layer).partition("(")[0], torch.is_grad_enabled()))

    model.last.register_forward_pre_hook(note)
    return seen


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("change", [ox.accelerate, ox.fully_adjacent])
def test_the_two_sides(graph, device, change, is_changed):
    graph, model = graph.to(device), Net().to(device)
    seen, title = seen_by(model), repr(change(Net()).last).partition("(")[0]
    options = {} if is_changed else {"change": change}
    model = change(model) if is_changed else model
    with torch.inference_mode():
        result = quickly(model, graph.x, graph.edge_index, batch=graph.batch, **options)
    assert seen == {("GATConv", True), (title, True)}
    assert result.agrees is (True if change is ox.accelerate else None)
    assert result.after["peak_bytes"] > 0


def test_forward_only_records_no_gradient(graph):
    seen = seen_by(model := Net().eval().requires_grad_(False))
    result = quickly(model, graph.x, graph.edge_index, backward=False)
    assert [has_grad for _, has_grad in seen] == [False, False]
    assert str(result).startswith("Forward in evaluation mode")


def test_accelerating_an_fa_model_is_compared(graph):
    model = ox.fully_adjacent(Net())
    assert quickly(model, graph.x, graph.edge_index, batch=graph.batch, change=ox.accelerate).agrees


@pytest.mark.parametrize("is_changed", [False, True])
def test_lazy_weights_stay_lazy(graph, is_changed):
    model = Net(-1, nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
    model.unused = nn.LazyLinear(3)
    lazy = [name for name, own in model.named_parameters() if nn.parameter.is_lazy(own)]
    assert quickly(ox.accelerate(model) if is_changed else model, graph.x, graph.edge_index).agrees
    assert all(nn.parameter.is_lazy(model.get_parameter(name)) for name in lazy)
    assert model(graph.x, graph.edge_index).shape == (NODES, 3)


class OnData(Net):
    def forward(self, data):
        return super().forward(data.x, data.edge_index)


def test_a_batch_and_a_built_graph(graph):
    batch = Batch.from_data_list([Data(graph.x, graph.edge_index)] * 2)
    assert quickly(OnData(), batch, change=ox.fully_adjacent).agrees is None
    built = ox.Adjacency(graph.edge_index, NODES)
    assert quickly(ox.accelerate(Net()), graph.x, built).agrees
    assert quickly(ox.accelerate(OnData()), Data(graph.x, built)).agrees


def test_node_types(graph):
    data = HeteroData(a={"x": graph.x}, a__to__a={"edge_index": graph.edge_index})
    model = pyg.to_hetero(pyg.GraphSAGE(-1, WIDTH, 2), data.metadata())
    assert quickly(model, data.x_dict, data.edge_index_dict).agrees
    inputs = {"batch_dict": {"a": graph.batch}, "change": ox.fully_adjacent}
    assert quickly(model, data.x_dict, data.edge_index_dict, **inputs).agrees is None


PACKS = [
    lambda out: (out.argmax(1), None, out),
    lambda out: {"name": "text", "inner": [{"out": out}]},
    lambda out: SimpleNamespace(out=out),
    lambda out: Data(x=out),
    lambda out: out.square().mean(),
    lambda out: (out, out.new_full((2,), torch.nan), out.new_full((2,), -torch.inf), out[:0]),
    lambda out: checkpoint(torch.sin, out, use_reentrant=True),
]


@pytest.mark.parametrize("pack", PACKS)
def test_a_wrong_gradient_is_found_through_any_output(graph, pack):
    def faulty(model):
        model.pack = lambda out: pack(1.01 * out - out.detach() / 100)

    assert quickly(Net(pack=pack), graph.x, graph.edge_index).agrees
    result = quickly(Net(pack=pack), graph.x, graph.edge_index, change=faulty)
    assert result.difference == pytest.approx(0.01, rel=0.05)
    assert str(result).endswith("Results DIFFER (relative difference 1e-02).")


@given(st.integers(-30, 30), st.integers(1, 50), st.sampled_from([0, 1e-6, 1e-4, 1e-3, 0.5]))
def test_the_verdict_depends_on_neither_scale_nor_size(exponent, size, error):
    values = (1 + torch.arange(size)) * 10.0**exponent
    found = _compare([values], [values * (1 - error)])
    assert found == (error <= 1e-4, pytest.approx(error, abs=2e-7))


@pytest.mark.parametrize("pack", [lambda out: out[1:], lambda out: out / 0, lambda out: (out, out)])
def test_another_shape_or_an_infinity_differs(graph, pack):
    result = quickly(
        Net(), graph.x, graph.edge_index, change=lambda own: setattr(own, "pack", pack)
    )
    assert (result.agrees, result.difference) == (False, None)


def test_dropout_is_no_fault_and_a_fault_in_training_is(graph):
    model = Net()
    model.last.dropout = 0.5
    assert quickly(model, graph.x, graph.edge_index).agrees

    def only_in_training(own):
        own.norm.register_forward_hook(lambda norm, _, out: out * (1 + norm.training))

    assert quickly(Net(), graph.x, graph.edge_index, change=only_in_training).agrees is False


def test_rounding_is_no_fault(graph):
    def lossy(own):
        own.pack = lambda out: out + 1e5 - 1e5

    assert quickly(Net(), graph.x, graph.edge_index, change=lossy).agrees


def test_a_copy_that_calls_the_original_is_refused(graph):
    model = Net()
    model.pack = lambda out: model.norm(out)
    with pytest.raises(ValueError, match="still calls 'norm' of the original"):
        quickly(model, graph.x, graph.edge_index)
    assert model.norm.num_batches_tracked == 0
    assert model(graph.x, graph.edge_index).shape == (NODES, WIDTH)


@pytest.mark.parametrize(
    ("make", "options", "error", "complaint"),
    [
        (lambda: Net, {}, TypeError, "must be a torch.nn.Module"),
        (Net, {"change": "accelerate"}, TypeError, "function of a model"),
        (Net, {"change": nn.Identity()}, TypeError, "function of a model"),
        (Net, {"change": ox.explain}, TypeError, "must return a model"),
        (Net, {"turns": 0}, ValueError, "turns must be 1 or more"),
        (Net, {"turns": 1.5}, TypeError, "turns"),
        (Net, {"turn_seconds": -1}, ValueError, "turn_seconds"),
        (Net, {"turn_seconds": float("inf")}, ValueError, "turn_seconds"),
        (Net, {"bakward": False}, TypeError, "bakward"),
        (Net, {"change": ox.fully_adjacent}, ValueError, "needs the graph of each node"),
        (lambda: Net().requires_grad_(False), {}, ValueError, "backward=False"),
        (lambda: Net().to("meta"), {}, ValueError, "one real device"),
        (lambda: ox.accelerate(Net()).first, {}, ValueError, "part of a larger model"),
    ],
)
def test_bad_input(graph, make, options, error, complaint):
    with pytest.raises(error, match=complaint):
        quickly(make(), graph.x, graph.edge_index, **options)
