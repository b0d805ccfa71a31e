"""Layers for citation and social graphs. Their messages depend on the source alone."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import GCNConv, MessagePassing, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import degree

from .cases import Case, taking


class PlainGCN(nn.Module):
    def __init__(self, width, _):
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, width)))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x, edge_index):
        n = x.size(0)
        loops = torch.arange(n, device=x.device).unsqueeze(0).repeat(2, 1)
        row, col = torch.cat([edge_index, loops], dim=1)
        d = degree(col, n, dtype=x.dtype).pow(-0.5)
        support = x @ self.weight
        out = torch.zeros_like(support)
        out.index_add_(0, col, support[row] * (d[row] * d[col]).unsqueeze(1))
        return out + self.bias


class PlainSAGE(nn.Module):
    def __init__(self, width, _):
        super().__init__()
        self.own, self.neighbours = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, h, edge_index):
        src, dst = edge_index[0], edge_index[1]
        total = h.new_zeros(h.shape).index_add(0, dst, self.neighbours(h.index_select(0, src)))
        count = torch.bincount(dst, minlength=h.shape[0]).clamp(min=1)
        return F.elu(self.own(h) + total / count[:, None])


class PoolingSAGE(SAGEConv):
    """A stock layer with a network on each message."""

    def __init__(self, width, _):
        super().__init__(width, width, aggr="max")
        self.pool = nn.Sequential(nn.Linear(width, width), nn.ReLU())

    def message(self, x_j):
        return self.pool(x_j)


class ResidualGCN(GCNConv):
    """A stock layer with a forward around its own."""

    def __init__(self, width, _):
        super().__init__(width, width)
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, x, edge_index, edge_weight=None):
        return x + super().forward(self.layer_norm(x), edge_index, edge_weight).relu()


class LearnedHops(MessagePassing):
    """Several propagations with a learned coefficient for each, as in GPR-GNN."""

    def __init__(self, width, _, hops=3, alpha=0.2):
        super().__init__(aggr="add")
        self.lin = nn.Linear(width, width)
        self.gamma = nn.Parameter(alpha * (1 - alpha) ** torch.arange(hops + 1.0))

    def forward(self, x, edge_index, edge_weight=None):
        edge_index, norm = gcn_norm(edge_index, edge_weight, num_nodes=x.size(0), dtype=x.dtype)
        x = self.lin(x)
        out = self.gamma[0] * x
        for k in range(1, len(self.gamma)):
            x = self.propagate(edge_index, x=x, norm=norm)
            out = out + self.gamma[k] * x
        return out

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


CASES = {
    "plain GCN": Case(PlainGCN, taking("x", "edge_index"), source_only=True),
    "plain SAGE": Case(PlainSAGE, taking("x", "edge_index"), source_only=True),
    "SAGEConv subclass": Case(PoolingSAGE, taking("x", "edge_index"), source_only=True),
    "GCNConv subclass": Case(
        ResidualGCN, taking("x", "edge_index", "edge_weight"), source_only=True
    ),
    "learned hops": Case(LearnedHops, taking("x", "edge_index"), source_only=True),
}
