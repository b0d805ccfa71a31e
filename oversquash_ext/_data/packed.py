"""A data set of graphs as a few tensors, from which a batch is cut without a loop."""

from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._transfers import upload
from oversquash_ext.ops._pool import pool


class GraphBatch(NamedTuple):
    x: Tensor
    edges: Adjacency
    pairs: Complete
    sizes: Tensor
    labels: Tensor

    def pool(self, h: Tensor, reduce: str) -> Tensor:
        return pool(h, self.pairs._graphs, reduce)

    def positions(self) -> Tensor:
        """Each node's number within its graph."""
        starts = self.sizes.cumsum(0) - self.sizes
        return torch.arange(len(self.x), device=self.x.device) - starts[self.pairs.batch]


class PackedGraphs(NamedTuple):
    """A data set of graphs. Only `x` and `edges` move to a GPU, so the host knows the sizes."""

    x: Tensor  # [nodes, features], graph after graph.
    edges: Tensor  # [2, edges], likewise.
    labels: Tensor
    sizes: Tensor
    node_starts: Tensor
    edge_counts: Tensor
    edge_starts: Tensor

    @classmethod
    def pack(cls, x: Tensor, edges: Tensor, graph_of: Tensor, labels: Tensor) -> "PackedGraphs":
        """Sorts nodes and edges, which may come in any order, by their graph."""
        node_order, edge_batch = graph_of.argsort(stable=True), graph_of[edges[0]]
        edges = node_order.argsort()[edges[:, edge_batch.argsort(stable=True)]]
        sizes, counts = (part.bincount(minlength=len(labels)) for part in (graph_of, edge_batch))
        node_starts, edge_starts = (part.cumsum(0) - part for part in (sizes, counts))
        return cls(
            x[node_order], edges.contiguous(), labels, sizes, node_starts, counts, edge_starts
        )

    def to(self, device: torch.device) -> "PackedGraphs":
        return self._replace(x=self.x.to(device), edges=self.edges.to(device))

    def batch(self, graphs: Tensor) -> GraphBatch:
        """Cuts out the graphs with these numbers, which are on the CPU."""
        sizes, device = self.sizes[graphs], self.x.device
        nodes, batch, shifts = runs(self.node_starts[graphs], sizes, device)
        edges, edge_batch, _ = runs(self.edge_starts[graphs], self.edge_counts[graphs], device)
        edge_index = self.edges.gather(1, edges.expand(2, -1)) - shifts.index_select(0, edge_batch)
        return GraphBatch(
            self.x.index_select(0, nodes),
            Adjacency._unchecked(edge_index, len(nodes), len(nodes)),
            Complete._unchecked(batch, sizes),
            upload(sizes, device),
            upload(self.labels[graphs], device),
        )


def runs(
    starts: Tensor, lengths: Tensor, device: torch.device | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs of numbers laid end to end, the run of each, and how far each run has moved back.

    `starts` and `lengths` are on the CPU, and the results on `device`.
    """
    shifts, total = starts - (lengths.cumsum(0) - lengths), None
    if device is not None and device.type != "cpu":
        total = int(lengths.sum())
        shifts, lengths = upload(torch.stack([shifts, lengths]), device)
    run_of = torch.repeat_interleave(lengths, output_size=total)
    numbers = torch.arange(len(run_of), device=run_of.device) + shifts.index_select(0, run_of)
    return numbers, run_of, shifts


def offsets(counts: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0, dtype=dtype), (1, 0))
