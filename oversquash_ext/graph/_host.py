"""Small graphs on the CPU, whose arrays stay in the binary until an op asks for them as tensors."""

from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import is_plain, is_profiling
from oversquash_ext._compat.tracing import is_traced
from oversquash_ext._native import binary
from oversquash_ext.graph._adjacency import Adjacency
from oversquash_ext.graph._cache import built_for_training
from oversquash_ext.graph._csr import CsrCsc

# The most edges and nodes. Beyond that, making tensors is a small part of a sort.
MOST_ON_HOST = 2**16
_INDEX_TYPES = (torch.int64, torch.int32)


class HostAdjacency(Adjacency):
    """An `Adjacency` for our own use within one pass. It cannot be pickled, but its `_copy` can."""

    num_sources = num_targets = num_edges = 0
    device = torch.device("cpu")
    _edges: Tensor | None = None

    def __init__(self, host: "binary.HostEdges", sources: int, targets: int, edges: int) -> None:
        self.host, self.num_sources, self.num_targets, self.num_edges = (
            host,
            sources,
            targets,
            edges,
        )

    @property
    def _edge_index(self) -> Tensor:  # type: ignore[override]
        if self._edges is not None:
            return self._edges
        edges = built_for_training(lambda: self._read(0, 2 * self.num_edges).view(2, -1))
        if not is_traced():  # Or the view would belong to a transform.
            self._edges = edges
        return edges

    @cached_property
    def _csr(self) -> CsrCsc:  # type: ignore[override]
        edges = self.num_edges
        lengths = self.num_targets + 1, edges, edges, self.num_sources + 1, edges, edges
        starts = accumulate(lengths, initial=2 * edges)
        return built_for_training(lambda: CsrCsc(*map(self._read, starts, lengths)))

    def _read(self, start: int, length: int) -> Tensor:
        """Shares the binary's memory, and keeps it alive."""
        return torch.frombuffer(self.host, dtype=torch.int32, count=length, offset=4 * start)

    def _copy(self) -> Any:
        """A copy's arrays may be replaced, so it must not lead to the binary's."""
        copy = Adjacency._of(self._edge_index, self._csr)
        copy._types, copy._host_type_ptr = self._types, self._host_type_ptr
        return copy


class HostSlots(NamedTuple):
    """A small graph's slots (see `_slots.py`), as graphs over which a sum moves the rows.

    The sizes count each relation's slots.
    """

    source_sizes: list[int]
    target_sizes: list[int]
    from_sources: HostAdjacency
    from_targets: HostAdjacency
    between: HostAdjacency
    to_targets: HostAdjacency

    @staticmethod
    def of(graph: HostAdjacency, relations: int) -> "HostSlots":
        def make() -> HostSlots:
            found = binary.host_slots(graph.host, graph._types_under(relations), relations)
            sources, targets = sum(found[0]), sum(found[1])
            return HostSlots(
                *found[:2],
                HostAdjacency(found[2], graph.num_sources, sources, sources),
                HostAdjacency(found[3], graph.num_targets, targets, targets),
                HostAdjacency(found[4], sources, targets, graph.num_edges),
                HostAdjacency(found[5], targets, graph.num_targets, targets),
            )

        return graph._derive(("slots", relations), make)


def sort_on_host(edge_index: Tensor, sources: int, targets: int) -> HostAdjacency | None:
    """Checks and sorts a small graph in one call. Gives None for all else, bad input included."""
    if not (is_plain(edge_index) and edge_index.is_cpu) or is_profiling():
        return None
    shape = edge_index.shape
    if len(shape) != 2 or shape[0] != 2 or edge_index.dtype not in _INDEX_TYPES:
        return None
    if not 0 < shape[1] <= MOST_ON_HOST - sources - targets:
        return None
    host = binary.host_edges(edge_index.contiguous(), sources, targets)
    return None if host is None else HostAdjacency(host, sources, targets, shape[1])


def own_graph(edge_index: Tensor, sources: int, targets: int) -> Adjacency:
    """Sorts edges that we derived from a checked graph. It does not synchronise a GPU."""
    found = sort_on_host(edge_index, sources, targets)
    return Adjacency._unchecked(edge_index, sources, targets) if found is None else found
