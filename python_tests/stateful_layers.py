"""Layers that remember a graph, each in another way, and layers that store other things."""

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import degree


def degrees(x, edge_index):
    return degree(edge_index[1], len(x), x.dtype).clamp(min=1)[:, None]


class Scaled(pyg.MessagePassing):
    """Divides its sum by `scale`, which each subclass keeps in another way."""

    def __init__(self):
        super().__init__()
        self.lin, self.gain = nn.Linear(5, 5), torch.tensor(3.0)
        self.kept, self.table, self.items, self.is_ready, self.count = None, {}, [], False, 0

    def forward(self, h, links):
        return self.gain * self.propagate(links, h=self.lin(h)) / self.scale(h, links)

    def message(self, h_i, h_j):
        return (h_j - h_i).sin()


class InTensor(Scaled):
    def scale(self, x, edges):
        if self.kept is None:
            self.kept = degrees(x, edges)
        return self.kept


class InNumber(Scaled):
    def scale(self, x, edges):
        self.count = self.count or edges.size(1)
        return self.count


class InDict(Scaled):
    def scale(self, x, edges):
        return self.table.setdefault("degree", degrees(x, edges))


class InList(Scaled):
    def scale(self, x, edges):
        items = self.items
        if not items:
            items.append(degrees(x, edges))
        return items[0]


class BehindFlag(Scaled):
    def scale(self, x, edges):
        if not self.is_ready:
            self.kept, self.is_ready = degrees(x, edges), True
        return self.kept


class BySize(Scaled):
    def scale(self, x, edges):
        if self.count != edges.size(1):
            self.kept, self.count = degrees(x, edges), edges.size(1)
        return self.kept


class ByIdentity(Scaled):
    def scale(self, x, edges):
        if id(edges) not in self.table:
            self.table[id(edges)] = degrees(x, edges)
        return self.table[id(edges)]


class Undeclared(Scaled):
    def scale(self, x, edges):
        if not hasattr(self, "norm"):
            self.register_buffer("norm", degrees(x, edges), persistent=False)
        return self.norm


def fill(layer, x, edges):
    if layer.kept is None:
        layer.kept = degrees(x, edges)


class ByFunction(Scaled):
    def scale(self, x, edges):
        fill(self, x, edges)
        return self.kept


class Keeper:
    value = None

    def get(self, x, edges):
        self.value = degrees(x, edges) if self.value is None else self.value
        return self.value


class InHelper(Scaled):
    def __init__(self):
        super().__init__()
        self.keeper = Keeper()

    def scale(self, x, edges):
        return self.keeper.get(x, edges)


class InChild(Scaled):
    def __init__(self):
        super().__init__()
        self.inner = InTensor()

    def scale(self, x, edges):
        return 2 + self.inner(x, edges).tanh()


class OnlyInEvaluation(Scaled):
    def scale(self, x, edges):
        if self.training:
            return degrees(x, edges)
        return InTensor.scale(self, x, edges)


class OwnMessage(pyg.GCNConv):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)

    def message(self, x_j, edge_weight):
        return x_j.square() * edge_weight[:, None]


OWN = [InTensor, InNumber, InDict, InList, BehindFlag, BySize, ByIdentity, Undeclared]
OWN += [ByFunction, InHelper, InChild, OnlyInEvaluation]
REMEMBERING = {kind.__name__: kind for kind in OWN} | {
    "GCNConv": lambda: pyg.GCNConv(5, 6, cached=True),
    "SGConv": lambda: pyg.SGConv(5, 6, cached=True),
    "APPNP": lambda: pyg.APPNP(2, 0.1, cached=True),
    "SSGConv": lambda: pyg.SSGConv(5, 6, 0.1, cached=True),
    "EGConv": lambda: pyg.EGConv(5, 8, cached=True),
    "subclass": lambda: OwnMessage(5, 6, cached=True),
}


class Storing(pyg.MessagePassing):
    """Keeps a penalty, a recurrent state, a count, a log, an average, and what it first learnt."""

    def __init__(self):
        super().__init__("mean")
        self.penalty, self.hidden, self.calls, self.log = 0.0, None, 0, []
        self.lin, self.first, self.cache_of_last_edges = None, None, None
        self.norm = nn.BatchNorm1d(5)
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x, edge_index):
        self.calls += 1
        if self.lin is None:
            self.lin, self.first = nn.Linear(5, 5).double(), x.detach().mean()
        if self.hidden is None:
            self.hidden = torch.zeros_like(x)
        self.cache_of_last_edges = edge_index.size(1)
        self.hidden = self.lin(self.propagate(edge_index, x=x + self.hidden.detach())).tanh()
        self.penalty = self.hidden.square().mean()
        self.log.append(self.penalty.item())
        self.average.mul_(0.9).add_(degrees(x, edge_index).mean())
        return self.hidden + self.first + self.average

    def message(self, x_j):
        return self.norm(x_j)


class StoringAndRemembering(Storing):
    kept = None

    def forward(self, x, edge_index):
        return super().forward(x, edge_index) / InTensor.scale(self, x, edge_index)
