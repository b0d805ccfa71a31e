"""The arrays of all pairs from one set of nodes to another, and the op that builds them."""

from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext._compat.tracing import unbacked_size
from oversquash_ext.graph._csr import Segments, extents_of
from oversquash_ext.graph._sorting import (
    Limit,
    SegmentSort,
    Sorted,
    has_cuda_kernels,
    sort_into_groups,
)


class PairEnds(NamedTuple):
    """The `Segments` of the sources, then of the targets. With one set of nodes they are equal.

    Ops take it in a union with `CsrCsc`, so the two must share no field's name.
    """

    source_offsets: Tensor
    source_perm: Tensor
    source_batch: Tensor
    target_offsets: Tensor
    target_perm: Tensor
    target_batch: Tensor

    @property
    def sources(self) -> Segments:
        return Segments(self.source_offsets, self.source_perm, self.source_batch)

    @property
    def targets(self) -> Segments:
        return Segments(self.target_offsets, self.target_perm, self.target_batch)

    def sources_by_target(self) -> Segments:
        """The sources of each graph, and the graph of each target: all that lists pairs."""
        return Segments(self.source_offsets, self.source_perm, self.target_batch)

    def reversed(self) -> "PairEnds":
        return PairEnds(*self[3:], *self[:3])


class Extents(NamedTuple):
    """What the host knows of the graphs' sizes. See `MeasuredSegments` for how it travels.

    Attributes:
        degree: the pairs over the mean of the numbers of sources and of targets.
        most_targets, most_sources: of any graph, if both sets came in order and no graph has one
            without the other. Or else 0.
        mean_targets, mean_sources: of the average target's graph, and of the average source's.
    """

    degree: int
    most_targets: int
    most_sources: int
    mean_targets: int
    mean_sources: int

    @staticmethod
    def of(extents: Tensor) -> "Extents":
        if is_of_two_sets(extents):
            return Extents(*extents.shape[:2], *extents.shape[3:])
        mean, largest, _ = extents.shape
        return Extents(mean, largest, largest, mean, mean)


def is_of_two_sets(extents: Tensor) -> bool:
    return extents.dim() > 3


def _extents(sources: Sorted, targets: Sorted, sizes: list[Tensor]) -> Extents:
    sides = targets, sources
    nodes = sum(side.keys.size(0) for side in sides)
    is_even = torch.equal(sizes[0] > 0, sizes[1] > 0) and sources.is_sorted and targets.is_sorted
    return Extents(
        round(2 * int(sizes[0] @ sizes[1]) / max(nodes, 1)),
        *(side.largest_size * is_even for side in sides),
        *(round(side.squared_sizes / max(side.keys.size(0), 1)) for side in sides),
    )


def _with_graphs(found: Sorted, count: int) -> Sorted:
    """Appends empty graphs."""
    assert found.host_ptr is not None
    if (missing := count + 1 - found.ptr.size(0)) == 0:
        return found
    ptr, host_ptr = (torch.cat([x, x[-1:].expand(missing)]) for x in (found.ptr, found.host_ptr))
    return found._replace(ptr=ptr, host_ptr=host_ptr)


def _group_two_sets(
    source_batch: Tensor, target_batch: Tensor, size: int | None
) -> tuple[Tensor, ...]:
    jobs = [
        (batch, Limit(name, size, "num_graphs"), True)
        for batch, name in ((source_batch, "source_batch"), (target_batch, "target_batch"))
    ]
    if has_cuda_kernels(source_batch):  # Both start before the host waits, so it waits once.
        found = [sort.finish() for sort in [SegmentSort(*job) for job in jobs]]
    else:
        found = [sort_into_groups(*job) for job in jobs]
    count = max(side.ptr.size(0) for side in found) - 1
    sources, targets = (_with_graphs(side, count) for side in found)
    host_ptrs = [side.host_ptr for side in (sources, targets) if side.host_ptr is not None]
    extents = _extents(sources, targets, [ptr.diff().long() for ptr in host_ptrs])
    return *sources[:3], *targets[:3], extents_of(sources.ptr, *extents), *host_ptrs


def _group_two_sets_fake(
    source_batch: Tensor, target_batch: Tensor, size: int | None
) -> tuple[Tensor, ...]:
    offsets = unbacked_size(at_least=1) if size is None else size + 1
    arrays = [
        batch.new_empty(length, dtype=torch.int32)
        for batch in (source_batch, target_batch)
        for length in (offsets, batch.size(0), batch.size(0))
    ]
    extents = extents_of(arrays[0], *(unbacked_size() for _ in Extents._fields))
    return *arrays, extents, *(torch.empty_like(arrays[0], device="cpu") for _ in range(2))


# Checks both batches. Returns the fields of `PairEnds`, the extents, and each `ptr` on the host.
group_two_sets = _library.define(
    "group_two_sets(Tensor source_batch, Tensor target_batch, SymInt? size)"
    f" -> ({', '.join(['Tensor'] * 9)})",
    _group_two_sets,
    _group_two_sets_fake,
    reads_back=True,
)
