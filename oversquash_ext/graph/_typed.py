"""Typed edges, indexed so that each relation's matrix meets only the nodes that need it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import is_traced
from oversquash_ext.graph._adjacency import Adjacency
from oversquash_ext.graph._cache import GraphCache
from oversquash_ext.graph._csr import Segments, group_unchecked
from oversquash_ext.graph._slots import Slots, exact_slots, sort_keys, tiled_slots
from oversquash_ext.graph._sorting import has_cuda_kernels
from oversquash_ext.graph._transfers import is_capturing

Part = TypeVar("Part")


def _kept(make: Callable[[Any], Part]) -> Callable[[Any], Part]:
    name = make.__name__
    return lambda edges: edges.keep(name, lambda: make(edges))


class TypedEdges:
    """The edges of an `Adjacency`, sorted by relation. Without types they are all relation 0."""

    def __init__(self, edges: Adjacency, num_relations: int) -> None:
        # An index made for one trace or capture is not shared, so it may keep all its parts.
        is_temporary = is_traced() or is_capturing(edges.device)
        self._parts: GraphCache | dict[Hashable, Any] = {} if is_temporary else GraphCache()
        self.num_sources, self.num_targets = edges.num_sources, edges.num_targets
        self.num_relations = num_relations
        self._order(edges, edges._types_under(num_relations))

    def _order(self, edges: Adjacency, types: Tensor) -> None:
        relations = group_unchecked(types, self.num_relations)
        self.ptr = relations.ptr.cpu()
        self.types = types.index_select(0, relations.perm)
        self.source, self.target = (
            end.index_select(0, relations.perm) for end in edges._edge_index.unbind()
        )

    @staticmethod
    def of(edges: Adjacency, num_relations: int) -> "TypedEdges":
        """All layers that run on `edges`, on one stream, share one index."""
        kind = TiledEdges if has_cuda_kernels(edges._edge_index) else TypedEdges
        return edges._derive(("typed", num_relations), lambda: kind(edges, num_relations))

    def keep(self, key: Hashable, make: Callable[[], Part]) -> Part:
        """Builds a part of the index at its first use."""
        if isinstance(self._parts, GraphCache):
            return self._parts.get(key, self.types.device, make)
        if key not in self._parts:
            self._parts[key] = make()
        return self._parts[key]

    @_kept
    def source_slots(self) -> Slots:
        return self._slots(0)

    @_kept
    def target_slots(self) -> Slots:
        return self._slots(1)

    def _slots(self, end: int) -> Slots:
        return exact_slots(self.types, self.target if end else self.source, self.num_relations)

    @_kept
    def slots_to_nodes(self) -> Adjacency:
        sources = self.source_slots()
        ends = torch.stack([sources.of_edges, self.target])
        return Adjacency._unchecked(ends, sources.count, self.num_targets)

    @_kept
    def slots_to_slots(self) -> Adjacency:
        sources, targets = self.source_slots(), self.target_slots()
        ends = torch.stack([sources.of_edges, targets.of_edges])
        return Adjacency._unchecked(ends, sources.count, targets.count)

    @_kept
    def target_slots_by_node(self) -> Segments:
        slots = self.target_slots()
        if slots.by_node is not None:
            return slots.by_node
        return group_unchecked(slots.nodes, self.num_targets)

    @_kept
    def edges_by_target_slot(self) -> Segments:
        slots = self.target_slots()
        return group_unchecked(slots.of_edges, slots.count)

    def relation_degrees(self) -> Tensor:
        """For each edge, the edges of its relation into its target."""
        by_slot = self.edges_by_target_slot()
        return by_slot.counts().index_select(0, by_slot.segment_of)


class TiledEdges(TypedEdges):
    """The index for a GPU, whose sizes do not depend on the data. The edges keep their order."""

    def _order(self, edges: Adjacency, types: Tensor) -> None:
        self.types, self._by_end = types, (edges._edges_by(0), edges._edges_by(1))
        self.source, self.target = edges._edge_index.unbind()

    def _slots(self, end: int) -> Slots:
        return tiled_slots(self.types, self._by_end[end], self.num_relations)

    @_kept
    def edge_slots(self) -> Slots:
        """A slot for each edge."""
        edges = torch.arange(self.types.size(0) + 1, dtype=torch.int32, device=self.types.device)
        return tiled_slots(self.types, Segments(edges, edges[:-1], edges[:-1]), self.num_relations)

    def relation_degrees(self) -> Tensor:
        keys, in_order, _ = sort_keys(self.types, self._by_end[1], self.num_relations)
        return torch.searchsorted(in_order, keys, right=True) - torch.searchsorted(in_order, keys)
