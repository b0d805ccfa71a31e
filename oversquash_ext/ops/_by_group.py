"""Kernels between items [E, ...] and their groups, for `torch_scatter`. None is differentiable.

csrc/common/kernels.h describes each summary and each spread.
"""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _library, _native, reference
from oversquash_ext._native import binary
from oversquash_ext.graph._csr import Segments, group_unchecked
from oversquash_ext.ops._rows import FLOAT_TYPES, as_dtype, as_matrix, dense_rows

Groups = Segments | binary.HostGroups
SHORT_TYPES = (torch.float16, torch.bfloat16)


def as_segments(groups: Groups) -> Segments:
    if isinstance(groups, Segments):
        return groups
    groups.copy_to(group_of := torch.empty(groups.items, dtype=torch.int32, device="cpu"))
    return group_unchecked(group_of, groups.size)


def widened(x: Tensor) -> Tensor:
    """Gives 16-bit floats the type that they are summed in."""
    return x.float() if x.dtype in SHORT_TYPES else x


def _rows(x: Tensor) -> Tensor:
    """A matrix, or a vector for one column. It is a view if `x` is contiguous."""
    return x if (dims := x.dim()) == 1 else dense_rows(x if dims == 2 else as_matrix(x))


def _item_count(groups: Groups) -> int:
    return groups.perm.size(0) if isinstance(groups, Segments) else groups.items


def sum_groups(x: Tensor, groups: Groups, is_mean: bool, transposed: bool) -> Tensor:
    """Sums or averages each group. Transposed, it gives each item its share of its group's row."""
    count, shape = _item_count(groups) if transposed else groups.size, x.shape
    if len(shape) > 2:
        matrix, x = as_matrix(out := x.new_empty(count, *shape[1:])), as_matrix(x)
    else:  # On a small input, each call saved here shows.
        matrix = out = x.new_empty(count, shape[1]) if len(shape) == 2 else x.new_empty(count)
    binary.sum_groups(matrix, x if x.is_contiguous() else _rows(x), groups, is_mean, transposed)
    return out


def summarize(
    x: Tensor, groups: Groups, summary: str, limit: float = 0.0, keeps_limit: bool = False
) -> tuple[Tensor, Tensor]:
    x = widened(x)
    out = x.new_empty(groups.size, *x.shape[1:])
    second = torch.empty_like(out, dtype=torch.int64 if summary in ("max", "min") else x.dtype)
    results = (out, second) if out.dim() <= 2 else (as_matrix(out), as_matrix(second))
    binary.summarize_groups(*results, _rows(x), groups, summary, limit, keeps_limit)
    return out, second


def spread(
    kind: str,
    groups: Groups,
    first: Tensor,
    second: Tensor,
    x: Tensor | None = None,
    y: Tensor | None = None,
) -> Tensor:
    out = first.new_empty(_item_count(groups), *first.shape[1:])
    x, y = None if x is None else _rows(x), None if y is None else _rows(y)
    matrix = out if out.dim() <= 2 else as_matrix(out)
    binary.spread_groups(matrix, _rows(first), _rows(second), x, y, groups, kind)
    return out


def _first_extremes(
    x: Tensor, ptr: Tensor, perm: Tensor, group_of: Tensor, reduce: str, *bounds: Any
) -> tuple[Tensor, Tensor]:
    groups = Segments(ptr, perm, group_of)
    if x.dtype not in FLOAT_TYPES or _native.needs_reference(x.device):
        best, items = reference.first_extremes(widened(x), group_of, groups.size, reduce, *bounds)
    else:
        best, items = summarize(x, groups, reduce, *bounds)
    return as_dtype(best, x.dtype), items


def _first_extremes_fake(x: Tensor, ptr: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    best = x.new_empty(ptr.size(0) - 1, *x.shape[1:])
    return best, torch.empty_like(best, dtype=torch.int64)


first_extremes = _library.define(
    "first_extremes(Tensor x, Tensor ptr, Tensor perm, Tensor group_of, str reduce, float limit, "
    "bool keeps_limit) -> (Tensor, Tensor)",
    _first_extremes,
    _first_extremes_fake,
)
