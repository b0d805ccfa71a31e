from itertools import islice

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList
from torch.nn.functional import dropout

from oversquash_ext._data.packed import GraphBatch
from oversquash_ext._data.tu.colours import ColouredBatch
from oversquash_ext.experiments._gin_mlp import GinMlp
from oversquash_ext.graph import Complete
from oversquash_ext.nn import GINConv
from oversquash_ext.ops import aggregate
from oversquash_ext.ops._pool import pool


class GIN(Module):
    """Errica et al.'s GIN, with the same logits for a batch of nodes and for their colours."""

    def __init__(
        self,
        features: int,
        classes: int,
        width: int,
        layers: int,
        fa: bool,
        train_eps: bool,
        pooling: str,
        dropout: float,
    ) -> None:
        super().__init__()
        self.fa, self.pooling, self.dropout = fa, pooling, dropout
        # With ε = 0, FA gives all nodes of a graph the same input: the graph's sum.
        self.fa_by_graph = fa and not train_eps
        self.first = GinMlp(features, width)
        self.convs = ModuleList(
            GINConv(GinMlp(width, width), train_eps=train_eps) for _ in range(layers)
        )
        heads = [Linear(width, classes) for _ in range(layers + 1)]
        self.head_weights = torch.nn.Parameter(torch.stack([head.weight.T for head in heads]))
        self.head_biases = torch.nn.Parameter(torch.stack([head.bias for head in heads]))

    def forward(self, batch: GraphBatch | ColouredBatch) -> Tensor:
        if isinstance(batch, GraphBatch):
            pooled = self._pool_nodes(batch)
        else:
            pooled = self._pool_colours(batch)
        if self.fa_by_graph:
            pooled = torch.cat([pooled, self._pool_fa_by_graph(pooled[-1], batch).unsqueeze(0)])
        # The original pools after the first head, so a sum counts that bias once for each node.
        biases = batch.sizes.new_ones(len(pooled), len(batch.sizes), 1)
        biases[0, :, 0] = batch.sizes if self.pooling == "sum" else batch.sizes.clamp(max=1)
        terms = torch.baddbmm(biases * self.head_biases.unsqueeze(1), pooled, self.head_weights)
        if self.training:
            return dropout(terms, self.dropout).sum(0)
        # The original leaves the first term's dropout on at evaluation, and its figures show that.
        return dropout(terms[0], self.dropout) + terms[1:].sum(0)

    def _pool_nodes(self, batch: GraphBatch) -> Tensor:
        """[states, graphs, width]"""
        states = [self.first(batch.x)]
        for conv in islice(self.convs, len(self.convs) - self.fa_by_graph):
            is_fa = self.fa and conv is self.convs[-1]
            graph = batch.pairs._with_self_pairs(False) if is_fa else batch.edges
            states.append(conv(states[-1], graph))
        return torch.stack([batch.pool(h, self.pooling) for h in states])

    def _pool_colours(self, batch: ColouredBatch) -> Tensor:
        """Pools over colours. An FA layer has no stage, since it depends on the whole graph."""
        states = [self.first(batch.x, batch.x_counts)]
        for conv, stage in zip(self.convs, batch.stages, strict=False):
            assert isinstance(conv, GINConv)
            sums = aggregate(states[-1], stage.graph)
            if conv.eps.requires_grad:
                sums = torch.addcmul(sums, conv.eps, states[-1].index_select(0, stage.own))
            states.append(conv.nn(sums, stage.counts))  # type: ignore[call-arg]
        pooled = aggregate(torch.cat(states), batch.pooling, self.pooling)
        pooled = pooled.unflatten(0, (len(states), -1))
        if not self.fa or self.fa_by_graph:
            return pooled
        pairs = Complete(batch.graph_of, len(batch.sizes), self_pairs=False)
        h = self.convs[-1](states[-1].index_select(0, batch.last_rows), pairs)
        return torch.cat([pooled, pool(h, pairs._graphs, self.pooling).unsqueeze(0)])

    def _pool_fa_by_graph(self, before: Tensor, batch: GraphBatch | ColouredBatch) -> Tensor:
        """The FA layer's pooled state, from the pooled state before it."""
        counts = batch.sizes.to(batch.x.dtype)
        sizes, mlp = counts.unsqueeze(1), self.convs[-1].get_submodule("nn")
        if self.pooling == "sum":
            return mlp(before, counts) * sizes
        return mlp(before * sizes, counts) * sizes.clamp(max=1)
