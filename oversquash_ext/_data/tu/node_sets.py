"""Graphs as sets of rows, for models whose use of the edges does not depend on their weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext._data.packed import GraphBatch, PackedGraphs, offsets, runs
from oversquash_ext.graph._csr import Segments
from oversquash_ext.graph._transfers import upload
from oversquash_ext.ops._pool import pool


class NodeBatch(NamedTuple):
    x: Tensor
    graphs: Segments | None  # None if each graph is one row.
    labels: Tensor

    def pool(self, h: Tensor, reduce: str) -> Tensor:
        return h if self.graphs is None else pool(h, self.graphs, reduce)


class NodeSets(NamedTuple):
    x: Tensor  # A row for each node of `graphs`.
    graphs: PackedGraphs

    def batch(self, chosen: Tensor) -> NodeBatch:
        graphs, device = self.graphs, self.x.device
        sizes = graphs.sizes.index_select(0, chosen)
        nodes, graph_of, _ = runs(graphs.node_starts.index_select(0, chosen), sizes, device)
        in_order = torch.arange(len(nodes), dtype=torch.int32, device=device)
        return NodeBatch(
            self.x.index_select(0, nodes),
            Segments(upload(offsets(sizes, torch.int32), device), in_order, graph_of.int()),
            upload(graphs.labels.index_select(0, chosen), device),
        )


class FeatureSums:
    """Each graph as one row, with the sum of its nodes' features."""

    def __init__(self, graphs: PackedGraphs) -> None:
        whole = as_one_batch(graphs)
        self._sums, self._labels = whole.pool(whole.x, "sum"), whole.labels

    def batch(self, chosen: Tensor) -> NodeBatch:
        chosen = upload(chosen, self._sums.device)
        sums, labels = (rows.index_select(0, chosen) for rows in (self._sums, self._labels))
        return NodeBatch(sums, None, labels)


def as_one_batch(graphs: PackedGraphs) -> GraphBatch:
    return graphs.batch(torch.arange(len(graphs.sizes)))
