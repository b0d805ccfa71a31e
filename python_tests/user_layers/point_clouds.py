"""Layers for point clouds and particle jets."""

import torch
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import remove_self_loops

from .cases import Case, taking


class NormedEdgeConv(MessagePassing):
    """EdgeConv with BatchNorm on the messages, as in DGCNN and ParticleNet."""

    def __init__(self, width, _):
        super().__init__(aggr="max")
        self.mlp = nn.Sequential(
            nn.Linear(2 * width, width, bias=False),
            nn.BatchNorm1d(width),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Linear(width, width),
        )

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.mlp(torch.cat([x_i, x_j - x_i], dim=1))


class MaxRelative(nn.Module):
    """The largest difference to a neighbour, as in DeepGCNs and Vision GNN."""

    def __init__(self, width, _):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(2 * width, width), nn.GELU())

    def forward(self, x, edge_index):
        edge_index, _ = remove_self_loops(edge_index)
        relative = x[edge_index[0]] - x[edge_index[1]]
        index = edge_index[1].unsqueeze(-1).expand_as(relative)
        top = torch.zeros_like(x).scatter_reduce_(0, index, relative, "amax", include_self=False)
        return self.mlp(torch.cat([x, top], dim=1))


CASES = {
    "EdgeConv BatchNorm": Case(NormedEdgeConv, taking("x", "edge_index")),
    "max relative": Case(MaxRelative, taking("x", "edge_index")),
}
