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


def read_keys(
    index: Tensor, limits: Sequence[Limit], counts_squares: bool = False
) -> tuple[Tensor, list[Keys]]:
    """Copies a 1-D index, or one with a row for each limit. Synchronises a GPU once."""
    check_count(index.size(-1), f"the number of entries in {limits[0].name}")
    copy = index.new_empty(index.shape, dtype=torch.int32)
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
