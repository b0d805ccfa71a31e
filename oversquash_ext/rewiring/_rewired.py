"""What every rewiring returns, and how new edges join the user's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oversquash_ext._topology.graph import Graph, count_of
from oversquash_ext._topology.partition import Integers
from oversquash_ext.graph._checks import check_edge_type, check_range


class Rewired(NamedTuple):
    """A rewired graph: the given edges in their order, and then the new ones.

    Attributes:
        edge_index: [2, E + added], in the dtype and on the device of the given one.
        edge_type: [E + added], the relation of each edge. New edges have `num_types`.

    Examples:
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> edge_index, edge_type = ox.rewiring.fosr(path, 3, num_edges=1)
        >>> edge_type.tolist()
        [0, 0, 0, 0, 1, 1]
    """

    edge_index: Tensor
    edge_type: Tensor


class Change(NamedTuple):
    added: Integers  # [2, count], each direction on its own.
    kept: Integers | None = None  # The listed edges that stay, if not all do.


class Original:
    """The graph to rewire and its relations, checked before any work is done."""

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        batch: Tensor | None,
        edge_type: Tensor | None,
        num_types: int | None,
        symmetrize: bool,
    ) -> None:
        self.graph, self.dtype = Graph(edge_index, num_nodes, batch, symmetrize), edge_index.dtype
        if edge_type is None:
            edge_type = torch.zeros(edge_index.size(1), dtype=torch.int64, device=edge_index.device)
        check_edge_type(edge_type, edge_index)
        bound = None if num_types is None else count_of(num_types, "num_types", 1)
        self.new_type = max(check_range(edge_type, "edge_type", bound, "num_types"), 1)
        self.edge_type = edge_type

    def after(self, change: Change) -> Rewired:
        kept = slice(None) if change.kept is None else change.kept
        edges = np.concatenate([self.graph.listed[:, kept], change.added], axis=1)
        new_types = self.edge_type.new_full((change.added.shape[1],), self.new_type)
        types = torch.cat([self.edge_type[kept], new_types])
        return Rewired(self.graph.tensor(edges).to(self.dtype), types)


def as_edges(pairs: list[tuple[int, int]]) -> Integers:
    return np.array(pairs, np.int64).reshape(-1, 2).T
