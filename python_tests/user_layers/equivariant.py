"""Layers that read coordinates, and move them or carry vectors."""

import math

import torch
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

from .cases import Case, taking


def segment_sum(values, segments, count):
    total = values.new_full((count, values.size(1)), 0)
    total.scatter_add_(0, segments.unsqueeze(-1).expand(-1, values.size(1)), values)
    return total


def segment_mean(values, segments, count):
    sizes = segment_sum(torch.ones_like(values), segments, count)
    return segment_sum(values, segments, count) / sizes.clamp(min=1)


class PlainEGNN(nn.Module):
    """EGNN without PyG. Its edges are a list of two tensors, and it reduces by the first."""

    def __init__(self, width, edge_width):
        super().__init__()
        act = nn.SiLU()
        self.phi_e = nn.Sequential(
            nn.Linear(2 * width + 1 + edge_width, width), act, nn.Linear(width, width), act
        )
        self.phi_x = nn.Sequential(nn.Linear(width, width), act, nn.Linear(width, 1, bias=False))
        self.phi_h = nn.Sequential(nn.Linear(2 * width, width), act, nn.Linear(width, width))
        self.gate = nn.Sequential(nn.Linear(width, 1), nn.Sigmoid())

    def messages(self, h, edge_index, squared, edge_attr):
        row, col = edge_index
        m = self.phi_e(torch.cat([h[row], h[col], squared, edge_attr], dim=1))
        return m * self.gate(m)

    def forward(self, h, edge_index, coord, edge_attr=None):
        row, col = edge_index
        offset = coord[row] - coord[col]
        m = self.messages(h, edge_index, torch.sum(offset**2, 1).unsqueeze(1), edge_attr)
        shift = torch.clamp(offset * self.phi_x(m), min=-100, max=100)
        coord = coord + segment_mean(shift, row, coord.size(0))
        h = h + self.phi_h(torch.cat([h, segment_sum(m, row, h.size(0))], dim=1))
        return h, coord, edge_attr


class TupleEGNN(MessagePassing):
    """EGNN whose message is a pair, with a reduction for each part."""

    def __init__(self, width, _):
        super().__init__(aggr="add")
        self.net = nn.Sequential(
            nn.Linear(2 * width + 1, width), nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width)
        )
        self.pull, self.renew = nn.Linear(width, 1), nn.Linear(2 * width, width)

    def forward(self, h, pos, edge_index):
        return self.propagate(edge_index, h=h, pos=pos)

    def message(self, h_i, h_j, pos_i, pos_j):
        rel = pos_i - pos_j
        distance = torch.norm(rel, dim=-1, keepdim=True)
        m = self.net(torch.cat([h_i, h_j, distance], dim=-1))
        return m, rel / (distance + 1) * self.pull(m).tanh()

    def aggregate(self, inputs, index, dim_size=None):
        m, moves = inputs
        return (
            scatter(m, index, dim=self.node_dim, dim_size=dim_size, reduce="sum"),
            scatter(moves, index, dim=self.node_dim, dim_size=dim_size, reduce="mean"),
        )

    def update(self, aggr_out, h, pos):
        m, moves = aggr_out
        return self.renew(torch.cat([h, m], dim=-1)), pos + moves


class PaiNNMessage(nn.Module):
    """Scalars and [N, 3, C] vectors, with a sine basis of the distance."""

    def __init__(self, width, basis, cutoff=6.0):
        super().__init__()
        self.width, self.cutoff = width, cutoff
        self.register_buffer("frequencies", torch.arange(1, basis + 1) * math.pi / cutoff)
        self.phi = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 3 * width))
        self.filter = nn.Linear(basis, 3 * width)

    def forward(self, x, vec, pos, edge_index):
        j, i = edge_index
        r = pos[j] - pos[i]
        d = torch.sqrt((r * r).sum(-1, keepdim=True) + 1e-4)
        envelope = torch.where(
            d < self.cutoff, 0.5 * torch.cos(d * math.pi / self.cutoff) + 0.5, 0.0
        )
        W = self.filter(torch.sin(d * self.frequencies) / d) * envelope
        scalar, keep, along = torch.split(self.phi(x)[j] * W, self.width, dim=-1)
        moved = vec[j] * keep.unsqueeze(1) + along.unsqueeze(1) * (r / d).unsqueeze(2)
        dx, dvec = torch.zeros_like(x), torch.zeros_like(vec)
        dx.index_add_(0, i, scalar)
        dvec.index_add_(0, i, moved)
        return x + dx, vec + dvec


class PairForces(nn.Module):
    """A learned spring on each edge, which pushes its two ends in opposite ways."""

    def __init__(self, width, _):
        super().__init__()
        self.stiffness = nn.Sequential(nn.Linear(width + 1, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, x, pos, edge_index):
        a, b = edge_index.unbind(0)
        rel = pos.index_select(0, b) - pos.index_select(0, a)
        squared = torch.einsum("ed,ed->e", rel, rel)
        force = self.stiffness(torch.cat((x[a] + x[b], squared[:, None]), 1)) * rel
        return torch.zeros_like(pos).index_add_(0, a, force).index_add_(0, b, -force)


def _with_edge_list(layer, p):
    return layer(p.x, [p.edge_index[0], p.edge_index[1]], p.pos, edge_attr=p.edge_attr)


CASES = {
    "plain EGNN": Case(PlainEGNN, _with_edge_list, edge_outputs=1),
    # torch's own second derivative of a norm is NaN at 0.
    "tuple EGNN": Case(TupleEGNN, taking("x", "pos", "edge_index"), twice_differentiable=False),
    "PaiNN": Case(PaiNNMessage, taking("x", "vectors", "pos", "edge_index")),
    "pair forces": Case(PairForces, taking("x", "pos", "edge_index")),
}
