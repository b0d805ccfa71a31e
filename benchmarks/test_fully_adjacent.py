"""Whole layers, forward and backward. Ours starts from `batch` on every call."""

import pytest
import torch_geometric.nn as pyg

import oversquash_ext as ox

import workloads
from racing import Target, forward_and_backward

LAYERS = {
    "GCNConv": lambda width: pyg.GCNConv(width, width),
    "GINConv": lambda width: pyg.GINConv(pyg.MLP([width, width, width])),
    "SAGEConv": lambda width: pyg.SAGEConv(width, width),
    "GraphConv": lambda width: pyg.GraphConv(width, width),
    "GatedGraphConv": lambda width: pyg.GatedGraphConv(width, 1),
}


def steps(layer, data, edge_index):
    conv, x = LAYERS[layer](data.width).to(edge_index.device), data.features()
    wrapped = ox.nn.FullyAdjacent(conv)
    return (
        forward_and_backward(lambda x: wrapped(x, data.batch), [x], conv.parameters()),
        {"PyG": forward_and_backward(lambda x: conv(x, edge_index), [x], conv.parameters())},
    )


@pytest.mark.parametrize("name", workloads.ALL_PAIRS)
def test_gcn_beside_complete_edges(race, device, name):
    data = workloads.load(name, device)
    target = Target(named={"molecules": 70, "peptides-32": 600, "cora": 4000})
    race("FA GCNConv / n² edges", name, *steps("GCNConv", data, data.complete_edges()), cpu=target)


@pytest.mark.parametrize("name", workloads.ALL_PAIRS)
@pytest.mark.parametrize("layer", LAYERS)
def test_beside_the_sparse_layer_it_replaces(race, device, layer, name):
    data = workloads.load(name, device)
    entrants = steps(layer, data, data.edge_index)
    race(f"FA {layer} / sparse", name, *entrants, cpu=Target(each=1), same_result=False)
