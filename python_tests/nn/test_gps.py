import copy
import pickle

import networkx as nx
import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given
from torch_geometric.data import Data
from torch_geometric.transforms import AddRandomWalkPE

import oversquash_ext as ox

from topology_support import batched, grid, small_batches, tensors

EDGES, NODES, BATCH = batched([nx.path_graph(7), nx.empty_graph(1), nx.barbell_graph(4, 2)])
OPTIONS = {
    "defaults": {},
    "graph layer norm": {"heads": 2, "norm": "layer_norm", "act": "gelu"},
    "node layer norm": {"heads": 4, "norm": "LayerNorm", "norm_kwargs": {"mode": "node"}},
    "bare": {"norm": None, "attn_kwargs": {"bias": False}, "act": "leaky_relu"},
}


def pygs(conv=pyg.SAGEConv, **options):
    block = pyg.GPSConv(8, conv and conv(8, 8), **options).double()
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return block


def features():
    return torch.randn(NODES, 8, dtype=torch.float64, requires_grad=True)


def assert_same(ours, theirs, *inputs, **keywords):
    """In output, gradients and running statistics, in training and then in evaluation."""
    x = features()
    upstream = torch.randn_like(x)

    def results(block, training):
        out = block.train(training)(x, *inputs, **keywords)
        names, weights = zip(*block.named_parameters(), strict=True)
        of_x, *others = torch.autograd.grad(out, [x, *weights], upstream, allow_unused=True)
        return out, of_x, dict(zip(names, others, strict=True)), block.state_dict()

    for training in (True, False):
        torch.testing.assert_close(results(ours, training), results(theirs, training))


@pytest.mark.parametrize("has_conv", [True, False])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_our_layer_takes_pygs_checkpoint_and_equals_it(options, has_conv):
    theirs = pygs(pyg.SAGEConv if has_conv else None, **options)
    ours = ox.nn.GPSLayer(8, ox.nn.SAGEConv(8, 8) if has_conv else None, **options).double()
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours, theirs, EDGES, BATCH)


@pytest.mark.parametrize("batch", [BATCH, None])
@pytest.mark.parametrize("conv", [pyg.GCNConv, None])
@pytest.mark.parametrize("options", [*OPTIONS.values(), {"norm": "graph_norm"}])
def test_accelerate_keeps_the_results(options, conv, batch):
    theirs = pygs(conv, **options)
    ours = pickle.loads(pickle.dumps(ox.accelerate(copy.deepcopy(theirs))))
    assert "model (GPSConv): accelerated\n  attention within each graph" in ox.explain(ours)
    keywords = {"edge_weight": torch.rand(EDGES.size(1)).double()} if conv else {}
    assert_same(ours, theirs, EDGES, batch=batch, **keywords)
    assert type(ox.restore(ours)) is pyg.GPSConv


def test_accelerate_pads_nothing(monkeypatch):
    monkeypatch.delattr("torch_geometric.nn.conv.gps_conv.to_dense_batch")
    assert ox.accelerate(pygs())(features(), EDGES, BATCH).shape == (NODES, 8)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attn_type": "performer"}, "PerformerAttention"),
        ({"attn_kwargs": {"add_bias_kv": True}}, "add_bias_kv"),
    ],
)
def test_other_attention_is_left_alone(options, reason):
    theirs = pygs(**options)
    ours = ox.accelerate(copy.deepcopy(theirs))
    assert reason in ox.explain(ours).splitlines()[0]
    assert_same(ours, theirs, EDGES, BATCH)


def test_a_hook_on_the_attention_still_runs():
    block, calls = ox.accelerate(pygs()), []
    block.attn.register_forward_hook(lambda *_: calls.append(1))
    block(features(), EDGES, BATCH)
    assert calls == [1]


def test_dropout_acts_in_training_only():
    theirs, x = pygs(attn_kwargs={"dropout": 0.5}, norm=None), features()
    ours = ox.accelerate(copy.deepcopy(theirs))
    assert not torch.allclose(ours(x, EDGES, BATCH), ours(x, EDGES, BATCH))
    torch.testing.assert_close(ours.eval()(x, EDGES, BATCH), theirs.eval()(x, EDGES, BATCH))


