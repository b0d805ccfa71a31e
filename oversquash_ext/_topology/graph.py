from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csgraph
from torch import Tensor

from oversquash_ext._topology.matrix import directed_matrix, undirected_matrix
from oversquash_ext._topology.partition import Floats, Integers, Matrix, Partition
from oversquash_ext.graph._checks import as_count, check_count, check_index_type, check_range


class Graph:
    """A user's graph or batch, checked, without self loops or repeated edges."""

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        batch: Tensor | None = None,
        symmetrize: bool = False,
    ) -> None:
        self.num_nodes = count_of(num_nodes, "num_nodes")
        self.listed = self.node_pairs(edge_index, "edge_index")
        self.device = edge_index.device
        self.graphs = _graphs(batch, self.num_nodes)
        ends = self.graphs.group_of[self.listed]
        if len(crossing := np.flatnonzero(ends[0] != ends[1])):
            first, second = ends[:, crossing[0]]
            raise ValueError(f"edge {crossing[0]} joins graphs {first} and {second} of the batch")
        build = undirected_matrix if symmetrize else directed_matrix
        self.matrix = build(self.listed, self.num_nodes)
        incoming = self.matrix if symmetrize else self.matrix.T.tocsr()
        self.one_way_edges: int = (self.matrix != incoming).nnz // 2
        self.is_directed = self.one_way_edges > 0
        self.incoming: Matrix = incoming if self.is_directed else self.matrix  # Rows are targets.

    def check_undirected(self, measure: str) -> None:
        if self.is_directed:
            source, target = (ends[0] for ends in (self.matrix > self.incoming).nonzero())
            raise ValueError(
                f"{measure} is defined for undirected graphs only, but edge_index has {source} -> "
                f"{target} and not its reverse (one-way edges: {self.one_way_edges:,} of "
                f"{self.matrix.nnz:,}). Pass symmetrize=True to read every edge as going both ways."
            )

    @cached_property
    def components(self) -> Partition:
        """The parts that no edge joins, in either direction."""
        count, labels = csgraph.connected_components(self.matrix, directed=False)
        return Partition(labels.astype(np.int64), count)

    @cached_property
    def strong_components(self) -> Partition:
        """The parts in which each node has a path to every other."""
        if not self.is_directed:
            return self.components
        count, labels = csgraph.connected_components(self.matrix, connection="strong")
        return Partition(labels.astype(np.int64), count)

    def graph_of_components(self) -> Integers:
        return self.graphs.group_of[self.components.perm[self.components.starts]]

    def node_pairs(self, pairs: Tensor, name: str) -> Integers:
        return checked_pairs(pairs, name, self.num_nodes)

    def hops_from(self, sources: Integers) -> Floats:
        """Hops from the nearest source to each node; infinite where there is no path."""
        return csgraph.dijkstra(self.matrix, indices=sources, min_only=True)

    def hops_to(self, targets: Integers, limit: float = np.inf) -> Floats:
        """Hops from each node to the nearest target; infinite beyond `limit`."""
        return csgraph.dijkstra(self.incoming, indices=targets, min_only=True, limit=limit)

    def tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)


def checked_pairs(pairs: Tensor, name: str, num_nodes: int) -> Integers:
    check_index_type(pairs, name)
    if pairs.dim() != 2 or pairs.size(0) != 2:
        raise ValueError(f"{name} must have shape [2, count], not {list(pairs.shape)}")
    if hasattr(pairs, "as_tensor"):  # PyG's EdgeIndex wraps a plain tensor.
        pairs = pairs.as_tensor()
    check_range(pairs, name, num_nodes, "num_nodes")
    return pairs.cpu().long().numpy()


def count_of(value: Any, name: str, least: int = 0) -> int:
    count = as_count(value, name)
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    check_count(count, name)
    return count


def seed_of(seed: Any) -> int:
    """Checks a seed, and wraps a negative one, which torch takes and NumPy does not."""
    return as_count(seed, "seed") % 2**64


def _graphs(batch: Tensor | None, num_nodes: int) -> Partition:
    if batch is None:
        return Partition(np.zeros(num_nodes, np.int64), 1)
    check_index_type(batch, "batch")
    if batch.shape != (num_nodes,):
        raise ValueError(
            f"batch must have shape [{num_nodes}], the graph of each node, not {list(batch.shape)}"
        )
    count = check_range(batch, "batch", None, "num_graphs")
    return Partition(batch.cpu().long().numpy(), count)
