"""The authors' network, with the layers of PyG 1.4. Each layer's graph has its self loops."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, LayerNorm, Linear, Module, ModuleList

from oversquash_ext._layers.gat_scores import value_and_scores
from oversquash_ext.experiments._gin_mlp import GinMlp
from oversquash_ext.experiments.tree import _fused as fused
from oversquash_ext.experiments.tree._config import HEADS, TreeConfig
from oversquash_ext.experiments.tree._hop import Hop
from oversquash_ext.experiments.tree._plan import Plan
from oversquash_ext.nn import GATConv
from oversquash_ext.ops import aggregate, gat_attention


class _GCN(Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.lin = Linear(dim, dim)
        torch.nn.init.xavier_uniform_(self.lin.weight)
        torch.nn.init.zeros_(self.lin.bias)

    def forward(self, h: Tensor, hop: Hop, counts: Tensor | None) -> Tensor:
        return self.lin(aggregate(h, hop.graph, edge_weight=hop.gcn_weight(h.dtype)))

    def for_kernel(self) -> list[Tensor]:
        return [self.lin.weight, self.lin.bias]


class _GIN(Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mlp = GinMlp(dim, dim)

    def forward(self, h: Tensor, hop: Hop, counts: Tensor | None) -> Tensor:
        return self.mlp(aggregate(h, hop.graph), counts)

    def for_kernel(self) -> list[Tensor]:
        modules: Any = self.mlp.children()
        return [tensor for module in modules for tensor in (module.weight, module.bias)]

    @torch.no_grad()
    def track(self, statistics: Tensor) -> None:
        """Moves the running means and variances towards a batch's. Its means lack the biases."""
        mlp, rows = self.mlp, iter(statistics)
        for lin, norm in ((mlp.lin1, mlp.norm1), (mlp.lin2, mlp.norm2)):
            norm.running_mean.lerp_(next(rows) + lin.bias, norm.momentum)
            norm.running_var.lerp_(next(rows), norm.momentum)
            norm.num_batches_tracked.add_(1)


class _GAT(Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.conv = GATConv(dim, dim // HEADS, HEADS)
        bound = math.sqrt(6 / (HEADS + 2 * dim // HEADS))  # Glorot's, for both vectors as one.
        for vector in (self.conv.att_src, self.conv.att_dst):
            torch.nn.init.uniform_(vector, -bound, bound)

    def forward(self, h: Tensor, hop: Hop, counts: Tensor | None) -> Tensor:
        conv: Any = self.conv  # The targets are among the sources, so one transform serves both.
        value, source, target = value_and_scores(conv.lin(h), conv.att_src, conv.att_dst)
        target = target.index_select(0, hop.own)
        out = gat_attention(value.unflatten(1, (HEADS, -1)), source, target, hop.graph)
        return out.flatten(1) + conv.bias

    def for_kernel(self) -> list[Tensor]:
        conv: Any = self.conv
        return [conv.lin.weight, conv.att_src, conv.att_dst, conv.bias]


class _GGNN(Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.lin = Linear(dim, dim, bias=False)  # torch's default is the authors' U(±1/√d).
        self.rnn = torch.nn.GRUCell(dim, dim)

    def forward(self, h: Tensor, hop: Hop, counts: Tensor | None) -> Tensor:
        return self.rnn(self.lin(aggregate(h, hop.graph)), h.index_select(0, hop.own))

    def for_kernel(self) -> list[Tensor]:
        rnn: Any = self.rnn
        return [rnn.weight_ih @ self.lin.weight, rnn.weight_hh, rnn.bias_ih, rnn.bias_hh]


_CONVS = {"gcn": _GCN, "gin": _GIN, "gat": _GAT, "ggnn": _GGNN}


class TreeModel(Module):
    def __init__(self, config: TreeConfig) -> None:
        super().__init__()
        self.config = config
        self._fused = fused.Layers(config.type) if fused.suits(config) else None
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
        convs: list[Any] = [*self.convs] * (config.num_layers if config.unroll else 1)
        h = aggregate(torch.cat([self.key_table.weight, self.value_table.weight]), plan.inputs)
        done = config.num_layers - (config.fa != "none") if self._may_fuse(h, convs[0]) else 0
        if done:
            h = self._fused_layers(h, convs[:done], plan)
        for layer in range(done, config.num_layers):
            hop = plan.hops[layer]
            z = convs[layer](h, hop, plan.counts[layer])
            if config.activation:
                z = z.relu()
            h = h.index_select(0, hop.own) + z if config.residual else z
            if config.layer_norm:
                h = self.norms[layer](h)
        return self.readout(h if plan.roots is None else h.index_select(0, plan.roots))

    def _may_fuse(self, h: Tensor, conv: Module) -> bool:
        if self._fused is None or not h.is_cpu or torch.is_autocast_enabled("cpu"):
            return False
        # The kernel's BatchNorm takes the statistics of one rank's batch.
        return not isinstance(conv, _GIN) or (self.training and not conv.mlp.norm1.spans_ranks)

    def _fused_layers(self, h: Tensor, convs: list[Any], plan: Plan) -> Tensor:
        assert self._fused is not None
        parameters = [conv.for_kernel() for conv in convs]
        for own, norm in zip(parameters, self.norms, strict=False):
            own += norm.weight, norm.bias
        h, statistics = self._fused(h, parameters, plan.hops, plan.counts)
        if self.config.type == "gin":
            statistics[:, 1::2] *= plan.nodes / (plan.nodes - 1)  # Running variances are unbiased.
            for conv, own_statistics in zip(convs, statistics, strict=True):
                conv.track(own_statistics)
        return h
