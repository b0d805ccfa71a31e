"""A data set of graphs as a few tensors, from which a batch is cut without a loop."""

from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext.graph import Adjacency, Complete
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
    x: Tensor  # [nodes, features], graph after graph.
    edges: Tensor  # [2, edges], likewise.
    labels: Tensor
    sizes: Tensor
    node_starts: Tensor
    edge_counts: Tensor
    edge_starts: Tensor

    @classmethod
    def pack(cls, x: Tensor, edges: Tensor, graph_of: Tensor, labels: Tensor) -> "PackedGraphs":
        """Nodes and edges may come in any order."""
        node_order, of_edges = graph_of.argsort(stable=True), graph_of[edges[0]]
        edges = node_order.argsort()[edges[:, of_edges.argsort(stable=True)]]
        sizes, counts = (part.bincount(minlength=len(labels)) for part in (graph_of, of_edges))
        node_starts, edge_starts = (part.cumsum(0) - part for part in (sizes, counts))
        return cls(
            x[node_order], edges.contiguous(), labels, sizes, node_starts, counts, edge_starts
        )

    def to(self, device: torch.device) -> "PackedGraphs":
        return PackedGraphs(*(tensor.to(device) for tensor in self))

    def batch(self, graphs: Tensor) -> GraphBatch:
        sizes = self.sizes[graphs]
        nodes, of_nodes, shifts = runs(self.node_starts[graphs], sizes)
        edges, of_edges, _ = runs(self.edge_starts[graphs], self.edge_counts[graphs])
        edge_index = self.edges.gather(1, edges.expand(2, -1)) - shifts.index_select(0, of_edges)
        return GraphBatch(
            self.x.index_select(0, nodes),
            Adjacency(edge_index, len(nodes)),
            Complete(of_nodes, len(graphs)),
            sizes,
            self.labels[graphs],
        )


def runs(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Runs of numbers laid end to end, the run of each, and how far each run has moved back."""
    run_of = torch.repeat_interleave(lengths)
    shifts = starts - (lengths.cumsum(0) - lengths)
    numbers = torch.arange(len(run_of), device=starts.device) + shifts.index_select(0, run_of)
    return numbers, run_of, shifts
