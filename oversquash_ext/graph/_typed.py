"""Typed edges, indexed so that each relation's matrix meets only the nodes that need it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from oversquash_ext.graph._adjacency import Adjacency
from oversquash_ext.graph._links import Groups, group

Part = TypeVar("Part")


class Slots(NamedTuple):
    """The distinct (relation, node) pairs at one end of the edges, in that order."""

    ptr: Tensor  # Each relation's first slot. On the CPU, because the host loops over them.
    nodes: Tensor
    of_edges: Tensor


def _is_traced() -> bool:
    """Tensors made while tracing must not outlive it."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def _keep(
    parts: dict[Any, Any], key: object, make: Callable[[], Part], device: torch.device
) -> Part:
    """Builds a part at its first use, fit for any later pass, thread or stream."""
    if key not in parts:
        with torch.inference_mode(False):
            part = make()
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        parts[key] = part
    return parts[key]


def _kept(make: Callable[[Any], Part]) -> Callable[[Any], Part]:
    name = make.__name__

    def get(edges: Any) -> Part:
        if not _is_traced():
            return _keep(edges._parts, name, lambda: make(edges), edges.device)
        if name not in edges._parts:  # This index lives for one call.
            edges._parts[name] = make(edges)
        return edges._parts[name]

    return get


class TypedEdges:
    """The edges of an `Adjacency`, sorted by relation. Without types they are all relation 0."""

    def __init__(self, edges: Adjacency, num_relations: int) -> None:
        self._parts: dict[str, Any] = {}
        self.device = edges.device
        self.num_sources, self.num_targets = edges.num_sources, edges.num_targets
        given = edges._types
        types = torch.zeros_like(edges._edge_index[0]) if given is None else given.group_of
        relations = group(types, num_relations, "edge_type", "num_relations")
        self.ptr = relations.ptr.cpu()
        self.types = types.index_select(0, relations.members)
        self.source, self.target = (
            end.index_select(0, relations.members) for end in edges._edge_index.unbind()
        )

    @staticmethod
    def of(edges: Adjacency, num_relations: int) -> "TypedEdges":
        """All layers that run on `edges` share one index."""
        if _is_traced():
            return TypedEdges(edges, num_relations)
        kept = edges._typed_indexes()
        return _keep(kept, num_relations, lambda: TypedEdges(edges, num_relations), edges.device)

    @_kept
    def source_slots(self) -> Slots:
        return self._slots(self.source)

    @_kept
    def target_slots(self) -> Slots:
        return self._slots(self.target)

    @_kept
    def slots_to_nodes(self) -> Adjacency:
        sources = self.source_slots()
        ends = torch.stack([sources.of_edges, self.target])
        return Adjacency(ends, (sources.nodes.size(0), self.num_targets))

    @_kept
    def slots_to_slots(self) -> Adjacency:
        sources, targets = self.source_slots(), self.target_slots()
        ends = torch.stack([sources.of_edges, targets.of_edges])
        return Adjacency(ends, (sources.nodes.size(0), targets.nodes.size(0)))

    @_kept
    def target_slots_by_node(self) -> Groups:
        return group(self.target_slots().nodes, self.num_targets, "the targets", "their number")

    @_kept
    def edges_by_target_slot(self) -> Groups:
        slots = self.target_slots()
        return group(slots.of_edges, slots.nodes.size(0), "the slots", "their number")

    def _slots(self, nodes: Tensor) -> Slots:
        keys, of_edges = torch.unique((self.types.long() << 31) + nodes, return_inverse=True)
        bounds = torch.arange(self.ptr.size(0), device=self.device) << 31
        ptr = torch.searchsorted(keys, bounds).cpu()
        return Slots(ptr, keys & (2**31 - 1), of_edges.int())
