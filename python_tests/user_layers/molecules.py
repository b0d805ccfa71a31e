"""Layers for molecular property prediction."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import add_self_loops, degree, scatter

from .cases import BOND_FEATURES, RELATIONS, Case, taking


class BondEncoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(count, width) for count in BOND_FEATURES)

    def forward(self, edge_attr):
        total = 0
        for column in range(edge_attr.shape[1]):
            total += self.tables[column](edge_attr[:, column])
        return total


class BondGIN(MessagePassing):
    """GIN in the style of the OGB baselines."""

    def __init__(self, width, _):
        super().__init__(aggr="add")
        self.bonds, self.eps = BondEncoder(width), nn.Parameter(torch.zeros(1))
        wide = 2 * width
        self.mlp = nn.Sequential(
            nn.Linear(width, wide), nn.BatchNorm1d(wide), nn.ReLU(), nn.Linear(wide, width)
        )

    def forward(self, x, edge_index, edge_attr):
        gathered = self.propagate(edge_index, x=x, edge_attr=self.bonds(edge_attr))
        return self.mlp(gathered + x * (self.eps + 1))

    def message(self, x_j, edge_attr):
        return F.relu(x_j + edge_attr)

    def update(self, aggr_out):
        return aggr_out


class BondGCN(MessagePassing):
    """GCN in the style of the OGB baselines: degrees by source, and a root embedding for loops."""

    def __init__(self, width, _):
        super().__init__(aggr="add")
        self.lin, self.root = nn.Linear(width, width), nn.Embedding(1, width)
        self.bonds = BondEncoder(width)

    def forward(self, x, edge_index, edge_attr):
        h = self.lin(x)
        row, col = edge_index
        deg = 1 + degree(row, h.size(0), dtype=h.dtype)
        scale = deg.pow(-0.5)
        scale[scale == float("inf")] = 0
        out = self.propagate(edge_index, h=h, e=self.bonds(edge_attr), norm=scale[row] * scale[col])
        return out + F.relu(h + self.root.weight) / deg.view(-1, 1)

    def message(self, h_j, e, norm):
        return norm.view(-1, 1) * F.relu(h_j + e)


class SelfLoopGIN(MessagePassing):
    """GIN as in pre-training code: loops are added as bonds of a type of their own."""

    def __init__(self, width, _):
        super().__init__()
        self.kind = nn.Embedding(BOND_FEATURES[0] + 1, width)
        self.direction = nn.Embedding(BOND_FEATURES[1], width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x, edge_index, edge_attr):
        edge_index = add_self_loops(edge_index, num_nodes=x.size(0))[0]
        loop_attr = torch.zeros(x.size(0), edge_attr.size(1))
        loop_attr[:, 0] = BOND_FEATURES[0]
        edge_attr = torch.cat(
            (edge_attr, loop_attr.to(edge_attr.device).to(edge_attr.dtype)), dim=0
        )
        embedded = self.kind(edge_attr[:, 0]) + self.direction(edge_attr[:, 1])
        return self.propagate(edge_index, x=x, edge_attr=embedded)

    def message(self, x_j, edge_attr):
        return x_j + edge_attr

    def update(self, aggr_out):
        return self.mlp(aggr_out)


class ContinuousFilter(MessagePassing):
    """SchNet's interaction: a filter from the expanded distance, with a cosine cutoff."""

    def __init__(self, width, gaussians, cutoff=6.0):
        super().__init__(aggr="add")
        self.cutoff, self.sharpness = cutoff, 0.5 * (gaussians / cutoff) ** 2
        self.register_buffer("centres", torch.linspace(0, cutoff, gaussians))
        self.filter = nn.Sequential(
            nn.Linear(gaussians, width), nn.Softplus(), nn.Linear(width, width)
        )
        self.before, self.after = nn.Linear(width, width, bias=False), nn.Linear(width, width)

    def forward(self, x, pos, edge_index):
        row, col = edge_index
        distance = (pos[row] - pos[col]).pow(2).sum(dim=-1).clamp(min=1e-8).sqrt()
        expanded = torch.exp(
            -self.sharpness * (distance.view(-1, 1) - self.centres.view(1, -1)) ** 2
        )
        envelope = (
            0.5 * (1 + torch.cos(math.pi * distance / self.cutoff)) * (distance < self.cutoff)
        )
        W = self.filter(expanded) * envelope.view(-1, 1)
        return x + self.after(self.propagate(edge_index, x=self.before(x), W=W))

    def message(self, x_j, W):
        return x_j * W


