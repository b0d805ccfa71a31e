import copy
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import oversquash_ext as ox
from oversquash_ext.graph._typed import TypedEdges
from oversquash_ext.ops import _typed_linear

from plain_relational import ACTIVATIONS, by_type, plain_layer
from pyg_support import edges_within
from support import (
    assert_same_training_step,
    complete_edges,
    random_edges,
    randomized,
    shuffled_batch,
)

WIDTH, RELATIONS = 6, 4
LAYERS = {
    "gru": lambda inputs, outputs, *rest, **options: ox.nn.GGNNLayer(inputs, *rest, **options),
    "rnn": lambda *rest, **options: LAYERS["gru"](*rest, cell="rnn", **options),
    "rgcn": ox.nn.RGCNLayer,
    "rgat": partial(ox.nn.RGATLayer, heads=2),
    "rgin": ox.nn.RGINLayer,
    "film": ox.nn.FiLMLayer,
    "mlp0": ox.nn.EdgeMLPLayer,
    "mlp1": partial(ox.nn.EdgeMLPLayer, hidden_layers=1),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
KINDS = ["edges", "pairs", "others", "edges and pairs", "edges and others"]


def make(name, activation="tanh", relations=RELATIONS):
    return randomized(LAYERS[name](WIDTH, 10, relations, activation=activation).double())


def graphs_of(kind, batch, edges, device="cpu"):
    """Our arguments, and the edge lists of the equation. Relation 2 is absent, and pairs are 1."""
    edge_index = random_edges(max(len(batch), 1), max(len(batch), 1), edges * bool(len(batch)))
    edge_type = torch.tensor([0, 1, 3])[torch.randint(3, edge_index.shape[1:])]
    listed = by_type(edge_index, edge_type if "edges" in kind else edge_type * 0 - 1, RELATIONS)
    adjacency = ox.Adjacency(edge_index, len(batch), edge_type=edge_type).to(device)
    arguments = (adjacency,)
    if kind != "edges":
        pairs = ox.Complete(batch, self_pairs="pairs" in kind).to(device)
        listed[1] = torch.cat([listed[1], complete_edges(batch, pairs.self_pairs)], 1)
        both = ox.EdgesAndPairs(adjacency, pairs, pair_type=1)
        arguments = (both,) if "edges" in kind else (pairs, 1)
    return arguments, [own.to(device) for own in listed]


def assert_follows_equation(layer, x, arguments, listed):
    twin = copy.deepcopy(layer)
    assert_same_training_step(
        layer, twin, lambda h: layer(h, *arguments), lambda h: plain_layer(twin, h, listed), x
    )


@each_layer
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_follows_its_equation(device, name, kind):
    batch = shuffled_batch([1, 0, 2, 9, 60])
    x = torch.randn(len(batch), WIDTH, dtype=torch.float64, device=device)
    assert_follows_equation(make(name).to(device), x, *graphs_of(kind, batch, 150, device))


@settings(max_examples=120)
@given(
    name=st.sampled_from(sorted(LAYERS)),
    kind=st.sampled_from(KINDS),
    activation=st.sampled_from(sorted(ACTIVATIONS)),
    sizes=st.lists(st.integers(0, 6), max_size=4),
    edges=st.integers(0, 40),
)
def test_any_graph_and_activation(name, kind, activation, sizes, edges):
    torch.manual_seed(edges)
    batch = shuffled_batch(sizes)
    x = torch.randn(len(batch), WIDTH, dtype=torch.float64)
    assert_follows_equation(make(name, activation), x, *graphs_of(kind, batch, edges))


def test_rows_gathered_in_several_chunks(monkeypatch):
    monkeypatch.setattr(_typed_linear, "CHUNK_VALUES", 3 * WIDTH)
    batch = shuffled_batch([30])
    x = torch.randn(30, WIDTH, dtype=torch.float64)
    assert_follows_equation(make("film"), x, *graphs_of("edges", batch, 60))


@pytest.mark.parametrize("kind", ["edges and pairs", "edges and others"])
def test_one_softmax_survives_ties_and_large_scores(kind):
    batch = shuffled_batch([1, 2, 12])
    x = 300 * torch.randn(3, WIDTH, dtype=torch.float64).repeat(5, 1)
    assert_follows_equation(make("rgat", "identity"), x, *graphs_of(kind, batch, 20))


@each_layer
def test_bipartite_input_gives_the_rows_of_its_targets(name):
    layer, x = make(name), torch.randn(20, WIDTH, dtype=torch.float64)
    edge_index, edge_type = random_edges(20, 5, 30), torch.randint(RELATIONS, (30,))
    expected = plain_layer(layer, x, by_type(edge_index, edge_type, RELATIONS))[:5]
    torch.testing.assert_close(layer((x, x[:5]), edge_index, edge_type), expected)


@pytest.mark.parametrize("name", ["rgat", "rgin"])
def test_second_derivatives(name):
    layer, batch = make(name), shuffled_batch([4, 5])
    arguments, listed = graphs_of("edges and pairs", batch, 30)
    x = torch.randn(9, WIDTH, dtype=torch.float64, requires_grad=True)
    found = []
    for out in (layer(x, *arguments), plain_layer(layer, x, listed)):
        wanted = [x, layer.weight]
        grads = torch.autograd.grad(out.sin().sum(), wanted, create_graph=True)
        found.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), wanted))
    torch.testing.assert_close(*found)


