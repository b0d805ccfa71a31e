"""The shortcuts for small graphs on the CPU, against the untouched layer and against a loop."""

import contextlib
import copy

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext.graph import _host

from pyg_support import FAST, Chain, edge_inputs, mlp, problem, twins
from support import (
    FLOAT_TYPES,
    Recorder,
    aggregate_by_loop,
    assert_equal,
    assert_same_training_step,
    assert_same_with_gradients,
    random_edges,
    with_gradients,
)

SHORTENED = {
    "SAGEConv": lambda: pyg.SAGEConv(5, 5, normalize=True),
    "GraphConv": lambda: pyg.GraphConv(5, 5, bias=False),
    "GINConv": lambda: pyg.GINConv(mlp(5, 5), eps=0.2),
    "GatedGraphConv": lambda: pyg.GatedGraphConv(5, 2, aggr="mean"),
    "GCNConv": lambda: pyg.GCNConv(5, 5, add_self_loops=False),
    "FiLMConv": lambda: pyg.FiLMConv(5, 5, 4, act=nn.Tanh()),
    "RGCNConv": lambda: pyg.RGCNConv(5, 5, 4),
    "ChebConv": lambda: pyg.ChebConv(5, 5, 4),
    "GENConv": lambda: pyg.GENConv(5, 5, t=0.7, learn_t=True, norm="layer"),
    "GINEConv": lambda: pyg.GINEConv(nn.Linear(5, 5), eps=0.3, edge_dim=3),
    "ResGatedGraphConv": lambda: pyg.ResGatedGraphConv(5, 5, flow="target_to_source"),
}
KERNELS = {
    "GatedGraphConv": "gru_gates_backward",
    "GENConv": "messages",
    "GINEConv": "relu_sum",
    "ResGatedGraphConv": "product_sum",
}


def small_case(name):
    """Returns the accelerated layer, its twin, features, and what else they take."""
    x, edge_index, _ = problem((9, 1, 10))
    # The last relation has no edges.
    types = [torch.randint(3, (20,))] if name in ("FiLMConv", "RGCNConv") else []
    features = [torch.randn(20, 3).double()] if name == "GINEConv" else []
    return *twins(SHORTENED[name]()), x, (edge_index, *types, *features)


@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    count=st.sampled_from([1, 7, 600]),
    reduce=st.sampled_from(["sum", "mean"]),
    dtype=st.sampled_from(FLOAT_TYPES),
    index_type=st.sampled_from([torch.int32, torch.int64]),
    is_weighed=st.booleans(),
)
def test_sums_are_bitwise_those_of_an_adjacency(
    sizes, count, reduce, dtype, index_type, is_weighed
):
    edge_index = random_edges(*sizes, count).to(index_type).T.contiguous().T
    small, usual = _host.sort_on_host(edge_index, *sizes), ox.Adjacency(edge_index, sizes)
    x, weight = (
        torch.randn(3, sizes[0]).double().T,
        torch.rand(count).double() if is_weighed else None,
    )

    def over(graph):
        return lambda x: ox.ops.aggregate(x, graph, reduce, weight)

    expected, upstream = with_gradients(over(usual), [x.to(dtype)])
    found, _ = with_gradients(over(small), [x.to(dtype)], upstream)
    for ours, theirs in zip([*found, *small._csr], [*expected, *usual._csr], strict=True):
        assert_equal(ours, theirs)
    assert_equal(small.edge_index, edge_index)
    assert_same_with_gradients(
        over(small),
        lambda x: aggregate_by_loop(x, edge_index.long(), sizes[1], reduce, weight),
        [x],
    )


