from collections.abc import Callable, Hashable
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import is_transformed
from oversquash_ext.graph import _csr
from oversquash_ext.graph._cache import GraphCache, built_for_training
from oversquash_ext.graph._checks import (
    as_count,
    check_edge_type,
    check_extremes,
    check_index_type,
    holds_for_certain,
)
from oversquash_ext.graph._csr import CsrCsc, Segments
from oversquash_ext.graph._loops import add_self_loops
from oversquash_ext.graph._sorting import RangeCheck, sort_on_cpu
from oversquash_ext.graph._value import GraphValue, Move

Derived = TypeVar("Derived")


class Looped(NamedTuple):
    """A graph with a loop for each node after its edges. See csrc/common/self_loops.h."""

    graph: "Adjacency"
    gcn_weight: Tensor
    weight_index: Tensor


class Adjacency(GraphValue):
    """The listed edges of a graph, checked and sorted once for any number of ops.

    Edges may come in any order, and a repeated edge counts each time. The graph keeps its own copy,
    so later changes to `edge_index` do not reach it.

    Args:
        edge_index: int32 or int64, [2, E]. Row 0 holds the sources and row 1 the targets.
        num_nodes: the number of nodes, or a pair (sources, targets).
        edge_type: int32 or int64, [E], the relation of each edge.
        num_types: the number of relations; by default the largest `edge_type` plus one.

    Examples:
        >>> graph = ox.Adjacency(torch.tensor([[0, 1], [2, 2]]), num_nodes=3)  # 0 → 2 and 1 → 2
        >>> ox.ops.aggregate(torch.tensor([1.0, 2.0, 4.0]), graph)
        tensor([0., 0., 3.])
    """

    _FIELDS = ("_edge_index", "_csr", "_types", "_host_type_ptr")
    _types: Segments | None = None
    _host_type_ptr: Tensor | None = None  # Unchecked types have none.

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int | tuple[int, int],
        *,
        edge_type: Tensor | None = None,
        num_types: int | None = None,
    ) -> None:
        check = built_for_training(lambda: self._build(edge_index, num_nodes, edge_type, num_types))
        if check is not None:
            check.finish()
        self._published()

    def _build(
        self,
        edge_index: Tensor,
        num_nodes: int | tuple[int, int],
        edge_type: Tensor | None,
        num_types: int | None,
    ) -> RangeCheck | None:
        """On a GPU, returns the check of `edge_index`, which the caller must finish."""
        check_index_type(edge_index, "edge_index")
        if edge_index.dim() != 2 or edge_index.size(0) != 2:
            raise ValueError(f"edge_index must have shape [2, E], not {list(edge_index.shape)}")
        if hasattr(edge_index, "as_tensor"):  # PyG's EdgeIndex wraps a plain tensor.
            edge_index = edge_index.as_tensor()
        sizes = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
        if len(sizes) != 2:
            raise ValueError(f"num_nodes must be a number or (sources, targets), not {num_nodes}")
        if edge_type is None and num_types is not None:
            raise ValueError("num_types was given without edge_type")
        sources, targets = as_count(sizes[0], "num_nodes"), as_count(sizes[1], "num_nodes")
        # Both directions are sorted now, so that no op changes a graph once built. Without nodes, a
        # wrong index cannot be clamped to a safe one.
        check = None
        if _csr.can_check_later(edge_index) and sources > 0 and targets > 0:
            self._edge_index, self._csr, findings = _csr.sort_edges_unchecked(
                edge_index, sources, targets
            )
            check = RangeCheck(findings, _csr.edge_limits(sources, targets))
        else:
            self._edge_index, self._csr = _csr.sort_edges(edge_index, sources, targets)
        if edge_type is not None:
            self._set_types(edge_type, num_types)
        return check

    def _set_types(self, edge_type: Tensor, num_types: int | None) -> None:
        check_edge_type(edge_type, self._edge_index)
        count = None if num_types is None else as_count(num_types, "num_types")
        found = _csr.group_and_measure(edge_type, count, "edge_type", "num_types")
        self._types, self._host_type_ptr = found.groups, found.host_ptr

    @staticmethod
    def _of(edges: Tensor, csr: CsrCsc) -> "Adjacency":
        graph = object.__new__(Adjacency)
        graph._edge_index, graph._csr = edges, csr
        return graph

    @staticmethod
    def _checked_later(
        edge_index: Tensor, num_nodes: tuple[int, int], edge_type: Tensor | None
    ) -> tuple["Adjacency", RangeCheck | None]:
        """The graph is safe to use at once. The caller must finish the check, if there is one."""
        graph = object.__new__(Adjacency)
        return graph, graph._build(edge_index, num_nodes, edge_type, None)

    @staticmethod
    def _unchecked(
        edge_index: Tensor, num_sources: int, num_targets: int, types: Segments | None = None
    ) -> "Adjacency":
        """For edges of our own making. It does not synchronise a GPU."""
        edges, csr, _ = _csr.sort_edges_unchecked(edge_index, num_sources, num_targets)
        graph = Adjacency._of(edges, csr)
        graph._types = types
        return graph

    @staticmethod
    def _from_sorted(edges: Tensor, target_ptr: Tensor, num_sources: int) -> "Adjacency":
        """For int32 edges on the CPU that we made sorted by target. Keeps them."""
        source, target = edges.unbind()
        numbers = torch.arange(len(source), dtype=torch.int32)
        by_source = sort_on_cpu(source, num_sources, target)
        return Adjacency._of(edges, CsrCsc(target_ptr, source, numbers, *by_source))

    @property
    def num_sources(self) -> int:
        """The number of nodes at which an edge may start."""
        return self._csr.source_ptr.size(0) - 1  # type: ignore[union-attr]

    @property
    def num_targets(self) -> int:
        """The number of nodes at which an edge may end."""
        return self._csr.target_ptr.size(0) - 1  # type: ignore[union-attr]

    @property
    def num_edges(self) -> int:
        """The number of edges, with repeats."""
        return self._edge_index.size(1)

    @property
    def num_types(self) -> int:
        """The number of relations, or 1 for a graph without edge types."""
        return 1 if self._types is None else self._types.size

    @property
    def edge_index(self) -> Tensor:
        """An int64 copy of the edges, in the order in which they were given."""
        self._join_stream()
        return self._edge_index.long()

    @property
    def edge_type(self) -> Tensor | None:
        """An int64 copy of the edge types, or None."""
        self._join_stream()
        return None if self._types is None else self._types.segment_of.long()

    @property
    def device(self) -> torch.device:
        """Where the graph's arrays lie."""
        return self._edge_index.device

    def _map(self, move: Move) -> Self:
        moved = self._copy()
        moved._edge_index, moved._csr = move(self._edge_index), self._csr.map(move)
        moved._types = None if self._types is None else Segments(*map(move, self._types))
        return moved

    def _reversed(self) -> "Adjacency":
        def make() -> Adjacency:
            graph = self._copy()
            graph._edge_index = self._edge_index.flip(0)
            graph._csr = CsrCsc(*self._csr[3:], *self._csr[:3])
            return graph

        return self._derive("reversed", make)

    def _with_types(self, edge_type: Tensor) -> "Adjacency":
        graph = self._copy()
        graph._set_types(edge_type, None)
        return graph

    def _repeated(self, copies: int) -> "Adjacency":
        """Copies of the graph side by side, each with nodes of its own."""

        def make() -> Adjacency:
            copy = torch.arange(copies, device=self.device).unsqueeze(1)
            source, target = self._edge_index.unbind()
            ends = [source + copy * self.num_sources, target + copy * self.num_targets]
            sizes = copies * self.num_sources, copies * self.num_targets
            graph = Adjacency._unchecked(torch.stack(ends).flatten(1), *sizes)
            if self._types is not None:
                types = self._types.segment_of.repeat(copies)
                graph._types = _csr.group_unchecked(types, self.num_types)
                sizes_ptr = self._host_type_ptr
                graph._host_type_ptr = None if sizes_ptr is None else sizes_ptr * copies
            return graph

        return self._derive(("repeated", copies), make)

    def _edges_by(self, end: int) -> Segments:
        """The edges, grouped by their source (0) or their target (1)."""
        ptr, _, edges = self._csr[:3] if end else self._csr[3:]
        return Segments(ptr, edges, self._edge_index[end])  # type: ignore[arg-type]

    def _types_under(self, count: int) -> Tensor:
        """The int32 type of each edge, for a layer of `count` relations. Raises for any other type.

        A GPU is asked only by compiled code that cannot tell the number of types.
        """
        if self._types is None:
            return torch.zeros_like(self._edge_index[0])
        types = self._types.segment_of
        if holds_for_certain(self.num_types <= count):
            return types
        if (sizes := self._host_type_sizes()) is None:
            return _csr.group(types, count, "edge_type", "num_relations").segment_of
        highest = max((kind for kind, size in enumerate(sizes) if size), default=-1)
        check_extremes(0, highest, "edge_type", count, "num_relations")
        return types

    def _host_type_sizes(self) -> list[int] | None:
        """The edges of each type, if the host knows them."""
        if torch.compiler.is_compiling() or is_transformed():
            return None
        if self._types is None:
            return [self.num_edges]
        return None if self._host_type_ptr is None else self._host_type_ptr.diff().tolist()

    def _derive(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """Returns `make()`, which the graph keeps. It must not refer to the graph itself."""
        if torch.compiler.is_compiling():
            return make()
        if "_cache" not in vars(self):
            self._cache = GraphCache()
        return self._cache.get(key, self.device, make)

    def _with_loops(self, dtype: torch.dtype = torch.float32) -> Looped:
        def make() -> Looped:
            edges, csr, *weights = add_self_loops(self._edge_index, self._csr, dtype)
            return Looped(Adjacency._of(edges, csr), *weights)

        return self._derive(("loops", dtype), make)

    def __repr__(self) -> str:
        return (
            f"Adjacency(num_sources={self.num_sources}, num_targets={self.num_targets}, "
            f"num_edges={self.num_edges}, num_types={self.num_types}, device='{self.device}')"
        )
