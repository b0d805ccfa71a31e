"""PyG's layers that have a fast form, each from a width to the same width."""

import torch
import torch_geometric.nn as pyg
from torch import nn

from workloads import HEADS

RELATIONS = 4


def _pna(width):
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification"]
    return pyg.PNAConv(width, width, aggregators, scalers, torch.tensor([0, 9, 2, 2, 5]))


LAYERS = {
    "GCNConv": lambda width: pyg.GCNConv(width, width),
    "SGConv": lambda width: pyg.SGConv(width, width, K=2),
    "APPNP": lambda width: pyg.APPNP(3, 0.1),
    "TAGConv": lambda width: pyg.TAGConv(width, width),
    "SAGEConv": lambda width: pyg.SAGEConv(width, width),
    "GraphConv": lambda width: pyg.GraphConv(width, width),
    "GINConv": lambda width: pyg.GINConv(pyg.MLP([width, width, width])),
    "GatedGraphConv": lambda width: pyg.GatedGraphConv(width, 1),
    "RGCNConv": lambda width: pyg.RGCNConv(width, width, RELATIONS),
    "FastRGCNConv": lambda width: pyg.FastRGCNConv(width, width, RELATIONS),
    "FiLMConv": lambda width: pyg.FiLMConv(width, width, RELATIONS),
    "GATConv": lambda width: pyg.GATConv(width, width // HEADS, HEADS),
    "GATv2Conv": lambda width: pyg.GATv2Conv(width, width // HEADS, HEADS),
    "TransformerConv": lambda width: pyg.TransformerConv(width, width // HEADS, HEADS),
    "EdgeConv": lambda width: pyg.EdgeConv(nn.Sequential(nn.Linear(2 * width, width), nn.ReLU())),
    "PNAConv": _pna,
}
FUSED_ON_EDGES = list(LAYERS)
LAYERS |= {
    "ChebConv": lambda width: pyg.ChebConv(width, width, 3),
    "GINEConv": lambda width: pyg.GINEConv(pyg.MLP([width, width, width]), edge_dim=RELATIONS),
    "GENConv": lambda width: pyg.GENConv(width, width),
    "ResGatedGraphConv": lambda width: pyg.ResGatedGraphConv(width, width),
}
