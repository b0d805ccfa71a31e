"""Our layers against PyG's layers of the same names."""

import math

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox

from support import (
    LAYERS,
    assert_same_training_step,
    complete_edges,
    make_layer,
    random_edges,
    randomized,
    shuffled_batch,
)

OWN = [
    case
    for case in LAYERS
    if hasattr(ox.nn, case[0]) and (case[0], "aggr" in case[1]) != ("GCNConv", True)
]


def twins(name, options, device):
    theirs = randomized(make_layer(pyg, name, options)).to(device)
    ours = make_layer(ox.nn, name, options).double().to(device)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def features(count, device, width=5):
    return torch.randn(count, width, dtype=torch.float64, device=device)


@pytest.mark.parametrize(("name", "options"), OWN, ids=str)
def test_over_edges_and_over_all_pairs(device, name, options):
    ours, theirs = twins(name, options, device)
    # With loops, repeats and isolated nodes.
    edge_index = torch.cat([random_edges(9, 9, 30), torch.tensor([[1, 1], [1, 1]])], 1).to(device)
    batch = shuffled_batch([4, 0, 1, 7]).to(device)
    for graph, edges in [
        (edge_index, edge_index),
        (ox.Adjacency(edge_index, 12), edge_index),
        (ox.Complete(batch), complete_edges(batch)),
        (ox.Complete(batch, self_pairs=False), complete_edges(batch, False)),
    ]:
        assert_same_training_step(
            ours,
            theirs,
            lambda x, graph=graph: ours(x, graph),
            lambda x, edges=edges: theirs(x, edges),
            features(12, device),
        )


@pytest.mark.parametrize(
    ("name", "options"), [case for case in OWN if case[0] in ("GCNConv", "GatedGraphConv")], ids=str
)
def test_edge_weights_and_their_gradient(device, name, options):
    ours, theirs = twins(name, options, device)
    edge_index = random_edges(9, 9, 60).unique(dim=1).to(device)
    x, weight = features(10, device), features(edge_index.size(1), device)[:, 0].exp()
    assert_same_training_step(
        ours, theirs, lambda w: ours(x, edge_index, w), lambda w: theirs(x, edge_index, w), weight
    )


def test_gcn_keeps_the_last_of_repeated_weighted_loops():
    ours, theirs = twins("GCNConv", {}, "cpu")
    arguments = (
        features(2, "cpu"),
        torch.tensor([[0, 1, 0], [0, 0, 0]]),
        torch.tensor([5.0, 1, 2]).double(),
    )
    torch.testing.assert_close(ours(*arguments), theirs(*arguments))


@pytest.mark.parametrize("name", ["GINConv", "SAGEConv"])
def test_unequal_sources_and_targets(device, name):
    ours, theirs = twins(name, {}, device)
    edge_index = random_edges(7, 4, 15).to(device)
    x = features(7, device), features(4, device)
    torch.testing.assert_close(ours(x, edge_index), theirs(x, edge_index))
    expected = theirs((x[0], None), edge_index, (7, 4))
    torch.testing.assert_close(ours((x[0], None), edge_index, (7, 4)), expected)
    torch.testing.assert_close(ours((x[0], None), ox.Adjacency(edge_index, (7, 4))), expected)
    with pytest.raises(ValueError, match="7 rows, but the graph has 4 targets"):
        ours(x[0], ox.Adjacency(edge_index, (7, 4)))


@pytest.mark.parametrize(
    "name", ["GCNConv", "SAGEConv", "GatedGraphConv", "GATConv", "GATv2Conv", "TransformerConv"]
)
@pytest.mark.parametrize("width", [100, -1])
def test_starts_from_pygs_distribution_and_resets_to_it(name, width):
    sizes = (150, 1) if name == "GatedGraphConv" else (width, 150)
    ours, theirs = getattr(ox.nn, name)(*sizes), getattr(pyg, name)(*sizes)
    for layer in (ours, theirs):
        layer(torch.randn(3, 100), random_edges(3, 3, 4))
    for _ in range(2):
        for key, expected in theirs.state_dict().items():
            assert math.isclose(
                ours.state_dict()[key].abs().max(), expected.abs().max(), rel_tol=0.1
            )
        randomized(ours).reset_parameters()


@pytest.mark.parametrize(("name", "options"), OWN, ids=str)
def test_autocast_returns_pygs_dtype(device, name, options):
    ours, theirs = (layer.float() for layer in twins(name, options, device))
    x, edge_index = torch.randn(9, 5, device=device), random_edges(9, 9, 20).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        assert ours(x, edge_index).dtype == theirs(x, edge_index).dtype


@pytest.mark.parametrize("name", list(dict(OWN)))
def test_compiles_whole_from_a_raw_edge_index(device, compile_whole, name):
    ours, theirs = twins(name, {}, device)
    compiled = compile_whole(ours)
    for nodes in (7, 12):
        edges = random_edges(nodes, nodes, 3 * nodes).to(device)
        assert_same_training_step(
            ours,
            theirs,
            lambda x, edges=edges: compiled(x, edges),
            lambda x, edges=edges: theirs(x, edges),
            features(nodes, device),
        )


FULL = ox.Complete.from_sizes([3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ox.nn.SAGEConv(2, 2, aggr="lstm"), ValueError, "aggr must be"),
        (lambda: ox.nn.SAGEConv(-1, 2, project=True), ValueError, "cannot be -1"),
        (
            lambda: ox.nn.GCNConv(2, 2, add_self_loops=True, normalize=False),
            ValueError,
            "normalize",
        ),
        (lambda: ox.nn.GCNConv(2, 2)(torch.ones(1, 3, 2), FULL), ValueError, "FullyAdjacent"),
        (lambda: ox.nn.GCNConv(2, 2)(torch.ones(4, 2), FULL), ValueError, "x has 4 rows"),
        (
            lambda: ox.nn.GCNConv(2, 2)(torch.ones(3, 2), FULL, torch.ones(9)),
            ValueError,
            "Complete",
        ),
        (lambda: ox.nn.GCNConv(2, 2)(torch.ones(3, 2), None), TypeError, "edge_index must be"),
        (lambda: ox.nn.GatedGraphConv(2, 1)(torch.ones(3, 4), FULL), ValueError, "4 channels"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
