from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from oversquash_ext.graph._checks import as_count, check_edge_type, check_index_type
from oversquash_ext.graph._links import Groups, Links, group, sort_edges
from oversquash_ext.graph._sorting import Keys, sort

Derived = TypeVar("Derived")


class Adjacency:
    """The listed edges of a graph, checked and sorted once for any number of ops.

    Edges may come in any order, and a repeated edge counts each time. The graph keeps its own copy,
    so later changes to `edge_index` do not reach it.

    Args:
        edge_index: int32 or int64, [2, E]. Row 0 holds the sources and row 1 the targets.
        num_nodes: the number of nodes, or a pair (sources, targets).
        edge_type: int32 or int64, [E], the relation of each edge.
        num_types: the number of relations; by default the largest `edge_type` plus one.
    """

    # What layers derive from a graph is kept only where it lives for one pass in one thread.
    _derived: dict[object, Any] | None = None

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int | tuple[int, int],
        *,
        edge_type: Tensor | None = None,
        num_types: int | None = None,
    ) -> None:
        check_index_type(edge_index, "edge_index")
        if edge_index.dim() != 2 or edge_index.size(0) != 2:
            raise ValueError(f"edge_index must have shape [2, E], not {list(edge_index.shape)}")
        if hasattr(edge_index, "as_tensor"):  # PyG's EdgeIndex wraps a plain tensor.
            edge_index = edge_index.as_tensor()
        sizes = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
        if len(sizes) != 2:
            raise ValueError(f"num_nodes must be a number or (sources, targets), not {num_nodes}")
        self._types = _group_types(edge_type, num_types, edge_index)
        # Both directions are sorted now, so that no op changes a graph once built. Threads, CUDA
        # streams, captured graphs and compiled functions can then share it freely.
        self._edge_index, self._links = sort_edges(
            edge_index, as_count(sizes[0], "num_nodes"), as_count(sizes[1], "num_nodes")
        )

    @classmethod
    def _from_sorted(cls, edges: Tensor, target_ptr: Tensor, num_sources: int) -> "Adjacency":
        """For int32 edges of our own making, sorted by target. Keeps them, and checks nothing."""
        source, target = edges.unbind()
        numbers = torch.arange(len(source), dtype=torch.int32, device=edges.device)
        graph = object.__new__(cls)
        graph._edge_index, graph._types = edges, None
        graph._links = Links(target_ptr, source, numbers, *sort(Keys(source, num_sources), target))
        return graph

    @property
    def num_sources(self) -> int:
        return self._links.source_ptr.size(0) - 1  # type: ignore[union-attr]

    @property
    def num_targets(self) -> int:
        return self._links.target_ptr.size(0) - 1  # type: ignore[union-attr]

    @property
    def num_edges(self) -> int:
        return self._edge_index.size(1)

    @property
    def num_types(self) -> int:
        """1 for a graph without edge types."""
        return 1 if self._types is None else self._types.size

    @property
    def edge_index(self) -> Tensor:
        """An int64 copy of the edges, in the order in which they were given."""
        return self._edge_index.long()

    @property
    def edge_type(self) -> Tensor | None:
        """An int64 copy of the edge types, or None."""
        return None if self._types is None else self._types.group_of.long()

    @property
    def device(self) -> torch.device:
        return self._edge_index.device

    def to(self, device: torch.device | str | int) -> "Adjacency":
        """The same graph on `device`, without checking or sorting it again."""
        device = torch.device(device)
        moved = object.__new__(type(self))
        moved._edge_index = self._edge_index.to(device)
        moved._links = self._links.to(device)
        moved._types = None if self._types is None else self._types.to(device)
        return moved

    def _typed_indexes(self) -> dict[int, Any]:
        """Where `TypedEdges` keeps its work, by the number of relations."""
        return vars(self).setdefault("_typed", {})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_typed"}

    def _derive(self, key: object, make: Callable[[], Derived]) -> Derived:
        if self._derived is None:
            return make()
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def _with_loops(self) -> "Adjacency":
        """Appends an edge from each node to itself, without synchronising a GPU."""
        count = self.num_targets
        nodes = torch.arange(count, dtype=torch.int32, device=self.device)
        edges = torch.cat([self._edge_index, nodes.expand(2, -1)], 1)
        looped = object.__new__(type(self))
        looped._edge_index, looped._types = edges, None
        if edges.is_cpu:  # Sorting again is quicker.
            looped._links = sort_edges(edges, count, count)[1]
            return looped
        source, target = self._edge_index.unbind()
        looped._links = Links(
            *_append_loops(nodes, target, *self._links[:3]),
            *_append_loops(nodes, source, *self._links[3:]),
        )
        return looped

    def __repr__(self) -> str:
        return (
            f"Adjacency(num_sources={self.num_sources}, num_targets={self.num_targets}, "
            f"num_edges={self.num_edges}, num_types={self.num_types}, device='{self.device}')"
        )


def _append_loops(nodes: Tensor, row_of_edge: Tensor, *csr: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry moves on by the number of its row, which frees a place at each row's end."""
    ptr, others, edges = csr
    count = edges.size(0)
    moved = torch.arange(count, device=ptr.device) + row_of_edge.index_select(0, edges)
    places = torch.cat([moved, ptr[1:] + nodes])
    entries = torch.stack([torch.cat([others, nodes]), torch.cat([edges, count + nodes])])
    others, edges = torch.empty_like(entries).index_copy_(1, places, entries).unbind()
    return ptr + torch.arange(ptr.size(0), dtype=ptr.dtype, device=ptr.device), others, edges


def _group_types(
    edge_type: Tensor | None, num_types: int | None, edge_index: Tensor
) -> Groups | None:
    if edge_type is None:
        if num_types is not None:
            raise ValueError("num_types was given without edge_type")
        return None
    check_edge_type(edge_type, edge_index)
    count = None if num_types is None else as_count(num_types, "num_types")
    return group(edge_type, count, "edge_type", "num_types")