@each_layer
def test_no_tensor_per_pair_is_kept_for_backward(name):
    layer, nodes, kept = make(name), 500, {}
    arguments, _ = graphs_of("edges and pairs", torch.zeros(nodes, dtype=torch.int64), nodes)

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(torch.randn(nodes, WIDTH, dtype=torch.float64, requires_grad=True), *arguments)
    assert 0 < sum(tensor.numel() for tensor in kept.values()) < nodes**2 / 2


def test_each_matrix_meets_each_of_its_nodes_once_and_absent_relations_none():
    edge_index = torch.tensor([[0, 0, 0, 1, 0], [1, 2, 3, 2, 1]])
    edges = TypedEdges(ox.Adjacency(edge_index, 50, edge_type=torch.tensor([7] * 4 + [90])), 1000)
    slots = edges.source_slots()
    assert slots.nodes.tolist() == [0, 1, 0]
    with FlopCounterMode(display=False) as counter:
        _typed_linear._linear(torch.randn(50, 6), torch.randn(1000, 6, 10), slots.ptr, slots.nodes)
    assert counter.get_total_flops() == 3 * 2 * 6 * 10


def test_a_graph_first_used_for_inference_still_trains_and_pickles():
    layer, x = make("film"), torch.randn(9, WIDTH, dtype=torch.float64)
    (graph,), listed = graphs_of("edges", shuffled_batch([9]), 20)
    size = len(pickle.dumps(graph))
    with torch.inference_mode():
        layer(x, graph)
    assert TypedEdges.of(graph, RELATIONS) is TypedEdges.of(graph, RELATIONS)
    assert_follows_equation(layer, x, (graph,), listed)
    assert len(pickle.dumps(graph)) == pytest.approx(size, abs=100)
    assert_follows_equation(layer, x, (pickle.loads(pickle.dumps(graph)),), listed)


class TwoLayers(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.first, self.last = (LAYERS[name](8, 8, RELATIONS) for _ in range(2))

    def forward(self, x, edge_index, edge_type):
        return self.last(self.first(x, edge_index, edge_type), edge_index, edge_type)


@each_layer
@pytest.mark.parametrize("keep_edges", [False, True])
def test_the_one_line_change_needs_no_explicit_edges(name, keep_edges):
    model, batch = TwoLayers(name).double(), shuffled_batch([3, 7])
    x = torch.randn(10, 8, dtype=torch.float64)
    edge_index, edge_type = edges_within(batch, 30), torch.randint(RELATIONS, (30,))
    listed = by_type(edge_index, edge_type, RELATIONS)
    last = [own if keep_edges else own[:, :0] for own in listed]
    last[2] = torch.cat([last[2], complete_edges(batch)], 1)
    expected = plain_layer(model.last, plain_layer(model.first, x, listed), last)
    ox.accelerate(ox.fully_adjacent(model, keep_edges=keep_edges, edge_type=2, max_pairs=0))
    torch.testing.assert_close(model(x, edge_index, edge_type, batch=batch), expected)
    assert ("weight[0]" in str(ox.explain(model))) != keep_edges


@pytest.mark.parametrize("name", ["rgcn", "rgat", "mlp1"])
def test_whole_graph_compilation(compile_whole, name):
    layer = make(name)
    compiled = compile_whole(layer)
    for nodes in (9, 14):
        arguments, listed = graphs_of("edges", shuffled_batch([nodes]), 3 * nodes)
        twin, x = copy.deepcopy(layer), torch.randn(nodes, WIDTH, dtype=torch.float64)
        ours = partial(compiled, edge_index=arguments[0])
        assert_same_training_step(layer, twin, ours, partial(plain_layer, twin, graph=listed), x)


@each_layer
def test_torch_func_and_autocast(name):
    layer, x = make(name).float(), torch.randn(9, WIDTH, requires_grad=True)
    arguments, _ = graphs_of("edges and pairs", shuffled_batch([4, 5]), 30)
    grad = torch.func.grad(lambda h: layer(h, *arguments).sin().sum())(x)
    out = layer(x, *arguments)
    torch.testing.assert_close(grad, torch.autograd.grad(out.sin().sum(), x)[0])
    with torch.autocast("cpu", torch.bfloat16):
        rounded = layer(x, *arguments)
    rounded.sum().backward()
    assert 0 < (rounded - out).norm() < 0.05 * out.norm()
    assert all(weight.grad.dtype == torch.float32 for weight in layer.parameters())


X, EDGES = torch.ones(3, 4), torch.tensor([[0, 1], [1, 2]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ox.nn.RGCNLayer(4, 4, 0), "num_relations must be positive"),
        (lambda: ox.nn.RGINLayer(-1, 4), "in_channels must be positive"),
        (lambda: ox.nn.RGATLayer(4, 6, heads=4), "heads=4 must divide out_channels=6"),
        (lambda: ox.nn.GGNNLayer(4, cell="lstm"), "cell must be"),
        (lambda: ox.nn.FiLMLayer(4, 4, activation="swish"), "activation must be one of"),
        (lambda: ox.nn.EdgeMLPLayer(4, 4, hidden_layers=2), "hidden_layers must be 0 or 1"),
        (lambda: ox.nn.RGCNLayer(5, 4)(X, EDGES), "x has 4 channels, but RGCNLayer takes 5"),
        (lambda: ox.nn.RGCNLayer(4, 4, 2)(X, EDGES), "needs edge_type"),
        (lambda: ox.nn.RGCNLayer(4, 4, 2)(X, EDGES, EDGES[1]), "holds 2.*num_relations is 2"),
        (lambda: ox.nn.RGCNLayer(4, 4, 2)(X, ox.Complete.from_sizes([3]), 2), "relation 2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()
