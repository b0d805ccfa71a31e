"""Checks indices and sorts by them, in the way that suits their device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext import _native
from oversquash_ext.graph._checks import check_count, check_extremes, check_range

# Of a survey: few enough that the host reads their findings at once.
_MOST_PARTS, _KEYS_PER_PART = 128, 1024


class Keys(NamedTuple):
    """An int32 copy of an index that lies in [0, buckets), and what the check learned of it."""

    values: Tensor
    buckets: int
    is_sorted: bool = False
    squared_runs: int | None = None  # the sum of its squared counts


class Limit(NamedTuple):
    """The arguments of `check_range` after the index."""

    name: str
    bound: int | None
    bound_name: str


def _has_cuda_kernels(index: Tensor) -> bool:
    return index.is_cuda and _native.has_kernels(index.device)


def _has_cpu_kernels(index: Tensor) -> bool:
    return index.is_cpu and not _has_cuda_kernels(index)  # The simulator's tensors are both.


def sort_into_groups(
    index: Tensor, limit: Limit, counts_squares: bool = False
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Checks a 1-D index. Returns the arrays of a `Groups`, and if asked Σ (group size)²."""
    if _has_cpu_kernels(index):
        copy, (size,) = _narrow(index, [limit])
        ptr, order = copy.new_empty(size + 1), torch.empty_like(copy)
        return ptr, order, copy, _native.binary.counting_sort(ptr, order, None, copy, None)
    copy, (keys,) = _read_keys(index, [limit], counts_squares)
    ptr, order = sort(keys)
    squares = keys.squared_runs
    if counts_squares and squares is None:
        squares = int(ptr.diff().long().square().sum())
    return ptr, order, copy, squares or 0


def sort_both_ways(edge_index: Tensor, limits: Sequence[Limit]) -> tuple[Tensor, ...]:
    """Checks [2, E]. Returns an int32 copy of it, and then the arrays of a `Links`."""
    if _has_cpu_kernels(edge_index):
        edges, (sources, targets) = _narrow(edge_index, limits)
        first, like = edges.new_empty(edges.size(1)), torch.empty_like
        by_target = edges.new_empty(targets + 1), first, like(first)
        links = *by_target, edges.new_empty(sources + 1), like(first), like(first)
        _native.binary.sort_edges(links, edges)
        return edges, *links
    edges, (source, target) = _read_keys(edge_index, limits)
    return edges, *sort(target, source.values), *sort(source, target.values)


def _empty_copy(index: Tensor, name: str) -> Tensor:
    check_count(index.size(-1), f"the number of entries in {name}")
    return torch.empty_like(index, dtype=torch.int32, memory_format=torch.contiguous_format)


def _narrow(index: Tensor, limits: Sequence[Limit]) -> tuple[Tensor, list[int]]:
    """An int32 copy of an index with a row for each limit, and the bound of each row."""
    copy = _empty_copy(index, limits[0].name)
    extremes = _native.binary.narrow_keys(copy, index.contiguous())
    rows = zip(extremes, limits, strict=True)
    return copy, [check_extremes(low, high, *limit) for (low, high), limit in rows]


def _read_keys(
    index: Tensor, limits: Sequence[Limit], counts_squares: bool = False
) -> tuple[Tensor, list[Keys]]:
    """`_narrow` for other devices. Synchronises a GPU once."""
    copy = _empty_copy(index, limits[0].name)
    rows, copies = ((part,) if part.dim() == 1 else part.unbind() for part in (index, copy))
    if index.numel() == 0 or not _has_cuda_kernels(index):
        sizes = [check_range(row, *limit) for row, limit in zip(rows, limits, strict=True)]
        return copy.copy_(index), list(map(Keys, copies, sizes))

    parts = min(_MOST_PARTS, -(-index.size(-1) // _KEYS_PER_PART))
    findings = index.new_empty(len(limits), 4 * parts, dtype=torch.int64)
    for place, (row, own) in enumerate(zip(rows, copies, strict=True)):
        _native.binary.survey_keys(findings[place], own, row.contiguous(), counts_squares)
    keys = []
    for own, limit, found in zip(copies, limits, findings.tolist(), strict=True):
        size = check_extremes(min(found[0::4]), max(found[1::4]), *limit)
        is_sorted = not any(found[2::4])
        squares = sum(found[3::4]) if is_sorted and counts_squares else None
        keys.append(Keys(own, size, is_sorted, squares))
    return copy, keys


def sort(keys: Keys, payload: Tensor | None = None) -> tuple[Tensor, ...]:
    """A stable sort. Returns each key's offset, the sorted payload if any, and the permutation."""
    values = keys.values
    has_cuda_kernels = _has_cuda_kernels(values)
    if not (values.is_cpu or has_cuda_kernels):
        return _torch_sort(values, keys.buckets, payload)
    ptr, order = values.new_empty(keys.buckets + 1), torch.empty_like(values)
    carried = None if payload is None else torch.empty_like(payload)
    if has_cuda_kernels:
        values, permutation = (values, None) if keys.is_sorted else values.sort(stable=True)
        _native.binary.place_keys(ptr, order, carried, values, payload, permutation)
    else:
        _native.binary.counting_sort(ptr, order, carried, values, payload)
    return (ptr, order) if carried is None else (ptr, carried, order)


def _torch_sort(keys: Tensor, buckets: int, payload: Tensor | None) -> tuple[Tensor, ...]:
    sorted_keys, order = keys.sort(stable=True)
    bounds = torch.arange(buckets + 1, dtype=torch.int32, device=keys.device)
    ptr = torch.searchsorted(sorted_keys, bounds, out_int32=True)
    return (ptr, order.int()) if payload is None else (ptr, payload[order], order.int())
