"""The authors' network, with the layers of PyG 1.4. Each layer's graph has its self loops."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, LayerNorm, Linear, Module, ModuleList

from oversquash_ext._layers.gat_scores import value_and_scores
from oversquash_ext.experiments._gin_mlp import GinMlp
from oversquash_ext.experiments.tree._config import HEADS, TreeConfig
from oversquash_ext.experiments.tree._plan import Hop, Plan
from oversquash_ext.nn import GATConv
from oversquash_ext.ops import aggregate, gat_attention


class _GCN(Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.lin = Linear(dim, dim)
        torch.nn.init.xavier_uniform_(self.lin.weight)
        torch.nn.init.zeros_(self.lin.bias)

    def forward(self, h: Tensor, hop: Hop) -> Tensor:
        return self.lin(aggregate(h, hop.graph, edge_weight=hop.gcn_weight))


class _GIN(Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mlp = GinMlp(dim, dim)

    def forward(self, h: Tensor, hop: Hop) -> Tensor:
        return self.mlp(aggregate(h, hop.graph), hop.counts)


class _GAT(Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.conv = GATConv(dim, dim // HEADS, HEADS)
        bound = math.sqrt(6 / (HEADS + 2 * dim // HEADS))  # Glorot's, for both vectors as one.
        for vector in (self.conv.att_src, self.conv.att_dst):
            torch.nn.init.uniform_(vector, -bound, bound)

    def forward(self, h: Tensor, hop: Hop) -> Tensor:
        conv: Any = self.conv  # The targets are among the sources, so one transform serves both.
        value, source, target = value_and_scores(conv.lin(h), conv.att_src, conv.att_dst)
        target = target.index_select(0, hop.own)
        out = gat_attention(value.unflatten(1, (HEADS, -1)), source, target, hop.graph)
        return out.flatten(1) + conv.bias


class _GGNN(Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.lin = Linear(dim, dim, bias=False)  # torch's default is the authors' U(±1/√d).
        self.rnn = torch.nn.GRUCell(dim, dim)

    def forward(self, h: Tensor, hop: Hop) -> Tensor:
        return self.rnn(self.lin(aggregate(h, hop.graph)), h.index_select(0, hop.own))


_CONVS = {"gcn": _GCN, "gin": _GIN, "gat": _GAT, "ggnn": _GGNN}


class TreeModel(Module):
    def __init__(self, config: TreeConfig) -> None:
        super().__init__()
        self.config = config
        dim, classes = config.dim, config.leaves + 1
        self.key_table = Embedding(classes, dim)
        self.value_table = Embedding(classes, dim)
        convs = 1 if config.unroll else config.num_layers
        self.convs = ModuleList(_CONVS[config.type](dim) for _ in range(convs))
        norms = config.num_layers if config.layer_norm else 0
        self.norms = ModuleList(LayerNorm(dim) for _ in range(norms))
        self.readout = Linear(dim, classes, bias=False)

    def forward(self, plan: Plan) -> Tensor:
        config = self.config
        h = aggregate(torch.cat([self.key_table.weight, self.value_table.weight]), plan.inputs)
        for layer, hop in enumerate(plan.hops):
            own = h.index_select(0, hop.own) if config.residual else None
            h = self.convs[0 if config.unroll else layer](h, hop)
            if config.activation:
                h = h.relu()
            if own is not None:
                h = own + h
            if config.layer_norm:
                h = self.norms[layer](h)
        return self.readout(h.index_select(0, plan.roots))
