"""Layers that no rule was tuned for. One that a rule is tuned for moves to its field's file."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GraphConv, MessagePassing, TransformerConv
from torch_geometric.utils import add_remaining_self_loops, degree, scatter, softmax

from .cases import HEADS, RELATIONS, Case, taking


class InitialResidual(MessagePassing):
    """GCNII, with a normalisation of its own."""

    def __init__(self, width, _, alpha=0.1, beta=0.4):
        super().__init__(aggr="add")
        self.alpha, self.beta, self.lin = alpha, beta, nn.Linear(width, width, bias=False)

    @staticmethod
    def normalise(edge_index, count, dtype):
        weight = torch.ones((edge_index.size(1),), dtype=dtype, device=edge_index.device)
        edge_index, weight = add_remaining_self_loops(edge_index, weight, 1.0, count)
        row, col = edge_index
        root = scatter(weight, col, dim=0, dim_size=count, reduce="sum").pow(-0.5)
        root.masked_fill_(root == float("inf"), 0)
        return edge_index, root[row] * weight * root[col]

    def forward(self, x, edge_index):
        edge_index, norm = self.normalise(edge_index, x.size(0), x.dtype)
        mixed = (1 - self.alpha) * self.propagate(edge_index, x=x, norm=norm) + self.alpha * x
        return (1 - self.beta) * mixed + self.beta * self.lin(mixed)

    def message(self, x_j, norm):
        return norm.unsqueeze(-1) * x_j


class BothDirections(nn.Module):
    """Means over in-neighbours and over out-neighbours, each with a network on the sender."""

    def __init__(self, width, _):
        super().__init__()
        self.along = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.against = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.merge = nn.Linear(3 * width, width)

    @staticmethod
    def mean(messages, receivers, count):
        total = torch.zeros(count, messages.size(-1), dtype=messages.dtype, device=messages.device)
        total.index_add_(0, receivers, messages)
        seen = torch.zeros(count, dtype=messages.dtype, device=messages.device)
        seen.scatter_add_(0, receivers, torch.ones_like(receivers, dtype=messages.dtype))
        return total / seen.clamp_min(1.0).unsqueeze(-1)

    def forward(self, x, edge_index):
        u, v = edge_index[0, :], edge_index[1, :]
        incoming = self.mean(self.along(x[u, :]), v, len(x))
        outgoing = self.mean(self.against(x[v, :]), u, len(x))
        return self.merge(torch.cat([x, incoming, outgoing], -1))


class GatedSenders(GraphConv):
    """A stock layer in which each sender decides how much it says."""

    def __init__(self, width, _):
        super().__init__(width, width, aggr="mean")
        self.volume = nn.Linear(width, 1)

    def message(self, x_j, edge_weight):
        return edge_weight.view(-1, 1) * torch.sigmoid(self.volume(x_j)) * x_j


class Crystal(nn.Module):
    """CGCNN's convolution, with BatchNorm before the gate."""

    def __init__(self, width, edge_width):
        super().__init__()
        self.full = nn.Linear(2 * width + edge_width, 2 * width)
        self.inner, self.outer = nn.BatchNorm1d(2 * width), nn.BatchNorm1d(width)

    def forward(self, x, edge_index, edge_attr):
        neighbour, centre = edge_index
        z = self.inner(self.full(torch.cat([x[centre], x[neighbour], edge_attr], dim=1)))
        gate, core = z.chunk(2, dim=1)
        summed = scatter(gate.sigmoid() * F.softplus(core), centre, dim=0, dim_size=x.size(0))
        return F.softplus(x + self.outer(summed))


class Attentive(MessagePassing):
    """AttentiveFP's first step: bonds join the neighbour before it is scored."""

    def __init__(self, width, edge_width):
        super().__init__(aggr="add")
        self.join, self.align = nn.Linear(width + edge_width, width), nn.Linear(2 * width, 1)
        self.attend, self.gru = nn.Linear(width, width), nn.GRUCell(width, width)
        self.drop = nn.Dropout(0.2)

    def forward(self, x, edge_index, edge_attr):
        return self.gru(F.elu(self.propagate(edge_index, x=x, edge_attr=edge_attr)), x)

    def message(self, x_i, x_j, edge_attr, index, ptr, size_i):
        neighbour = F.leaky_relu_(self.join(torch.cat([x_j, edge_attr], dim=-1)))
        score = F.leaky_relu(self.align(torch.cat([x_i, neighbour], dim=-1)))
        return self.drop(softmax(score, index, ptr, size_i)) * self.attend(neighbour)


