"""Makes the per-edge arguments that describe all pairs, sorted by target."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.tensor import Rules, lazy_tensor
from oversquash_ext._layers.layer import is_reversed, promise_batch_norm_enough_rows
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs


class LazyEdges:
    """The edges of one call. `max_pairs` holds only once a tensor is made real.

    `label` names the layer in that error.
    """

    def __init__(
        self, layer: Any, graph: Complete | EdgesAndPairs, max_pairs: int, label: str, rules: Rules
    ) -> None:
        self.pairs = graph if isinstance(graph, Complete) else graph.pairs
        self.real: Adjacency | None = None if isinstance(graph, Complete) else graph.edges
        self.max_pairs, self.label, self.rules = max_pairs, label, rules
        self.is_reversed = is_reversed(layer)
        self._listed: Tensor | None = None
        if torch.compiler.is_compiling():
            promise_batch_norm_enough_rows(layer, self._edge_index().size(1))

    def edge_index(self) -> Tensor:
        like = torch.empty(0, dtype=torch.int64, device=self.pairs.device)
        return lazy_tensor(self._edge_index, lambda: (2, self._count()), [like], self.rules)

    def per_edge(self, row: Tensor, of_real_edges: Tensor | None) -> Tensor:
        """Gives every pair `row`, of shape [1, ...], after the rows of the real edges, if kept."""

        def compute() -> Tensor:
            rows = row.expand(self._list_pairs().size(1), *row.shape[1:])
            return torch.cat([rows] if of_real_edges is None else [of_real_edges, rows])

        inputs = [row] if of_real_edges is None else [row, of_real_edges]
        return lazy_tensor(compute, lambda: (self._count(), *row.shape[1:]), inputs, self.rules)

    def _count(self) -> int:
        return self.pairs._count_pairs() + (0 if self.real is None else self.real.num_edges)

    def _list_pairs(self) -> Tensor:
        if self._listed is None:
            self._listed = self.pairs._all_pairs(self.max_pairs, self.label)
        return self._listed

    def _edge_index(self) -> Tensor:
        # Some aggregations need sorted targets.
        pairs = self._list_pairs().flip(0) if self.is_reversed else self._list_pairs()
        return pairs if self.real is None else torch.cat([self.real.edge_index, pairs], 1)
