"""Processors of mesh simulators and weather models."""

import torch
from torch import nn
from torch_geometric.nn import MessagePassing, MetaLayer
from torch_geometric.utils import scatter

from .cases import Case, taking


def block(inputs, width, act=nn.ReLU):
    return nn.Sequential(
        nn.Linear(inputs, width), act(), nn.Linear(width, width), nn.LayerNorm(width)
    )


class MeshBlock(nn.Module):
    """MeshGraphNet's step, with residuals on nodes and edges."""

    def __init__(self, width, _):
        super().__init__()
        self.edge_net, self.node_net = block(3 * width, width), block(2 * width, width)

    def forward(self, x, edge_index, edge_attr):
        senders, receivers = edge_index
        parts = [torch.index_select(x, 0, senders), torch.index_select(x, 0, receivers), edge_attr]
        new_edges = self.edge_net(torch.cat(parts, dim=-1))
        received = torch.zeros(x.shape[0], new_edges.shape[1], dtype=x.dtype, device=x.device)
        received = received.scatter_add(0, receivers.unsqueeze(1).repeat(1, x.shape[1]), new_edges)
        return x + self.node_net(torch.cat([x, received], dim=-1)), edge_attr + new_edges


class Interaction(MessagePassing):
    """GraphCast's step as weather codes have it: `aggregate` hands the messages back too."""

    def __init__(self, width, _):
        super().__init__(aggr="mean")
        self.edge_net = block(3 * width, width, nn.SiLU)
        self.node_net = block(2 * width, width, nn.SiLU)

    def forward(self, x, edge_index, edge_attr):
        received, change = self.propagate(edge_index, x=x, edge_attr=edge_attr)
        return x + self.node_net(torch.cat((x, received), dim=-1)), edge_attr + change

    def message(self, x_j, x_i, edge_attr):
        return self.edge_net(torch.cat((edge_attr, x_j, x_i), dim=-1))

    def aggregate(self, inputs, index, ptr, dim_size):
        return super().aggregate(inputs, index, ptr, dim_size), inputs


class EdgeModel(nn.Module):
    def __init__(self, width, edge_width):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2 * width + edge_width, width), nn.ReLU(), nn.Linear(width, edge_width)
        )

    def forward(self, src, dst, edge_attr, u, batch):
        return self.net(torch.cat([src, dst, edge_attr], 1))


class NodeModel(nn.Module):
    def __init__(self, width, edge_width):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(width + edge_width, width), nn.ReLU())
        self.second = nn.Linear(2 * width, width)

    def forward(self, x, edge_index, edge_attr, u, batch):
        row, col = edge_index
        sent = self.first(torch.cat([x[row], edge_attr], dim=1))
        mean = scatter(sent, col, dim=0, dim_size=x.size(0), reduce="mean")
        return self.second(torch.cat([x, mean], dim=1))


def meta_layer(width, edge_width):
    return MetaLayer(EdgeModel(width, edge_width), NodeModel(width, edge_width))


class Stencil(MessagePassing):
    """A neural PDE solver's step, on differences of state and position, with message dropout."""

    def __init__(self, width, _):
        super().__init__(node_dim=-2, aggr="mean")
        self.first = nn.Sequential(nn.Linear(2 * width + 3, width), nn.SiLU(), nn.Dropout(0.1))
        self.second = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.renew = nn.Linear(2 * width, width)

    def forward(self, x, pos, edge_index):
        return self.propagate(edge_index, x=x, pos=pos)

    def message(self, x_i, x_j, pos_i, pos_j):
        return self.second(self.first(torch.cat((x_i, x_i - x_j, pos_i - pos_j), dim=-1)))

    def update(self, message, x):
        return x + self.renew(torch.cat((x, message), dim=-1))


def _without_globals(layer, p):
    return layer(p.x, p.edge_index, p.edge_attr, None, p.batch)[:2]


CASES = {
    "MeshGraphNet": Case(MeshBlock, taking("x", "edge_index", "edge_state"), edge_outputs=1),
    "GraphCast": Case(Interaction, taking("x", "edge_index", "edge_state"), edge_outputs=1),
    "MetaLayer": Case(meta_layer, _without_globals, edge_outputs=1),
    "PDE stencil": Case(Stencil, taking("x", "pos", "edge_index"), has_dropout=True),
}