class SoftmaxGEN(MessagePassing):
    """DeeperGCN's softmax aggregation with a learned temperature, and typed edges."""

    def __init__(self, width, _):
        super().__init__(aggr=None)
        self.kinds, self.t = nn.Embedding(RELATIONS, width), nn.Parameter(torch.ones(1))
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU())

    def forward(self, x, edge_index, edge_type):
        return self.mlp(x + self.propagate(edge_index, x=x, kind=self.kinds(edge_type)))

    def message(self, x_j, kind):
        return F.relu(x_j + kind) + 1e-7

    def aggregate(self, inputs, index, dim_size=None):
        share = softmax(inputs * self.t, index, num_nodes=dim_size, dim=self.node_dim)
        return scatter(inputs * share, index, self.node_dim, dim_size, "sum")


class SignedFrequencies(MessagePassing):
    """FAGCN: a signed gate of both ends, times the symmetric norm."""

    def __init__(self, width, _):
        super().__init__(aggr="add")
        self.gate = nn.Linear(2 * width, 1)

    def forward(self, data):
        h, (row, col) = data.x, data.edge_index
        d = degree(col, data.num_nodes, h.dtype).clamp(min=1).rsqrt()
        g = torch.tanh(self.gate(torch.cat([h[row], h[col]], dim=1))).squeeze(-1)
        return 0.3 * h + self.propagate(data.edge_index, x=h, coefficient=g * d[row] * d[col])

    def message(self, x_j, coefficient):
        return coefficient[:, None] * x_j


class RadialTransformer(MessagePassing):
    """As in TorchMD-NET: SiLU in place of a softmax, and keys and values filtered by distance."""

    def __init__(self, width, basis):
        super().__init__(aggr="add", node_dim=0)
        self.size = width // HEADS
        self.register_buffer("means", torch.linspace(0.01, 1, basis))
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.dk, self.dv = nn.Linear(basis, width), nn.Linear(basis, width)
        self.out = nn.Linear(width, width)

    def forward(self, x, pos, edge_index):
        r = ((pos[edge_index[0]] - pos[edge_index[1]]).square().sum(1) + 1e-4).sqrt()
        basis = torch.exp(-20 * (torch.exp(-r).unsqueeze(-1) - self.means) ** 2)
        q, k, v = self.qkv(self.norm(x)).reshape(-1, HEADS, 3 * self.size).split(self.size, dim=2)
        dk = F.silu(self.dk(basis)).reshape(-1, HEADS, self.size)
        dv = F.silu(self.dv(basis)).reshape(-1, HEADS, self.size)
        out = self.propagate(edge_index, q=q, k=k, v=v, dk=dk, dv=dv, r=r)
        return x + self.out(out.reshape(x.shape))

    def message(self, q_i, k_j, v_j, dk, dv, r):
        weight = F.silu((q_i * k_j * dk).sum(dim=-1)) * torch.exp(-r / 4).unsqueeze(1)
        return v_j * dv * weight.unsqueeze(2)


class Particles(nn.Module):
    """A particle simulator's step. It makes edge states from positions, and keeps the last."""

    def __init__(self, width, _):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(4, width), nn.ReLU())
        self.sender, self.receiver, self.relation = (nn.Linear(width, width) for _ in range(3))
        self.effect, self.node = nn.Linear(width, width), nn.Linear(2 * width, width)

    def forward(self, x, pos, edge_index):
        s, r = edge_index
        offset = (pos[s] - pos[r]) / 2.5
        e = self.encode(torch.cat([offset, offset.pow(2).sum(-1, keepdim=True)], dim=-1))
        hidden = self.relation(e)
        hidden += self.sender(x)[s]
        hidden += self.receiver(x)[r]
        effect = self.effect(torch.relu(hidden))
        total = torch.index_add(torch.zeros_like(x), 0, r, effect)
        return x + self.node(torch.hstack([x, total])), effect


class EdgesThenNodes(MessagePassing):
    """Renews the edge states in `edge_update`, then sends them under several aggregations."""

    def __init__(self, width, _):
        super().__init__(aggr=["sum", "max"])
        self.edge_net = nn.Sequential(
            nn.Linear(3 * width, width), nn.GELU(), nn.Linear(width, width)
        )
        self.edge_norm, self.node_net = nn.LayerNorm(width), nn.Linear(3 * width, width)

    def forward(self, graph):
        e = self.edge_updater(graph.edge_index, x=graph.x, e=graph.edge_attr)
        received = self.propagate(graph.edge_index, x=graph.x, e=e)
        x = graph.x + self.node_net(torch.cat([graph.x, received], dim=-1))
        return Data(x=x, edge_index=graph.edge_index, edge_attr=e)

    def edge_update(self, x_i, x_j, e):
        return self.edge_norm(e + self.edge_net(torch.cat([x_i, x_j, e], dim=-1)))

    def message(self, e):
        return e


