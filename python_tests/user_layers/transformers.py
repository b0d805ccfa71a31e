"""Attention on edges, written by hand."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import add_self_loops, remove_self_loops, scatter, softmax

from .cases import HEADS, Case, taking
from .long_range import through_data


def scatter_add(src, index, dim, out):
    """A stand-in for torch_scatter's, as code carries one to do without that package."""
    while index.dim() < src.dim():
        index = index.unsqueeze(-1)
    return out.scatter_add_(dim, index.expand(src.size()), src)


class ClampedAttention(nn.Module):
    """As in SAN and Exphormer: a clamped exponential, and sums into `out=` within the `Data`."""

    def __init__(self, width, edge_width):
        super().__init__()
        self.size = width // HEADS
        self.Q, self.K, self.V = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.E = nn.Linear(edge_width, width, bias=False)

    def attend(self, batch):
        keys = batch.keys_h[batch.edge_index[0].to(torch.long)]
        queries = batch.queries_h[batch.edge_index[1].to(torch.long)]
        score = torch.mul(torch.mul(keys, queries) / math.sqrt(self.size), batch.edges_h)
        score = torch.exp(score.sum(-1, keepdim=True).clamp(-5, 5))
        batch.weighted = torch.zeros_like(batch.values_h)
        message = batch.values_h[batch.edge_index[0]] * score
        scatter_add(message, batch.edge_index[1], dim=0, out=batch.weighted)
        batch.total = score.new_zeros(batch.size(0), HEADS, 1)
        scatter_add(score, batch.edge_index[1], dim=0, out=batch.total)

    def forward(self, batch):
        batch.queries_h = self.Q(batch.x).view(-1, HEADS, self.size)
        batch.keys_h = self.K(batch.x).view(-1, HEADS, self.size)
        batch.values_h = self.V(batch.x).view(-1, HEADS, self.size)
        batch.edges_h = self.E(batch.edge_attr).view(-1, HEADS, self.size)
        self.attend(batch)
        return (batch.weighted / (batch.total + 1e-6)).view(-1, HEADS * self.size)


class PairAttention(nn.Module):
    """As in GRIT: edge states scale and shift the scores, join the values, and are renewed."""

    def __init__(self, width, _):
        super().__init__()
        self.size = size = width // HEADS
        self.qkv, self.edge = nn.Linear(width, 3 * width), nn.Linear(width, 2 * width)
        self.score = nn.Parameter(torch.randn(size, HEADS, 1) / size)
        self.edge_value = nn.Parameter(torch.randn(size, HEADS, size) / size)
        self.dropout = nn.Dropout(0.2)

    def forward(self, batch):
        source, target = batch.edge_index
        q, k, v = self.qkv(batch.x).view(-1, 3, HEADS, self.size).unbind(1)
        e = self.edge(batch.edge_attr).view(-1, HEADS, 2 * self.size)
        pair = F.gelu((k[source] + q[target]) * e[:, :, : self.size] + e[:, :, self.size :])
        score = torch.einsum("ehd,dhc->ehc", pair, self.score).clamp(min=-5, max=5)
        alpha = self.dropout(softmax(score, target, num_nodes=batch.num_nodes))
        out = scatter(v[source] * alpha, target, dim=0, dim_size=batch.num_nodes)
        from_edges = scatter(pair * alpha, target, dim=0, dim_size=batch.num_nodes)
        batch.x = (out + torch.einsum("nhd,dhc->nhc", from_edges, self.edge_value)).flatten(1)
        batch.edge_attr = pair.flatten(1)
        return batch


