"""Whole layers, forward and backward. Ours starts from `batch` on every call."""

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext._common.measure import peak_bytes

import workloads
from layers import LAYERS
from racing import Target, forward_and_backward

COMMON = ["GCNConv", "GINConv", "SAGEConv", "GraphConv", "GatedGraphConv", "GATConv"]


def steps(layer, data, edge_index):
    conv, x = LAYERS[layer](data.width).to(edge_index.device), data.features()
    wrapped = ox.nn.FullyAdjacent(conv)
    return (
        forward_and_backward(lambda x: wrapped(x, data.batch), [x], conv.parameters()),
        {"PyG": forward_and_backward(lambda x: conv(x, edge_index), [x], conv.parameters())},
    )


@pytest.mark.parametrize("name", workloads.ALL_PAIRS)
@pytest.mark.parametrize(
    ("layer", "least"), [("GCNConv", [70, 600, 4000]), ("GATConv", [12, 100, 2000])]
)
def test_beside_complete_edges(race, device, layer, least, name):
    data = workloads.load(name, device)
    target = Target(named=dict(zip(workloads.ALL_PAIRS, least, strict=True)))
    race(f"FA {layer} / n² edges", name, *steps(layer, data, data.complete_edges()), cpu=target)


@pytest.mark.parametrize("name", workloads.ALL_PAIRS)
@pytest.mark.parametrize("layer", COMMON)
def test_beside_the_sparse_layer_it_replaces(race, device, layer, name):
    data = workloads.load(name, device)
    entrants = steps(layer, data, data.edge_index)
    race(f"FA {layer} / sparse", name, *entrants, cpu=Target(each=1), same_result=False)


def test_gat_on_a_million_nodes(race, report, device):
    """The target is at most 20 times the time of a tenth of the nodes, and under 4 GB."""
    layer = ox.nn.FullyAdjacent(LAYERS["GATConv"](64)).to(device)

    def step(nodes):
        x = torch.randn(nodes, 64, device=device)
        batch = torch.zeros(nodes, dtype=torch.int64, device=device)
        return forward_and_backward(lambda x: layer(x, batch), [x], layer.parameters())

    million, peers = step(1_000_000), {"100,000 nodes": step(100_000)}
    target = Target(each=1 / 20)
    race("FA GATConv / itself", "1,000,000 nodes", million, peers, cpu=target, same_result=False)
    inputs = 2 * 1_000_000 * 64 * 4  # x and the upstream gradient
    peak = (peak_bytes(million, torch.device(device)) + inputs) / 1e9
    report("FA GATConv / itself", "1,000,000 nodes", "peak GB", peak, at_most=4)
