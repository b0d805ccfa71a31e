"""Our relational layers, and `EdgesAndPairs` in any layer, against PyG on explicit edges."""

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox

from support import (
    assert_same_training_step,
    complete_edges,
    make_layer,
    random_edges,
    randomized,
    shuffled_batch,
)

RELATIONAL = [
    ("RGCNConv", (5, 6, 3), {}),
    ("RGCNConv", (5, 6, 3), {"num_bases": 2, "aggr": "max", "bias": False}),
    ("RGCNConv", (5, 10, 3), {"num_blocks": 5, "aggr": "sum", "root_weight": False}),
    ("FiLMConv", (5, 6, 3), {}),
    ("FiLMConv", (5, 6, 3), {"act": torch.tanh, "aggr": "add", "nn": torch.nn.Linear(5, 12)}),
    ("FiLMConv", (5, 6, 3), {"act": None, "aggr": "min"}),
    ("FiLMConv", (5, 6, 3), {"act": torch.sin}),
]


def twins(make, device):
    ours, theirs = make(ox.nn).double(), randomized(make(pyg))
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device), theirs.to(device)


def graphs(device):
    tensors = random_edges(11, 11, 25), torch.randint(2, (25,)), shuffled_batch([4, 0, 1, 6])
    return [tensor.to(device) for tensor in (torch.randn(11, 5).double(), *tensors)]


@pytest.mark.parametrize(("name", "arguments", "options"), RELATIONAL)
def test_relational_layers_on_every_kind_of_graph(device, name, arguments, options):
    ours, theirs = twins(lambda package: getattr(package, name)(*arguments, **options), device)
    x, edges, types, batch = graphs(device)
    sparse, full = ox.Adjacency(edges, 11, edge_type=types), ox.Complete(batch)
    pairs = complete_edges(batch)
    both = torch.cat([edges, pairs], 1)

    def of_pairs(relation):
        return torch.full_like(pairs[0], relation)

    for given, explicit in [
        ((edges, types), (edges, types)),
        ((sparse,), (edges, types)),
        ((full,), (pairs, of_pairs(0))),
        ((full, 1), (pairs, of_pairs(1))),
        ((ox.EdgesAndPairs(sparse, full),), (both, torch.cat([types, of_pairs(2)]))),
        ((ox.EdgesAndPairs(sparse, full, pair_type=0),), (both, torch.cat([types, of_pairs(0)]))),
    ]:
        assert_same_training_step(
            ours, theirs, lambda x, g=given: ours(x, *g), lambda x, e=explicit: theirs(x, *e), x
        )


@pytest.mark.parametrize("name", ["RGCNConv", "FiLMConv"])
def test_bipartite_input(name):
    ours, theirs = twins(lambda package: getattr(package, name)((5, 3), 6, 2), "cpu")
    x, edges, types, _ = graphs("cpu")
    inputs = (x, x[:4, :3]), edges % torch.tensor([[11], [4]]), types
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize(
    "name",
    ["GCNConv", "GINConv", "SAGEConv", "GatedGraphConv", "GATConv", "GATv2Conv", "TransformerConv"],
)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_a_layer_without_relations_sees_one_list(device, name, self_pairs):
    ours, theirs = twins(lambda package: make_layer(package, name, {}), device)
    x, edges, _, batch = graphs(device)
    graph = ox.EdgesAndPairs(ox.Adjacency(edges, 11), ox.Complete(batch, self_pairs=self_pairs))
    both = torch.cat([edges, complete_edges(batch, self_pairs)], 1)
    assert_same_training_step(ours, theirs, lambda x: ours(x, graph), lambda x: theirs(x, both), x)
    torch.testing.assert_close(ox.nn.FullyAdjacent(theirs)(x, graph.to(device)), theirs(x, both))


@pytest.mark.parametrize("name", ["RGCNConv", "RGATConv"])
def test_a_pyg_layer_takes_the_pairs_as_one_more_relation(name):
    conv, (x, edges, types, batch) = randomized(getattr(pyg, name)(5, 6, 3)), graphs("cpu")
    graph = ox.EdgesAndPairs(ox.Adjacency(edges, 11, edge_type=types), ox.Complete(batch))
    pairs = complete_edges(batch)
    expected = conv(x, torch.cat([edges, pairs], 1), torch.cat([types, 0 * pairs[0] + 2]))
    torch.testing.assert_close(ox.nn.FullyAdjacent(conv)(x, graph), expected)


X, EDGES, FULL = torch.ones(2, 4), torch.tensor([[0], [1]]), ox.Complete.from_sizes([2])
BESIDE = ox.EdgesAndPairs(ox.Adjacency(EDGES, 2), FULL)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ox.nn.RGCNConv(4, 4, 2)(X, EDGES), ValueError, "needs edge_type"),
        (lambda: ox.nn.RGCNConv(4, 4, 2)(X, EDGES, EDGES[1] + 1), IndexError, "num_relations is 2"),
        (lambda: ox.nn.FiLMConv(4, 4, 2)(X, FULL, 2), ValueError, "cannot be relation 2"),
        (lambda: ox.nn.FiLMConv(4, 4, 2)(X, FULL, EDGES[0]), ValueError, "one number"),
        (lambda: ox.nn.FiLMConv(4, 4, 2)(X, BESIDE, EDGES[0]), ValueError, "to the Adjacency"),
        (lambda: ox.nn.RGCNConv(4, 4, 2, 1, 1), ValueError, "cannot be used together"),
        (lambda: ox.nn.RGCNConv(4, 4, 2, num_blocks=3), ValueError, "must divide"),
        (lambda: ox.nn.GATConv(4, 4, edge_dim=4)(X, BESIDE, X[:1]), ValueError, "no edge_attr"),
        (lambda: ox.nn.FullyAdjacent(pyg.CGConv(4, 1))(X, BESIDE), ValueError, "real edges too"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