@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 30), st.integers(1, 5))
def test_slots_are_the_distinct_relations_and_nodes(sources, targets, count, relations):
    edge_index, types = random_edges(sources, targets, count), torch.randint(relations, (count,))
    graph = _host.sort_on_host(edge_index, sources, targets)
    graph._set_types(types, None)
    slots = _host.HostSlots.of(graph, relations)
    for end, gather in enumerate([slots.from_sources, slots.from_targets]):
        pairs, of_edges = torch.stack([types, edge_index[end]]).unique(dim=1, return_inverse=True)
        assert slots[end] == pairs[0].bincount(minlength=relations).tolist()
        assert_equal(gather.edge_index, torch.stack([pairs[1], torch.arange(pairs.size(1))]))
        assert_equal(slots.between.edge_index[end], of_edges)
    assert_equal(slots.to_targets.edge_index, slots.from_targets.edge_index.flip(0))


@pytest.mark.parametrize("name", SHORTENED)
def test_a_shortcut_serves_and_keeps_two_derivatives(monkeypatch, name):
    (model, plain, x, graph), sums = small_case(name), []
    kernel = KERNELS.get(name, "sum_edges")
    run = getattr(_native.binary, kernel)
    monkeypatch.setattr(_native.binary, kernel, lambda *args: sums.append(run(*args)))
    assert_same_training_step(
        model, plain, lambda x: model(x, *graph), lambda x: plain(x, *graph), x
    )
    assert sums

    def penalty(layer):
        def run(x):
            wanted = [x, *layer.parameters()]
            grads = torch.autograd.grad(layer(x, *graph).sin().sum(), wanted, create_graph=True)
            return sum(grad.square().sum() for grad in grads)

        return run

    assert_same_training_step(model, plain, penalty(model), penalty(plain), x)


@pytest.mark.parametrize("name", SHORTENED)
def test_a_backward_pass_may_be_batched_or_under_autocast(name):
    model, plain, x, graph = small_case(name)
    x, upstream, found = x.float().requires_grad_(), torch.randn(3, 20, 5), []
    graph = [own.float() if own.is_floating_point() else own for own in graph]
    for layer in (model.float(), plain.float()):
        out = layer(x, *graph)

        def backward(grad, out=out):
            return torch.autograd.grad(out, x, grad, retain_graph=True)[0]

        with torch.autocast("cpu"):
            rounded = backward(upstream[0])
        found.append(torch.func.vmap(backward)(upstream))
        assert (rounded - found[-1][0]).norm() < 0.03 * rounded.norm()
        batched = torch.autograd.grad(out, x, upstream, is_grads_batched=True)[0]
        torch.testing.assert_close(batched, found[-1])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SHORTENED)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, Recorder])
def test_a_checkpoint_replays_without_the_mode_of_its_first_run(name, mode):
    model, plain, x, graph = small_case(name)

    def run(x):
        with mode():
            return checkpoint(model, x, *graph, use_reentrant=False)

    assert_same_training_step(model, plain, run, lambda x: plain(x, *graph), x)


@pytest.mark.parametrize("frozen", ["lin_l", "lin_r"])
def test_frozen_weights_get_no_gradient(frozen):
    model, plain, x, graph = small_case("SAGEConv")

    def run(layer):
        layer.get_submodule(frozen).requires_grad_(False)

        def call(x):
            x = x.clone()
            out = layer(x, *graph)
            return x.add_(out) if frozen == "lin_r" else out  # Then PyG saves no x.

        return call

    assert_same_training_step(model, plain, run(model), run(plain), x)


@pytest.mark.parametrize("name", SHORTENED)
def test_the_input_of_a_frozen_layer_may_change_in_place(name):
    *layers, x, graph = small_case(name)

    def gradient(layer):
        leaf = x.clone().requires_grad_()
        h = leaf.clone()
        h += layer.requires_grad_(False)(h, *graph)
        return torch.autograd.grad(h.sin().sum(), leaf)

    torch.testing.assert_close(*map(gradient, layers))