class RecurrentMPNN(MessagePassing):
    """A network on both ends and the bond, then a GRU."""

    def __init__(self, width, edge_width):
        super().__init__(aggr="mean")
        self.net = nn.Sequential(
            nn.Linear(2 * width + edge_width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.gru = nn.GRUCell(width, width)

    def forward(self, h, edge_index, edge_attr):
        return self.propagate(edge_index, h=h, edge_attr=edge_attr)

    def message(self, h_i, h_j, edge_attr):
        return self.net(torch.cat([h_i, h_j, edge_attr], dim=-1))

    def update(self, aggr_out, h):
        return self.gru(aggr_out, h)


class DirectedBonds(MessagePassing):
    """States on directed bonds, refreshed from what reaches their source, as in CMPNN."""

    def __init__(self, width, edge_width):
        super().__init__(aggr=None)
        self.start = nn.Linear(width + edge_width, width, bias=False)
        self.step, self.read = nn.Linear(width, width), nn.Linear(2 * width, width)

    def forward(self, x, edge_index, edge_attr):
        source = edge_index[0]
        first = torch.tanh(self.start(torch.cat([x[source], edge_attr], dim=1)))
        arrived = self.propagate(edge_index, state=first, size=(len(x), len(x)))
        second = F.relu(first + self.step(arrived[source]))
        arrived = self.propagate(edge_index, state=second, size=(len(x), len(x)))
        return self.read(torch.cat([x, arrived], dim=1))

    def message(self, state):
        return state

    def aggregate(self, inputs, index, dim_size=None):
        mean = scatter(inputs, index, 0, dim_size, "mean")
        return mean * scatter(inputs, index, 0, dim_size, "max")


class ScaledAggregators(MessagePassing):
    """PNA by hand: four reductions of one message, and scalers from the degree."""

    def __init__(self, width, edge_width, typical_log_degree=1.3):
        super().__init__(aggr=None, node_dim=0)
        self.delta = typical_log_degree
        self.pre, self.post = nn.Linear(2 * width + edge_width, width), nn.Linear(9 * width, width)

    def forward(self, x, edge_index, edge_attr):
        return self.post(torch.cat([x, self.propagate(edge_index, x=x, edge_attr=edge_attr)], -1))

    def message(self, x_i, x_j, edge_attr):
        return self.pre(torch.cat([x_i, x_j, edge_attr], dim=-1))

    def aggregate(self, inputs, index, dim_size=None):
        mean, top, bottom = (
            scatter(inputs, index, dim=0, dim_size=dim_size, reduce=how)
            for how in ("mean", "max", "min")
        )
        square = scatter(inputs * inputs, index, dim=0, dim_size=dim_size, reduce="mean")
        std = torch.sqrt(torch.relu(square - mean * mean) + 1e-5)
        out = torch.cat([mean, top, bottom, std], dim=-1)
        deg = degree(index, dim_size, dtype=inputs.dtype).view(-1, 1)
        return torch.cat([out, out * (torch.log(deg + 1) / self.delta)], dim=-1)


class TypedBonds(nn.Module):
    """Each bond type scales the source's channels."""

    def __init__(self, width, _):
        super().__init__()
        self.relation = nn.Parameter(torch.randn(RELATIONS, width))
        self.lin, self.loop = nn.Linear(width, width, bias=False), nn.Linear(width, width)

    def forward(self, x, edge_index, edge_type):
        head, tail = edge_index
        messages = self.lin(x[head] * self.relation[edge_type])
        index = tail.view(-1, 1).expand_as(messages)
        mean = torch.zeros_like(x).scatter_reduce(0, index, messages, "mean", include_self=False)
        return torch.tanh(mean + self.loop(x))


CASES = {
    "OGB GIN": Case(BondGIN, taking("x", "edge_index", "bonds")),
    "OGB GCN": Case(BondGCN, taking("x", "edge_index", "bonds")),
    "self-loop GIN": Case(SelfLoopGIN, taking("x", "edge_index", "bonds")),
    "SchNet": Case(ContinuousFilter, taking("x", "pos", "edge_index")),
    "MPNN": Case(RecurrentMPNN, taking("x", "edge_index", "edge_attr")),
    "directed bonds": Case(DirectedBonds, taking("x", "edge_index", "edge_attr")),
    "PNA by hand": Case(ScaledAggregators, taking("x", "edge_index", "edge_attr")),
    "typed bonds": Case(TypedBonds, taking("x", "edge_index", "edge_type")),
}
