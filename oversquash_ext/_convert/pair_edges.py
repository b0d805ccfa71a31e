"""Makes the tensors that describe all pairs, sorted by target, after the real edges if kept."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import Constant, Data, Expr, Gather
from oversquash_ext._convert.lazy_edges.forms import Ends, lazy_edge_index, lazy_rows
from oversquash_ext._convert.lazy_edges.parts import AllPairs, Listed
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._layers.layer import is_reversed, promise_batch_norm_enough_rows
from oversquash_ext._layers.neighbours import graph_sizes, pairs_of, per_row
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs


class LazyPairs:
    """With `weighs_sums`, each pair counts as 1/n of its graph in every sum."""

    def __init__(
        self, scope: Scope, graph: Complete | EdgesAndPairs, is_reversed: bool, weighs_sums: bool
    ) -> None:
        self.scope, self.real, scope.pairs = scope, None, pairs_of(graph)
        if isinstance(graph, EdgesAndPairs):
            edges, graph = _as_the_layer_reads(graph, is_reversed), graph.pairs
            if edges.num_edges > 0:
                sizes = edges.num_sources, edges.num_targets
                self.real = Listed(edges.edge_index, sizes, lambda sizes: edges)
        self.pairs = AllPairs(graph, int(not is_reversed), scope.check_count, weighs_sums)

    def edge_index(self) -> Tensor:
        parts = [self.pairs] if self.real is None else [self.real, self.pairs]
        return lazy_edge_index(self.scope, Ends(parts), torch.int64)

    def per_edge(self, row: Tensor, of_real_edges: Tensor | None, is_mean: bool) -> Tensor:
        """Gives every pair `row`, of shape [1, ...], and with `is_mean` divides that by n."""
        pieces: list[Expr] = [Constant(self.pairs, row.clone())]
        if is_mean:
            end = self.pairs.sorted_end
            pieces = [Gather(self.pairs, _shares(row, self.pairs.graph_sizes(end)), end)]
        if self.real is not None and of_real_edges is not None:
            pieces.insert(0, Data(self.real, of_real_edges.to(pieces[0].dtype, copy=True)))
        return lazy_rows(self.scope, pieces)


class ListedPairs:
    """The same as real tensors, for at most `max_pairs`. `label` names the layer in that error."""

    def __init__(
        self, layer: Any, graph: Complete | EdgesAndPairs, max_pairs: int, label: str
    ) -> None:
        self.real, self.pairs = None, pairs_of(graph)
        if isinstance(graph, EdgesAndPairs):
            self.real = _as_the_layer_reads(graph, is_reversed(layer))
        self.listed = self.pairs._all_pairs(max_pairs, label)
        listed = self.listed.flip(0) if is_reversed(layer) else self.listed
        self._edge_index = (
            listed if self.real is None else torch.cat([self.real.edge_index, listed], 1)
        )
        promise_batch_norm_enough_rows(layer, self._edge_index.size(1))

    def edge_index(self) -> Tensor:
        return self._edge_index

    def per_edge(self, row: Tensor, of_real_edges: Tensor | None, is_mean: bool) -> Tensor:
        rows = row.expand(self.listed.size(1), *row.shape[1:])
        if is_mean:
            rows = _shares(row, graph_sizes(self.pairs)[self.listed[1]])
        return torch.cat([rows] if of_real_edges is None else [of_real_edges, rows])


def _as_the_layer_reads(graph: EdgesAndPairs, is_reversed: bool) -> Adjacency:
    """Only between two sets are the real edges turned to the direction of the messages."""
    return graph.edges._reversed() if is_reversed and graph.pairs.is_bipartite else graph.edges


def _shares(row: Tensor, sizes: Tensor) -> Tensor:
    return row / per_row(sizes, row)
