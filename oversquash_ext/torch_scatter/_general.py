"""Serves a call with any arguments: checks them, brings them into rows, and restores the result."""

import math
from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _native
from oversquash_ext._compat.dispatch import is_eager, may_carry_tangents
from oversquash_ext._compat.tracing import is_jit_tracing
from oversquash_ext.graph._checks import as_count, check_count, check_range
from oversquash_ext.ops._by_group import SHORT_TYPES
from oversquash_ext.ops._rows import FLOAT_TYPES
from oversquash_ext.ops._scatter import check_arguments, check_out
from oversquash_ext.torch_scatter._formulas import Grouping, by_formula
from oversquash_ext.torch_scatter._fused import fused
from oversquash_ext.torch_scatter._layout import Layout, aligned, index_of_offsets
from oversquash_ext.torch_scatter._request import KEEPS_SHAPE, Request

# On the CPU, sorting the index pays for a sum of rows from this width.
LEAST_SORTED_WIDTH = 16


def general(
    request: Request, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: Any
) -> tuple[Tensor, Any]:
    """Returns the result, which is `out` if that is given, and an extreme's places."""
    is_csr, is_gather = request.family == "csr", request.kind == "gather"
    name = "indptr" if is_csr else "index"
    if request.family != "scatter":
        dim = _last_dim(index, name, src)
    dim, size_name = check_arguments(src, index, dim, name), "dim_size"
    if out is not None:
        check_out(out, src, dim)
        size, size_name = out.size(dim), f"out.size({dim})"
    elif size is not None and not is_jit_tracing():
        size = as_count(size, "dim_size")
    if is_csr:
        return _by_offsets(request, src, index, dim, out)
    shape = list(src.shape)
    if is_gather:
        shape[dim], size, size_name = index.size(dim), src.size(dim), f"src.size({dim})"
        if out is not None and out.size(dim) != shape[dim]:
            raise ValueError(f"out.size({dim}) is {out.size(dim)}, but index has {shape[dim]}")
    index = aligned(index, shape, dim, name)
    if _suits_torch(request, src, index, dim):
        return sum_with_torch(request.kind, src, index, dim, out, size, size_name), None
    initial = None if out is None or is_gather else out.clone()  # Backward may read it.
    result, places = _by_rows(request, src, index, dim, initial, shape, size, size_name)
    return result.contiguous() if out is None else out.copy_(result), places


def _last_dim(index: Tensor, name: str, src: Tensor) -> int:
    if isinstance(index, Tensor) and isinstance(src, Tensor) and not 1 <= index.dim() <= src.dim():
        raise ValueError(f"{name} must have 1 to {src.dim()} dimensions, but has {index.dim()}")
    return getattr(index, "ndim", 0) - 1


def _by_rows(
    request: Request,
    src: Tensor,
    index: Tensor,
    dim: int,
    initial: Tensor | None,
    shape: list[int],
    size: int | None,
    size_name: str,
) -> tuple[Tensor, Any]:
    """`shape` is that of the tensor which has an entry for each of the index."""
    layout = Layout(index, shape, dim)
    (groups, size), rows = layout.groups(size, size_name), layout.rows(src)
    has_kernels = rows.dtype in FLOAT_TYPES and _native.has_kernels(rows.device)
    if has_kernels and initial is None and is_eager((rows, groups)) and not may_carry_tangents():
        result, items = fused(*request, rows, groups)
    else:
        start = None if initial is None else layout.rows(initial)
        result, items = by_formula(request, rows, Grouping(groups), start)
    length = shape[dim] if request.kind in (*KEEPS_SHAPE, "gather") else size
    places = None if items is None else layout.restored(layout.places(items), length).contiguous()
    return layout.restored(result, length), places


def _by_offsets(
    request: Request, src: Tensor, indptr: Tensor, dim: int, out: Tensor | None
) -> tuple[Tensor, Any]:
    """Entries outside every segment form one more group. `out` is overwritten."""
    size, shape = max(indptr.size(dim) - 1, 0), list(src.shape)
    is_gather = request.kind == "gather"
    name, by_segment = ("src", src) if is_gather else ("out", out)
    if by_segment is not None and by_segment.size(dim) != size and src.numel():
        raise ValueError(
            f"{name}.size({dim}) is {by_segment.size(dim)}, but indptr has {size} segments"
        )
    count = (None if out is None else out.size(dim)) if is_gather else shape[dim]
    index = index_of_offsets(indptr, count)
    if is_gather:
        padding = src.new_zeros(*shape[:dim], size + 1 - shape[dim], *shape[dim + 1 :])
        src, shape[dim] = torch.cat([src, padding], dim), index.size(dim)
    index = aligned(index, shape, dim, "indptr")
    result, places = _by_rows(request, src, index, dim, None, shape, size + 1, "indptr")
    if not is_gather:
        result = result.narrow(dim, 0, size)
        places = None if places is None else places.narrow(dim, 0, size).contiguous()
    if out is None:
        return result.contiguous(), places
    if is_gather:
        return out.copy_(result.where(index < size, out)), None
    return out.copy_(result) if src.numel() else out, places


def _suits_torch(request: Request, src: Tensor, index: Tensor, dim: int) -> bool:
    """On the CPU, `scatter_add_` is repeatable, and needs no sort. A trace of it fixes no size."""
    if request.kind != "sum" and not (request.kind == "mean" and src.is_floating_point()):
        return False
    if is_jit_tracing():
        return True
    if not src.is_cpu or src.dtype in SHORT_TYPES or not is_eager((src, index)):
        return False
    is_of_rows = dim == 0 and all(
        size == 1 or step == 0
        for size, step in zip(index.shape[1:], index.stride()[1:], strict=True)
    )
    is_wide = math.prod(src.shape[1:]) >= LEAST_SORTED_WIDTH
    return not (is_of_rows and is_wide and src.is_floating_point())


def sum_with_torch(
    kind: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: Any,
    size_name: str,
) -> Tensor:
    """Sums or averages by an `aligned` index."""
    shape = src.shape
    index = index if index.dtype == torch.int64 else index.long()
    if out is None:
        if size is None:
            size = check_range(index, "index", None, size_name)
        check_count(size, size_name)
        out = src.new_zeros(*shape[:dim], size, *shape[dim + 1 :])
    try:
        out.scatter_add_(dim, index if index.shape == shape else index.expand_as(src), src)
    except (RuntimeError, IndexError):
        check_range(index, "index", size, size_name)
        raise
    if kind == "sum":
        return out
    sizes = list(index.shape)
    index = index.expand(*sizes[:dim], shape[dim], *sizes[dim + 1 :])
    counts = index.new_zeros(*sizes[:dim], size, *sizes[dim + 1 :])
    return out.div_(
        counts.scatter_add_(dim, index, torch.ones_like(index)).clamp_(min=1).to(out.dtype)
    )