def test_built_graphs_and_an_unsorted_batch():
    layer, x = ox.nn.GPSLayer(8, ox.nn.GCNConv(8, 8), 2, norm="layer_norm").double(), features()
    order = torch.randperm(NODES)
    graphs = ox.Adjacency(order.argsort()[EDGES], NODES), ox.Complete(BATCH[order])
    torch.testing.assert_close(layer(x[order], *graphs), layer(x, EDGES, BATCH)[order])


def test_compiles_whole_and_follows_autocast(compile_whole):
    theirs, x = pygs(heads=2).float().eval(), features().float()
    ours = ox.accelerate(copy.deepcopy(theirs))
    torch.testing.assert_close(compile_whole(ours)(x, EDGES, BATCH), theirs(x, EDGES, BATCH))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            ours(x, EDGES, BATCH), theirs(x, EDGES, BATCH), atol=0.2, rtol=0.1
        )


def test_reset_parameters_reaches_every_part():
    layer = ox.nn.GPSLayer(8, ox.nn.GCNConv(8, 8))
    for weight in layer.parameters():
        torch.nn.init.constant_(weight, 7)
    layer.reset_parameters()
    assert all(weight.max() < 7 for weight in layer.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ox.nn.GPSLayer(8, None)(torch.ones(3, 8), None), "needs `batch`"),
        (lambda: ox.nn.GPSLayer(8, None)(torch.ones(3, 8), None, BATCH), "3 rows"),
        (lambda: ox.nn.GPSLayer(8, None)(torch.ones(3, 4), None), "4 channels"),
        (lambda: ox.nn.GPSLayer(8, None, heads=3), "multiple of heads"),
        (lambda: ox.nn.GPSLayer(8, None, attn_type="performer"), "must be 'multihead'"),
        (lambda: ox.nn.GPSLayer(8, None, attn_kwargs={"add_zero_attn": True}), "add_zero_attn"),
        (lambda: ox.nn.GPSLayer(8, None, norm="pair_norm"), "GPSConv with accelerate"),
        (lambda: ox.nn.GPSLayer(8, None, act="nothing"), "'nothing'"),
        (lambda: ox.nn.random_walk_encoding(EDGES, NODES, 0), "steps must be at least 1"),
        (lambda: ox.nn.random_walk_encoding(*tensors(grid(99, 99)), 9999), "the limit is"),
        (lambda: ox.nn.laplacian_encoding(EDGES, NODES, 101), "at most 100"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@given(small_batches)
def test_random_walk_encoding_against_pyg(graphs):
    edge_index, nodes, _ = batched(graphs)
    expected = AddRandomWalkPE(5)(Data(edge_index=edge_index, num_nodes=nodes)).random_walk_pe
    torch.testing.assert_close(ox.nn.random_walk_encoding(edge_index, nodes, 5), expected)


def test_random_walks_on_a_long_cycle_return_by_the_binomial_law():
    found = ox.nn.random_walk_encoding(*tensors(nx.cycle_graph(3000)), 4)
    torch.testing.assert_close(found, torch.tensor([0, 1 / 2, 0, 3 / 8]).expand(3000, -1))


def assert_lowest_eigenvectors(graph, k):
    found = ox.nn.laplacian_encoding(*tensors(graph), k).double().numpy()
    for nodes in map(sorted, nx.connected_components(graph)):
        laplacian = nx.normalized_laplacian_matrix(graph, nodes).toarray()
        values = np.linalg.eigvalsh(laplacian)[1 : k + 1]
        vectors, padding = np.split(found[nodes], [len(values)], axis=1)
        np.testing.assert_allclose(laplacian @ vectors, vectors * values, atol=1e-5)
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-5)
        assert (vectors.max(0) >= -vectors.min(0) - 1e-6).all()
        assert not padding.any()


@given(small_batches)
def test_laplacian_encoding_of_each_component(graphs):
    assert_lowest_eigenvectors(nx.disjoint_union_all(graphs), 4)


def test_laplacian_encoding_of_a_large_graph():
    assert_lowest_eigenvectors(grid(40, 30), 6)
