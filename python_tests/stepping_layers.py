"""Users' layers of several steps. Given a list of graphs, each takes one for each step."""

import copy

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter, softmax

STEPS = 3


def each_step(edge_index, prepare=lambda edges: edges):
    if isinstance(edge_index, list):
        return map(prepare, edge_index)
    return [prepare(edge_index)] * STEPS


def by_swapping_edges(conv, x, edge_index, pairs, chosen, weight=None):
    """Hands the chosen calls of `propagate` the edges and weights of a run on `pairs`."""
    on_pairs, calls, other = [], iter(range(100)), copy.deepcopy(conv)
    other.register_propagate_forward_pre_hook(lambda _, inputs: on_pairs.append(inputs))
    other(x, pairs, None if weight is None else weight.new_ones(pairs.size(1)))

    def swap(_, inputs):
        edges, size, values = on_pairs[step := next(calls)]
        return (edges, size, values | {"x": inputs[2]["x"]}) if step in chosen else None

    with conv.register_propagate_forward_pre_hook(swap):
        return conv(x, edge_index, weight)


class PageRank(pyg.MessagePassing):
    """It normalises once, before its loop."""

    def __init__(self):
        super().__init__("add")
        self.shares = nn.Parameter(torch.rand(STEPS))

    def forward(self, x, edge_index):
        def normalised(edges):
            return gcn_norm(edges, None, len(x), dtype=x.dtype)

        out = x
        for step, (edges, norm) in enumerate(each_step(edge_index, normalised)):
            x = self.propagate(edges, x=x, norm=norm)
            out = out + self.shares[step] * x
        return out

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class Recurrent(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.lin, self.cell, self.dropout = nn.Linear(5, 5), nn.GRUCell(5, 5), dropout
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x, edge_index):
        for row, col in each_step(edge_index):
            x = F.dropout(self.norm(x), self.dropout, self.training)
            heard = torch.zeros_like(x)
            heard.index_add_(0, col, self.lin(x)[row])
            x = self.cell(heard, x)
        return x


class BothWays(nn.Module):
    """Two reductions side by side in each step, one of them a mean, and changes in place."""

    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(5, 5)

    def forward(self, x, edge_index):
        for edges in each_step(edge_index):
            out = scatter(x[edges[0]], edges[1], 0, len(x), "mean")
            out += scatter(self.lin(x)[edges[1]], edges[0], 0, len(x), "sum")
            x = out.tanh()
        return x


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(5, 5)

    def forward(self, x, edge_index):
        for row, col in each_step(edge_index):
            weights = softmax((self.query(x)[col] * x[row]).sum(1), col, num_nodes=len(x))
            x = x + scatter(weights.unsqueeze(1) * x[row], col, 0, len(x))
        return x


class Unrolled(pyg.MessagePassing):
    def __init__(self):
        super().__init__("max")
        self.lin = nn.Linear(5, 5)

    def forward(self, x, edge_index):
        first, second, third = each_step(edge_index)
        x = self.propagate(second, x=self.lin(self.propagate(first, x=x) + x))
        return self.propagate(third, x=x.sin())


class DividesLater(nn.Module):
    """Its degrees, found once, belong to no one step."""

    def forward(self, x, edge_index):
        row, col = edge_index
        degree = col.bincount(minlength=len(x)).clamp(min=1).unsqueeze(1)
        for _ in range(STEPS):
            x = torch.zeros_like(x).index_add_(0, col, x[row]) / degree
        return x


LAYERS = [PageRank, Recurrent, BothWays, Attending, Unrolled]