class HandGAT(MessagePassing):
    """GAT as tutorials have it, with a score of the concatenated ends."""

    def __init__(self, width, _, dropout=0.1):
        super().__init__(aggr="add", node_dim=0)
        self.size, self.dropout = width // HEADS, dropout
        self.lin, self.bias = nn.Linear(width, width, bias=False), nn.Parameter(torch.zeros(width))
        self.att = nn.Parameter(torch.randn(1, HEADS, 2 * self.size) / self.size)

    def forward(self, x, edge_index):
        edge_index, _ = remove_self_loops(edge_index)
        edge_index, _ = add_self_loops(edge_index, num_nodes=x.size(0))
        return self.propagate(edge_index, x=self.lin(x).view(-1, HEADS, self.size))

    def message(self, edge_index_i, x_i, x_j, size_i):
        alpha = (torch.cat([x_i, x_j], dim=-1) * self.att).sum(dim=-1)
        alpha = softmax(F.leaky_relu(alpha, 0.2), edge_index_i, num_nodes=size_i)
        alpha = F.dropout(alpha, p=self.dropout, training=self.training)
        return x_j * alpha.view(-1, HEADS, 1)

    def update(self, aggr_out):
        return aggr_out.view(-1, HEADS * self.size) + self.bias


class EdgeUpdateAttention(MessagePassing):
    """GATv2's score in `edge_update`. The weights are returned for a look at them."""

    def __init__(self, width, edge_width):
        super().__init__(node_dim=0)
        self.left, self.right = nn.Linear(width, width), nn.Linear(width, width)
        self.edge = nn.Linear(edge_width, width, bias=False)
        self.att = nn.Parameter(torch.randn(HEADS, width // HEADS) / math.sqrt(width))

    def forward(self, x, edge_index, edge_attr):
        left, right = (lin(x).unflatten(1, (HEADS, -1)) for lin in (self.left, self.right))
        alpha = self.edge_updater(edge_index, x=(left, right), edge_attr=edge_attr)
        return self.propagate(edge_index, x=(left, right), alpha=alpha).flatten(1), alpha

    def edge_update(self, x_j, x_i, edge_attr, index, ptr, size_i):
        z = x_i + x_j + self.edge(edge_attr).view_as(x_j)
        return softmax((F.leaky_relu(z, 0.2) * self.att).sum(-1), index, ptr, size_i)

    def message(self, x_j, alpha):
        return alpha.unsqueeze(-1) * x_j


class PlainDotAttention(nn.Module):
    """Dot attention with a bias from the edge, and a softmax of its own."""

    def __init__(self, width, edge_width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.edge_bias = nn.Linear(edge_width, HEADS)

    def forward(self, x, edge_index, edge_attr):
        n = x.shape[0]
        src, dst = edge_index
        q, k, v = (part.reshape(n, HEADS, -1) for part in self.qkv(x).chunk(3, dim=-1))
        logits = torch.einsum("ehd,ehd->eh", q[dst], k[src]) * q.size(-1) ** -0.5
        logits = logits + self.edge_bias(edge_attr)
        top = logits.new_full((n, HEADS), float("-inf"))
        top.scatter_reduce_(0, dst[:, None].expand(-1, HEADS), logits.detach(), reduce="amax")
        weights = (logits - top[dst]).exp()
        total = x.new_zeros(n, HEADS).index_add_(0, dst, weights)
        weights = weights / total[dst]
        out = torch.zeros_like(v).index_add_(0, dst, weights[..., None] * v[src])
        return self.out(out.reshape(n, -1))


def _with_data(layer, p):
    return layer(Data(x=p.x, edge_index=p.edge_index, edge_attr=p.edge_attr, batch=p.batch))


CASES = {
    "Exphormer": Case(ClampedAttention, _with_data),
    "GRIT": Case(PairAttention, through_data, edge_outputs=1, has_dropout=True),
    "GAT by hand": Case(HandGAT, taking("x", "edge_index"), has_dropout=True),
    "edge_update": Case(
        EdgeUpdateAttention, taking("x", "edge_index", "edge_attr"), edge_outputs=1
    ),
    "plain attention": Case(PlainDotAttention, taking("x", "edge_index", "edge_attr")),
}
