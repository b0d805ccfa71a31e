"""The index arrays that kernels read, and the registered ops that check input and build them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext._compat.tracing import unbacked_size
from oversquash_ext._native import MAX_COUNT
from oversquash_ext.graph import _sorting
from oversquash_ext.graph._checks import check_count
from oversquash_ext.graph._sorting import Limit, RangeCheck, Sorted
from oversquash_ext.graph._transfers import Readback


class CsrCsc(NamedTuple):
    """Edges as int32 CSR arrays, once by target and once by source.

    A `ptr` of None means one edge in each row. The `edge` arrays give each entry's place in the
    caller's edge order; they are None where edges carry no values.
    """

    target_ptr: Tensor | None
    sources: Tensor
    edge_by_target: Tensor | None
    source_ptr: Tensor | None
    targets: Tensor
    edge_by_source: Tensor | None

    def map(self, move: Callable[[Tensor], Tensor]) -> "CsrCsc":
        return CsrCsc(*(None if array is None else move(array) for array in self))  # type: ignore[arg-type]


class Segments(NamedTuple):
    """Items sorted into groups: nodes into graphs, or rows into the segments of a scatter."""

    ptr: Tensor
    perm: Tensor
    segment_of: Tensor

    @property
    def size(self) -> int:
        return self.ptr.size(0) - 1

    def counts(self) -> Tensor:
        return self.ptr[1:] - self.ptr[:-1]

    def as_csr(self) -> CsrCsc:
        """An edge from each item to its group."""
        return CsrCsc(self.ptr, self.perm, None, None, self.segment_of, None)


class MeasuredSegments(NamedTuple):
    """Segments whose sizes the host knows, so that nothing needs to ask a GPU for them.

    `extents` has no elements. Its shape is (the size of the average item's group, the largest size
    if the items came in order or else 0, 0): torch.compile passes a shape along, and records a
    CUDA graph anew when it changes.
    """

    groups: Segments
    extents: Tensor
    host_ptr: Tensor

    @staticmethod
    def of(found: Sorted) -> "MeasuredSegments":
        assert found.host_ptr is not None
        mean = round(found.squared_sizes / max(found.keys.size(0), 1))
        extents = extents_of(found.ptr, mean, found.largest_size if found.is_sorted else 0)
        return MeasuredSegments(Segments(*found[:3]), extents, found.host_ptr)


def extents_of(ptr: Tensor, *sizes: int) -> Tensor:
    # Inductor loses track of an unknown size that is also a stride.
    # The 0 comes third, since torch multiplies the sizes in turn, and refuses an overflow.
    return ptr.new_empty_strided((*sizes[:2], 0, *sizes[2:]), (1,) * (len(sizes) + 1))


def _int32(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _group(index: Tensor, size: int | None, name: str, size_name: str) -> tuple[Tensor, ...]:
    return _sorting.sort_into_groups(index, Limit(name, size, size_name))[:3]


def _group_fake(index: Tensor, size: int | None, *_: Any) -> tuple[Tensor, ...]:
    offsets = unbacked_size(at_least=1) if size is None else size + 1
    return _int32(index, offsets), _int32(index, *index.shape), _int32(index, *index.shape)


def _group_and_measure(
    index: Tensor, size: int | None, name: str, size_name: str
) -> tuple[Tensor, ...]:
    found = _sorting.sort_into_groups(index, Limit(name, size, size_name), measures=True)
    groups, extents, host_ptr = MeasuredSegments.of(found)
    return *groups, extents, host_ptr


def _group_and_measure_fake(index: Tensor, size: int | None, *_: Any) -> tuple[Tensor, ...]:
    ptr, *others = _group_fake(index, size)
    extents = extents_of(ptr, unbacked_size(), unbacked_size())
    return ptr, *others, extents, torch.empty_like(ptr, device="cpu")


def edge_limits(num_sources: int, num_targets: int) -> list[Limit]:
    names = ("the number of sources", "the number of targets")
    if num_sources == num_targets:
        names = ("num_nodes", "num_nodes")
    return [
        Limit("edge_index[0]", num_sources, names[0]),
        Limit("edge_index[1]", num_targets, names[1]),
    ]


def _sort_edges_unchecked(edge_index: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    return _sorting.sort_both_ways(edge_index, edge_limits(*sizes))


def _sort_edges_unchecked_fake(edge_index: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    count = 6 if _sorting.has_cuda_kernels(edge_index) else 0
    return *_sort_edges_fake(edge_index, *sizes), edge_index.new_empty(count, dtype=torch.int64)


def _sort_edges(edge_index: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    *arrays, findings = _sort_edges_unchecked(edge_index, *sizes)
    if findings.size(0):
        RangeCheck(findings, edge_limits(*sizes)).finish()
    return tuple(arrays)


def _sort_edges_fake(edge_index: Tensor, num_sources: int, num_targets: int) -> tuple[Tensor, ...]:
    count = edge_index.size(1)
    lengths = (num_targets + 1, count, count, num_sources + 1, count, count)
    return _int32(edge_index, 2, count), *(_int32(edge_index, length) for length in lengths)


def check_sizes(host_sizes: Tensor) -> int:
    """Returns their sum."""
    check_count(host_sizes.size(0), "the number of sizes")
    low, high = map(int, host_sizes.aminmax()) if host_sizes.size(0) else (0, 0)
    if low < 0 or high > MAX_COUNT:
        raise IndexError(f"sizes holds {low if low < 0 else high}, outside [0, {MAX_COUNT}]")
    total = int(host_sizes.sum())
    check_count(total, "the sum of sizes")
    return total


def _batch_from_sizes(sizes: Tensor) -> Tensor:
    check_count(sizes.size(0), "the number of sizes")
    return torch.repeat_interleave(sizes.long(), output_size=check_sizes(Readback(sizes).wait()))


def _batch_from_sizes_fake(sizes: Tensor) -> Tensor:
    return sizes.new_empty(unbacked_size(), dtype=torch.int64)


def _tensors(count: int) -> str:
    return f"({', '.join(['Tensor'] * count)})"


_GROUP_ARGUMENTS = "(Tensor index, SymInt? size, str name, str size_name)"
_EDGE_ARGUMENTS = "(Tensor edge_index, SymInt num_sources, SymInt num_targets)"
_group_op = _library.define(
    f"group{_GROUP_ARGUMENTS} -> {_tensors(3)}", _group, _group_fake, reads_back=True
)
_group_and_measure_op = _library.define(
    f"group_and_measure{_GROUP_ARGUMENTS} -> {_tensors(5)}",
    _group_and_measure,
    _group_and_measure_fake,
    reads_back=True,
)
_group_unchecked_op = _library.define(
    f"group_unchecked(Tensor index, SymInt size) -> {_tensors(3)}",
    _sorting.sort_into_groups_unchecked,
    _group_fake,
)
_sort_edges_op = _library.define(
    f"sort_edges{_EDGE_ARGUMENTS} -> {_tensors(7)}", _sort_edges, _sort_edges_fake, reads_back=True
)
_sort_edges_unchecked_op = _library.define(
    f"sort_edges_unchecked{_EDGE_ARGUMENTS} -> {_tensors(8)}",
    _sort_edges_unchecked,
    _sort_edges_unchecked_fake,
)
batch_from_sizes = _library.define(
    "batch_from_sizes(Tensor sizes) -> Tensor",
    _batch_from_sizes,
    _batch_from_sizes_fake,
    reads_back=True,
)


def can_check_later(index: Tensor) -> bool:
    """A tracer would record the sort without the check that follows it."""
    return _sorting.has_cuda_kernels(index) and _library.is_eager((index,))


def group(index: Tensor, size: int | None, name: str, size_name: str) -> Segments:
    """Checks a 1-D `index` and sorts by it. The names are for error messages."""
    return Segments(*_group_op(index, size, name, size_name))


def group_and_measure(
    index: Tensor, size: int | None, name: str, size_name: str
) -> MeasuredSegments:
    ptr, perm, segment_of, extents, host_ptr = _group_and_measure_op(index, size, name, size_name)
    return MeasuredSegments(Segments(ptr, perm, segment_of), extents, host_ptr)


def group_unchecked(index: Tensor, size: int) -> Segments:
    """`group` for an index of our own making. It does not synchronise a GPU."""
    return Segments(*_group_unchecked_op(index, size))


def sort_edges(edge_index: Tensor, num_sources: int, num_targets: int) -> tuple[Tensor, CsrCsc]:
    """Checks `edge_index`. Returns an int32 copy of it, and its CSR arrays."""
    edges, *arrays = _sort_edges_op(edge_index, num_sources, num_targets)
    return edges, CsrCsc(*arrays)


def sort_edges_unchecked(
    edge_index: Tensor, num_sources: int, num_targets: int
) -> tuple[Tensor, CsrCsc, Tensor]:
    """`sort_edges` that does not synchronise a GPU. Also returns findings for a `RangeCheck`."""
    edges, *arrays, findings = _sort_edges_unchecked_op(edge_index, num_sources, num_targets)
    return edges, CsrCsc(*arrays), findings
