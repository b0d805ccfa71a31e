"""Every layer with a fast form on 32 molecules, where the calls cost more than the arithmetic.

Ours builds its graph in every call, and PyG is handed its edges.
"""

import copy
import inspect

import pytest
import torch

import oversquash_ext as ox

import workloads
from layers import FUSED_ON_EDGES, LAYERS, RELATIONS
from racing import Target, forward_and_backward

WIDTHS = [32, 128]


def step(module, data, *graph):
    torch.manual_seed(0)
    return forward_and_backward(lambda x: module(x, *graph), [data.features()], module.parameters())


def listed(conv, edge_index, relations):
    """What the layer takes after its features."""
    count, device = edge_index.size(1), edge_index.device
    if "edge_type" in inspect.signature(conv.forward).parameters:
        return edge_index, torch.arange(count, device=device) % relations
    if type(conv).__name__ == "GINEConv":
        return edge_index, torch.zeros(count, conv.lin.in_channels, device=device)
    return (edge_index,)


def molecules(width, device):
    return workloads.load("molecules-32", device, width)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("layer", LAYERS)
def test_accelerated(race, device, layer, width):
    data, conv = molecules(width, device), LAYERS[layer](width).to(device)
    graph = listed(conv, data.edge_index, RELATIONS)
    ours = step(ox.accelerate(copy.deepcopy(conv)), data, *graph)
    peers = {"PyG": step(conv, data, *graph)}
    race(f"32 molecules of width {width}, edges", layer, ours, peers, cpu=Target(each=1))


class Stack(torch.nn.ModuleList):
    def forward(self, x, *graph):
        for conv in self:
            x = conv(x, *graph)
        return x


@pytest.mark.parametrize("layer", FUSED_ON_EDGES)
def test_four_accelerated_layers(race, device, layer):
    """As in a model, they share one sort."""
    data, stack = molecules(32, device), Stack(LAYERS[layer](32) for _ in range(4)).to(device)
    graph = listed(stack[0], data.edge_index, RELATIONS)
    ours = step(ox.accelerate(copy.deepcopy(stack)), data, *graph)
    race("32 molecules of width 32, four layers", layer, ours, {"PyG": step(stack, data, *graph)})


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("layer", LAYERS)
def test_fully_adjacent(race, device, layer, width):
    data, conv = molecules(width, device), LAYERS[layer](width).to(device)
    ours = step(ox.nn.FullyAdjacent(conv), data, data.batch)
    peers = {"PyG": step(conv, data, *listed(conv, data.complete_edges(), 1))}
    race(f"32 molecules of width {width}, FA", layer, ours, peers, cpu=Target(each=1))
