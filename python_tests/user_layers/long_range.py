"""The local layers of GraphGPS and the long-range benchmarks."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv, MessagePassing
from torch_geometric.utils import scatter

from .cases import Case


class GatedGCN(MessagePassing):
    """Takes a `Data` and returns it. `message` stores the new edge states for `update`."""

    def __init__(self, width, _):
        super().__init__()
        self.own, self.value, self.edge, self.target, self.source = (
            nn.Linear(width, width) for _ in range(5)
        )
        self.node_norm, self.edge_norm = nn.BatchNorm1d(width), nn.BatchNorm1d(width)
        self.scores = None

    def forward(self, batch):
        x, e = batch.x, batch.edge_attr
        h, scores = self.propagate(
            batch.edge_index,
            v=self.value(x),
            a=self.target(x),
            b=self.source(x),
            c=self.edge(e),
            own=self.own(x),
        )
        batch.x = x + F.relu(self.node_norm(h))
        batch.edge_attr = e + F.relu(self.edge_norm(scores))
        return batch

    def message(self, a_i, b_j, c):
        self.scores = a_i + b_j + c
        return torch.sigmoid(self.scores)

    def aggregate(self, gate, index, v_j, v):
        weighted = scatter(gate * v_j, index, 0, v.shape[0], reduce="sum")
        return weighted / (scatter(gate, index, 0, v.shape[0], reduce="sum") + 1e-6)

    def update(self, aggr_out, own):
        scores, self.scores = self.scores, None
        return own + aggr_out, scores


class PositionalGINE(GINEConv):
    """A stock layer whose messages are weighed by the gap between positional encodings."""

    def __init__(self, width, edge_width):
        mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        super().__init__(mlp, edge_dim=edge_width)
        self.closeness = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())

    def forward(self, x, edge_index, edge_attr, pe):
        # propagate_type: (x: torch.Tensor, edge_attr: torch.Tensor, pe: torch.Tensor)
        out = self.propagate(edge_index, x=x, edge_attr=edge_attr, pe=pe)
        out += (1 + self.eps) * x
        return self.nn(out)

    def message(self, x_j, edge_attr, pe_i, pe_j):
        gap = ((pe_i - pe_j) ** 2).sum(dim=-1, keepdim=True)
        return (x_j + self.lin(edge_attr)).relu() * self.closeness(gap)


def through_data(layer, p):
    """Hands the layer a `Data` with wide edge states, and reads the one that it returns."""
    data = layer(Data(x=p.x, edge_index=p.edge_index, edge_attr=p.edge_state, batch=p.batch))
    return data.x, data.edge_attr


CASES = {
    "GatedGCN": Case(GatedGCN, through_data, edge_outputs=1),
    "GINEConv subclass": Case(
        PositionalGINE, lambda layer, p: layer(p.x, p.edge_index, p.edge_attr, pe=p.pos)
    ),
}
