"""Checks indices and sorts by them, in the way that suits their device.

On a GPU one kernel does both. It clamps the indices, so its arrays are safe to use before the host
has read its findings, and indices of our own making need no reading at all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext import _native
from oversquash_ext.graph._checks import check_count, check_extremes, check_range
from oversquash_ext.graph._transfers import Readback

# Without a bound, a GPU first makes room for a group for each item, and for so many more.
_SPARE_GROUPS = 1024


class Limit(NamedTuple):
    """The arguments of `check_range` after the index."""

    name: str
    bound: int | None
    bound_name: str


class Sorted(NamedTuple):
    """The arrays of a `Segments`, and if asked for, what the host knows of them."""

    ptr: Tensor
    order: Tensor
    keys: Tensor
    host_ptr: Tensor | None = None
    squared_sizes: int = 0
    largest_size: int = 0
    is_sorted: bool = False


def has_cuda_kernels(index: Tensor) -> bool:
    return index.is_cuda and _native.has_kernels(index.device)


class RangeCheck:
    """Starts to read a GPU sort's findings: for each row, its extremes and its descents."""

    def __init__(self, findings: Tensor, limits: Sequence[Limit]) -> None:
        self._findings, self._limits = Readback(findings), limits

    def finish(self) -> list[tuple[int, bool]]:
        """Raises for an index out of range. Returns each row's bound, and whether it is sorted."""
        rows = zip(self._findings.wait().view(-1, 3).tolist(), self._limits, strict=True)
        found = []
        for (low, high, descents), limit in rows:
            if low > high:  # The row is empty.
                low, high = 0, -1
            found.append((check_extremes(low, high, *limit), descents == 0))
        return found


class SegmentSort:
    """A checked sort of a 1-D index on a GPU. The host waits only in `finish`."""

    def __init__(self, index: Tensor, limit: Limit, measures: bool) -> None:
        self._index, self._limit, self._measures = index, limit, measures
        guess = min(index.size(0) + _SPARE_GROUPS, _native.MAX_COUNT - 1)
        self._start(guess if limit.bound is None else limit.bound)

    def _start(self, size: int) -> None:
        *self._arrays, findings = _launch(self._index, [self._limit._replace(bound=size)])
        self._check = RangeCheck(findings, [self._limit])
        self._host_ptr = Readback(self._arrays[1]) if self._measures else None

    def finish(self) -> Sorted:
        ((size, is_sorted),) = self._check.finish()
        if size >= self._arrays[1].size(0):
            self._start(size)
        keys, ptr, order = self._arrays
        found = Sorted(ptr.resize_(size + 1), order, keys, is_sorted=is_sorted)
        if self._host_ptr is None:
            return found
        return measured(found, self._host_ptr.wait()[: size + 1].clone())


def measured(found: Sorted, host_ptr: Tensor) -> Sorted:
    sizes = host_ptr.diff().long()
    largest = int(sizes.max()) if sizes.size(0) else 0
    return found._replace(host_ptr=host_ptr, squared_sizes=int(sizes @ sizes), largest_size=largest)


def sort_into_groups(index: Tensor, limit: Limit, measures: bool = False) -> Sorted:
    """Checks a 1-D index. Synchronises a GPU once."""
    if has_cuda_kernels(index):
        return SegmentSort(index, limit, measures).finish()
    keys, (size,) = _narrow(index, [limit])
    if index.is_cpu:
        ptr, order = keys.new_empty(size + 1), torch.empty_like(keys)
        measures_found = _native.binary.counting_sort(ptr, order, None, keys, None)
        return Sorted(ptr, order, keys, ptr.clone() if measures else None, *measures_found)
    ptr, _, order = _torch_sort(keys, size, keys)
    return measured(Sorted(ptr, order, keys), ptr.cpu()) if measures else Sorted(ptr, order, keys)


def sort_into_groups_unchecked(index: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    limit = Limit("an index", size, "its bound")
    if not has_cuda_kernels(index):
        return sort_into_groups(index, limit)[:3]
    keys, ptr, order, _ = _launch(index, [limit])
    return ptr, order, keys


def sort_both_ways(edge_index: Tensor, limits: Sequence[Limit]) -> tuple[Tensor, ...]:
    """Returns an int32 copy of [2, E], the arrays of a `CsrCsc`, and findings for a `RangeCheck`.

    Other devices than a GPU check at once, and have no findings.
    """
    if has_cuda_kernels(edge_index):
        return _launch(edge_index, limits)
    edges, (sources, targets) = _narrow(edge_index, limits)
    if edges.is_cpu:
        csr = _empty_csr(edges, sources, targets)
        _native.binary.sort_edges(csr, edges)
    else:
        source, target = edges.unbind()
        csr = *_torch_sort(target, targets, source), *_torch_sort(source, sources, target)
    return edges, *csr, edges.new_empty(0, dtype=torch.int64)


def _empty_copy(index: Tensor, name: str) -> Tensor:
    check_count(index.size(-1), f"the number of entries in {name}")
    return torch.empty_like(index, dtype=torch.int32, memory_format=torch.contiguous_format)


def _empty_csr(edges: Tensor, sources: int, targets: int) -> tuple[Tensor, ...]:
    first, like = edges.new_empty(edges.size(1)), torch.empty_like
    by_target = edges.new_empty(targets + 1), first, like(first)
    return *by_target, edges.new_empty(sources + 1), like(first), like(first)


def _narrow(index: Tensor, limits: Sequence[Limit]) -> tuple[Tensor, list[int]]:
    """An int32 copy of an index with a row for each limit, and the bound of each row."""
    copy = _empty_copy(index, limits[0].name)
    if not index.is_cpu:
        rows = zip((index,) if index.dim() == 1 else index.unbind(), limits, strict=True)
        return copy.copy_(index), [check_range(row, *limit) for row, limit in rows]
    extremes = _native.binary.narrow_keys(copy, index.contiguous())
    found = zip(extremes, limits, strict=True)
    return copy, [check_extremes(low, high, *limit) for (low, high), limit in found]


def _launch(index: Tensor, limits: Sequence[Limit]) -> tuple[Tensor, ...]:
    """The clamped copy, then (ptr, order) or the arrays of a `CsrCsc`, then the findings."""
    for limit in limits:
        check_count(limit.bound or 0, limit.bound_name)
    copy, sizes = _empty_copy(index, limits[0].name), [limit.bound or 0 for limit in limits]
    arrays: tuple[Tensor, ...]
    if len(sizes) == 1:
        arrays = copy.new_empty(sizes[0] + 1), torch.empty_like(copy)
    else:
        arrays = _empty_csr(copy, *sizes)
    findings = index.new_empty(3 * len(sizes), dtype=torch.int64)
    keys = index if index.stride(-1) == 1 else index.contiguous()
    _native.binary.sort_keys(findings, copy, arrays, keys)
    return copy, *arrays, findings


def sort_on_cpu(keys: Tensor, buckets: int, payload: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A stable sort. Returns each key's offset, the sorted payload, and the permutation."""
    ptr, order, carried = keys.new_empty(buckets + 1), *map(torch.empty_like, (keys, payload))
    _native.binary.counting_sort(ptr, order, carried, keys, payload)
    return ptr, carried, order


def _torch_sort(keys: Tensor, buckets: int, payload: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`sort_on_cpu` for devices without kernels."""
    sorted_keys, order = keys.sort(stable=True)
    bounds = torch.arange(buckets + 1, dtype=torch.int32, device=keys.device)
    return torch.searchsorted(sorted_keys, bounds, out_int32=True), payload[order], order.int()