class VectorAttention(nn.Module):
    """Point Transformer: a weight for each channel, from differences of features and positions."""

    def __init__(self, width, _):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.delta = nn.Sequential(nn.Linear(3, width), nn.ReLU(True), nn.Linear(width, width))
        self.gamma = nn.Sequential(nn.ReLU(), nn.Linear(width, width))

    def forward(self, x, pos, edge_index):
        j, i = edge_index
        delta = self.delta(pos[i] - pos[j])
        weight = softmax(self.gamma(self.q(x)[i] - self.k(x)[j] + delta), i, num_nodes=len(x))
        return x + scatter(weight * (self.v(x)[j] + delta), i, dim_size=len(x))


class CosineTransformer(TransformerConv):
    """A stock layer whose scores are cosines at a learned temperature."""

    def __init__(self, width, edge_width):
        super().__init__(width, width // HEADS, HEADS, edge_dim=edge_width)
        self.log_scale = nn.Parameter(torch.full((HEADS,), math.log(3.0)))

    def message(self, query_i, key_j, value_j, edge_attr, index, ptr, size_i):
        edge = self.lin_edge(edge_attr).view(-1, self.heads, self.out_channels)
        cosine = (F.normalize(query_i, dim=-1) * F.normalize(key_j, dim=-1)).sum(dim=-1)
        alpha = softmax(cosine * self.log_scale.exp(), index, ptr, size_i)
        self._alpha = alpha
        return (value_j + edge) * alpha.view(-1, self.heads, 1)


class Mixture(nn.Module):
    """MoNet: Gaussians of the edge's coordinates mix several maps of the source."""

    def __init__(self, width, edge_width, kernels=3):
        super().__init__()
        self.kernels, self.pseudo = kernels, nn.Linear(edge_width, 2)
        self.mu = nn.Parameter(0.3 * torch.randn(kernels, 2))
        self.precision = nn.Parameter(torch.ones(kernels, 2))
        self.maps = nn.Linear(width, kernels * width, bias=False)

    def forward(self, x, edge_index, edge_attr):
        src, dst = edge_index
        u = self.pseudo(edge_attr).tanh().unsqueeze(1)
        weight = torch.exp(-0.5 * (((u - self.mu) * self.precision) ** 2).sum(-1))
        mapped = self.maps(x).view(x.size(0), self.kernels, -1)
        messages = torch.einsum("ek,ekc->ec", weight, mapped[src])
        out = torch.zeros_like(x)
        out.scatter_add_(0, dst.unsqueeze(1).expand(-1, x.size(1)), messages)
        return F.relu(out)


class Modulated(MessagePassing):
    """The edge scales and shifts the source, and messages flow against the edges."""

    def __init__(self, width, edge_width):
        super().__init__(aggr="mean", flow="target_to_source")
        self.film, self.lin = nn.Linear(edge_width, 2 * width), nn.Linear(width, width)

    def forward(self, x, edge_index, edge_attr):
        scale, shift = self.film(edge_attr).chunk(2, dim=-1)
        return x + self.propagate(edge_index, x=x, scale=scale, shift=shift)

    def message(self, x_j, scale, shift):
        return F.silu((1 + scale) * self.lin(x_j) + shift)


def _with_data(layer, p):
    return layer(Data(x=p.x, edge_index=p.edge_index, batch=p.batch))


def _to_new_data(layer, p):
    data = layer(Data(x=p.x, edge_index=p.edge_index, edge_attr=p.edge_state))
    return data.x, data.edge_attr


_NODES, _FEATURES = taking("x", "edge_index"), taking("x", "edge_index", "edge_attr")
_POSITIONS = taking("x", "pos", "edge_index")
CASES = {
    "GCNII": Case(InitialResidual, _NODES, source_only=True),
    "both directions": Case(BothDirections, _NODES, source_only=True),
    "GraphConv subclass": Case(
        GatedSenders, taking("x", "edge_index", "edge_weight"), source_only=True
    ),
    "CGCNN": Case(Crystal, _FEATURES),
    "AttentiveFP": Case(Attentive, _FEATURES, has_dropout=True),
    "DeeperGCN": Case(SoftmaxGEN, taking("x", "edge_index", "edge_type")),
    "FAGCN": Case(SignedFrequencies, _with_data),
    "TorchMD": Case(RadialTransformer, _POSITIONS),
    "particles": Case(Particles, _POSITIONS, edge_outputs=1),
    "edges then nodes": Case(EdgesThenNodes, _to_new_data, edge_outputs=1),
    "Point Transformer": Case(VectorAttention, _POSITIONS),
    "TransformerConv subclass": Case(CosineTransformer, _FEATURES),
    "MoNet": Case(Mixture, _FEATURES),
    "modulated": Case(Modulated, _FEATURES),
}