@pytest.mark.parametrize("make", [pyg.SAGEConv, pyg.GraphConv])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_first_layers_weights_may_change_before_backward(make, create_graph):
    x, edge_index, _ = problem()

    def gradients(layer):
        loss, weights = layer(x, edge_index).sin().sum(), list(layer.parameters())
        for weight in weights:
            weight.detach().mul_(2)
        return torch.autograd.grad(loss, weights, create_graph=create_graph)

    torch.testing.assert_close(*map(gradients, twins(make(5, 6))))


@pytest.mark.parametrize("name", FAST)
def test_a_graph_that_is_not_small_gives_the_same(monkeypatch, name):
    monkeypatch.setattr(_host, "MOST_ON_HOST", 0)
    monkeypatch.delattr(_native.binary, "host_edges")
    (model, plain), (x, edge_index, _) = twins(FAST[name]()), problem()
    others = edge_inputs(plain, 20)

    def compare():
        runs = (lambda x, own=own: own(x, edge_index, **others) for own in (model, plain))
        assert_same_training_step(model, plain, *runs, x)

    compare()
    if others.pop("edge_weight", None) is not None:
        compare()


@pytest.mark.parametrize("lone", [[], [0], [4], [10]])
def test_only_a_target_without_sources_gets_zeros(lone):
    (model, plain), x = twins(FAST["EdgeConv min"]()), problem()[0]
    targets = torch.tensor([node for node in range(11) if node not in lone] * 2)
    edge_index = torch.stack([targets.roll(3), targets])
    runs = (lambda x, own=own: own(x, edge_index) for own in (model, plain))
    assert_same_training_step(model, plain, *runs, x)


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("index", [-1, 11, 2**32])
def test_a_wrong_index_is_named(end, index):
    model, (x, edge_index, _) = twins(Chain())[0], problem()
    edge_index[end, 7] = index
    with pytest.raises(IndexError, match=rf"edge_index\[{end}\] holds {index}, .*num_nodes is 11"):
        model(x, edge_index)


def test_a_wrong_relation_is_named():
    model, _, x, (edge_index, types) = small_case("FiLMConv")
    with pytest.raises(IndexError, match=r"edge_type holds 4, .*num_relations is 4"):
        model(x, edge_index, types.index_fill(0, torch.tensor(3), 4))


def test_each_pass_sorts_once_and_keeps_nothing(monkeypatch):
    sorts, host_edges = [], _native.binary.host_edges
    monkeypatch.setattr(_native.binary, "host_edges", lambda *a: sorts.append(1) or host_edges(*a))
    model = twins(Chain(pyg.SAGEConv(5, 5), pyg.GATConv(5, 5), pyg.GraphConv(5, 5)))[0]
    inputs = problem()[:2]
    for own in (model, model, copy.deepcopy(model)):
        own(*inputs)
    assert len(sorts) == 3


def test_the_binary_checks_what_it_is_handed():
    edges, x = _native.binary.host_edges(random_edges(3, 2, 4), 3, 2), torch.ones(3, 1)
    with pytest.raises(ValueError, match="wrong number of rows"):
        _native.binary.sum_edges(x, x, None, edges, False, True)
    with pytest.raises(ValueError, match="one value for each edge"):
        _native.binary.sum_edges(x[:2], x, x[:, 0], edges, False, False)
    with pytest.raises(ValueError, match="out of range"):
        _native.binary.host_slots(edges, torch.full((4,), -1, dtype=torch.int32), 2)
    with pytest.raises(ValueError, match="does not fit the edges"):
        _native.binary.host_slots(edges, torch.zeros(3, dtype=torch.int32), 2)
    with pytest.raises(ValueError, match="one row for each"):
        _native.binary.add_ends(edges, x, x[:2], x)
    with pytest.raises(ValueError, match="float32 or float64"):
        _native.binary.add_ends(edges, torch.ones(4, 1).half(), x[:2].half(), x.half())
    with pytest.raises(ValueError, match="num_nodes"):
        _native.binary.host_edges(random_edges(3, 2, 4), -1, 2)
