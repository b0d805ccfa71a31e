import copy

import networkx as nx
import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Batch, Data

import oversquash_ext as ox
from oversquash_ext.diagnostics import dirichlet_energy, jacobian_sensitivity

from topology_support import batched, tensors

GRAPHS = [nx.path_graph(6), nx.disjoint_union(nx.lollipop_graph(3, 2), nx.path_graph(2))]
EDGES, NODES, BATCH = batched(GRAPHS)


def features():
    return torch.randn(NODES, 3, dtype=torch.float64)


def by_hop(function, x, graph=None):
    """From the whole Jacobian."""
    jacobian = torch.autograd.functional.jacobian(function, x).square().sum((1, 3)).sqrt()
    norms = {}
    for target, found in nx.shortest_path_length(graph or nx.disjoint_union_all(GRAPHS)):
        for source, hops in found.items():
            norms.setdefault(hops, []).append(jacobian[target, source].item())
    return [np.mean(norms[hops]) for hops in range(len(norms))]


class Classifier(nn.Module):
    def __init__(self, embed=None):
        super().__init__()
        self.embed = embed or nn.Identity()
        self.convs = nn.ModuleList([ox.nn.GATConv(3, 3), ox.nn.GCNConv(3, 2)])

    def nodes(self, x, edge_index):
        return self.convs[1](self.convs[0](x, edge_index).tanh(), edge_index)

    def forward(self, data):
        h = self.nodes(self.embed(data.x), data.edge_index)
        return pyg.global_add_pool(h.relu_(), data.batch)


MODELS = {
    "GCN": lambda: pyg.GCN(3, 4, 3, dropout=0.5, norm="batch_norm"),
    "GIN + FA": lambda: ox.fully_adjacent(pyg.GIN(3, 4, 2)),
    "accelerated GAT": lambda: ox.accelerate(pyg.GAT(3, 4, 2)),
    "GPSLayer": lambda: ox.nn.GPSLayer(3, ox.nn.SAGEConv(3, 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_sensitivity_against_the_whole_jacobian(name):
    model, x = MODELS[name]().double(), features()
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        value, error = jacobian_sensitivity(model, x, EDGES, batch=BATCH)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), before)
    np.testing.assert_allclose(value, by_hop(lambda x: model.eval()(x, EDGES, batch=BATCH), x))
    assert not error.any()
    assert (value[-1] > 0) == (name in ("GIN + FA", "GPSLayer"))


@pytest.mark.parametrize("integers", [False, True])
def test_a_graph_level_model_that_takes_a_batch_object(integers):
    model = Classifier(nn.Embedding(5, 3) if integers else None).double()
    x = torch.randint(5, (NODES,)) if integers else features()
    parts = zip(x.split([6, 7]), GRAPHS, strict=True)
    data = Batch.from_data_list([Data(own, tensors(graph)[0]) for own, graph in parts])
    start = model.embed(x).detach()
    found = jacobian_sensitivity(model, data).value
    np.testing.assert_allclose(found, by_hop(lambda x: model.nodes(x, EDGES), start))
    first = jacobian_sensitivity(model, data, layer="convs.0").value
    np.testing.assert_allclose(first, by_hop(lambda x: model.convs[0](x, EDGES), start))


def test_a_layer_on_an_adjacency_with_a_batch_that_it_does_not_take():
    layer, x = ox.nn.GCNConv(3, 2).double(), features()
    found = jacobian_sensitivity(layer, x, ox.Adjacency(EDGES, NODES), batch=BATCH)
    np.testing.assert_allclose(found.value, by_hop(lambda x: layer(x, EDGES), x))


def test_sampled_sensitivities_hold_the_truth_about_95_times_in_100():
    graphs = [nx.random_labeled_tree(size, seed=0) for size in (10, 40, 80)]
    edge_index, nodes, batch = batched(graphs)
    model, x = ox.nn.GCNConv(1, 1), torch.randn(nodes, 1)
    truth = jacobian_sensitivity(model, x, edge_index, batch=batch, samples=80).value[1]
    found = [
        jacobian_sensitivity(model, x, edge_index, batch=batch, samples=16, seed=seed)
        for seed in range(100)
    ]
    assert 0.85 < np.mean([abs(value[1] - truth) <= error[1] for value, error in found]) < 1


def test_energy_is_the_rayleigh_quotient_of_each_layers_output():
    model, x = pyg.GCN(3, 4, 2).double(), features()
    looped = nx.to_numpy_array(nx.disjoint_union_all(GRAPHS)) + np.eye(NODES)
    degrees = looped.sum(0)
    laplacian = np.diag(degrees) - looped
    with torch.no_grad():
        states = [state.numpy() for state in (x, model.convs[0](x, EDGES), model(x, EDGES))]
    for by_degree in (True, False):
        scaled = [h / degrees[:, None] ** (0.5 * by_degree) for h in states]
        expected = [np.trace(h.T @ laplacian @ h) / (degrees @ h**2).sum() for h in scaled]
        found = dirichlet_energy(model, x, EDGES, by_degree=by_degree)
        assert list(found) == ["input", "convs.0", "convs.1"]
        np.testing.assert_allclose(list(found.values()), expected)


def test_energy_falls_to_zero_under_repeated_smoothing():
    class Smooth(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.APPNP(40, alpha=0)

        def forward(self, x, edge_index):
            return self.conv(self.conv(x, edge_index), edge_index)

    found = dirichlet_energy(Smooth(), features() + 1, EDGES)
    assert found["input"] > 0.1
    assert found["conv#2"] < found["conv"] < 1e-3


def test_a_gps_block_is_one_layer_and_any_module_can_be_named():
    block = pyg.GPSConv(3, pyg.GCNConv(3, 3))
    model = pyg.Sequential(
        "x, edge_index, batch", [(block, "x, edge_index, batch -> x"), nn.ReLU()]
    )
    inputs = model.double(), features(), EDGES, BATCH
    assert list(dirichlet_energy(*inputs)) == ["input", "module_0"]
    assert list(dirichlet_energy(*inputs, layers="module_1")) == ["input", "module_1"]


class Detached(nn.Module):
    def forward(self, x, edge_index):
        return x.detach()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jacobian_sensitivity(Detached(), x), "x and edge_index"),
        (lambda x: jacobian_sensitivity(Detached(), x, EDGES), "no gradient"),
        (lambda x: jacobian_sensitivity(Detached(), x.long(), EDGES), "x holds integers"),
        (lambda x: jacobian_sensitivity(Classifier(), x, EDGES, layer="last"), "convs.0, convs.1"),
        (lambda x: dirichlet_energy(Detached(), x, EDGES), "no layer returned"),
        (lambda x: dirichlet_energy(Detached(), Data(edge_index=EDGES)), "x must be a tensor"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(features())
