"""`scatter` with torch_scatter's signature, broadcasting and results."""

import math

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import may_carry_tangents
from oversquash_ext.graph._checks import (
    as_count,
    check_dense,
    check_elements,
    check_index_type,
    check_same_device,
)
from oversquash_ext.graph._csr import Segments, group, group_unchecked
from oversquash_ext.ops._pool import pool
from oversquash_ext.ops._rows import FLOAT_TYPES, as_matrix, shaped_like_rows_of
from oversquash_ext.reference import accumulator

_TORCH_NAMES = {"sum": "sum", "mean": "sum", "max": "amax", "min": "amin", "mul": "prod"}


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Sums the entries of `src` that share an `index` along `dim`, as `scatter` does.

    Args:
        src: floating-point or integer values, of any shape.
        index: int32 or int64, [src.size(dim)] or broadcast to `src`.
        dim: the dimension to sum along.
        out: is added to in place, and returned.
        dim_size: by default the largest index plus one.

    Returns:
        The shape and dtype of `src`, with `dim_size` entries along `dim`.

    Examples:
        >>> ox.ops.scatter_sum(torch.tensor([1, 2, 4]), torch.tensor([0, 0, 2]))
        tensor([3, 0, 4])
    """
    return scatter(src, index, dim, out, dim_size)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the entries of `src` that share an `index` along `dim`.

    A segment without entries gets 0, or 1 for "mul". Ties and NaN are as in `aggregate`;
    `oversquash_ext.torch_scatter` has torch_scatter's own rules. Integers and "mul" go through
    torch's ops, so on CUDA "mul" is not bitwise repeatable.

    The index is checked and sorted on every call, which synchronises a GPU. To reuse it, build an
    `Adjacency` and call `aggregate`.

    Args:
        src: floating-point or integer values, of any shape. An integer mean is rounded down.
        index: int32 or int64. A 1-D index runs along `dim`. Any other gains trailing dimensions and
            is broadcast to the shape of `src`.
        dim: the dimension to reduce along.
        out: updated in place and returned. Its values join the reduction; for "mean" they join the
            sum but not the count.
        dim_size: by default the largest index plus one. `out` overrides it.
        reduce: "sum" (or "add"), "mean", "max", "min" or "mul".

    Returns:
        The shape and dtype of `src`, with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.tensor([1.0, 3.0, 4.0]), torch.tensor([0, 0, 2])
        >>> ox.ops.scatter(src, index, dim_size=4, reduce="mean")
        tensor([2., 0., 4., 0.])
    """
    reduce = "sum" if reduce == "add" else reduce
    dim = _check_call(src, index, dim, reduce)
    size: int | None
    if out is not None:
        check_out(out, src, dim)
        size, size_name = out.size(dim), f"out.size({dim})"
    else:
        size, size_name = None if dim_size is None else as_count(dim_size, "dim_size"), "dim_size"

    # From here on, the reduction runs along dimension 0.
    index = _compact_index(index, src, dim)
    values = src.movedim(dim, 0) if dim else src
    initial = out.movedim(dim, 0) if out is not None and dim else out
    if index.dim() > 1:  # Every element becomes a row.
        check_elements(index.shape, "index")
        if size is not None:
            check_elements((size, *values.shape[1:]), "the result")
    groups = group(index.reshape(-1), size, "index", size_name)
    if index.dim() == 1:
        result = reduce_rows(values, groups, reduce, initial)
    else:
        result = _scatter_elements(values, index, groups.size, reduce, initial)
    result = result.movedim(0, dim) if dim else result
    return result.contiguous() if out is None else out.copy_(result)


def scatter_unchecked(rows: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    """`scatter` along dimension 0, by an index of our own making. It does not synchronise a GPU."""
    reduce = "sum" if reduce == "add" else reduce
    _check_call(rows, index, 0, reduce)
    return reduce_rows(rows, group_unchecked(index, size), reduce, None)


def _scatter_elements(
    values: Tensor, index: Tensor, size: int, reduce: str, initial: Tensor | None
) -> Tensor:
    """Reduces by an index that varies across columns: every element becomes a row of its own."""
    shape = values.shape[1:]
    width = math.prod(shape)
    check_elements((size, width), "the result")
    places = index.long() * width + torch.arange(width, device=index.device).view(shape)
    groups = group_unchecked(places.reshape(-1), size * width)
    initial = None if initial is None else initial.reshape(-1)
    return reduce_rows(values.reshape(-1), groups, reduce, initial).reshape(size, *shape)


def reduce_rows(values: Tensor, groups: Segments, reduce: str, initial: Tensor | None) -> Tensor:
    check_elements(values.shape[1:], "a row of src")
    rows = as_matrix(values)
    initial = None if initial is None else as_matrix(initial)
    if rows.dtype not in FLOAT_TYPES or reduce == "mul":
        result = _reduce_with_torch(rows, groups, reduce, initial)
    elif initial is None:
        result = pool(rows, groups, reduce)
    else:
        result = _pool_onto(initial, rows, groups, reduce)
    return shaped_like_rows_of(result, values)


def _pool_onto(initial: Tensor, rows: Tensor, groups: Segments, reduce: str) -> Tensor:
    if reduce in ("max", "min"):
        own = torch.arange(groups.size, dtype=torch.int32, device=rows.device)
        joined = group_unchecked(torch.cat([own, groups.segment_of]), groups.size)
        return pool(torch.cat([initial, rows]), joined, reduce)
    total = initial + pool(rows.to(accumulator(rows.dtype)), groups, "sum")
    return total / _divisors(groups) if reduce == "mean" else total


def _reduce_with_torch(
    rows: Tensor, groups: Segments, reduce: str, initial: Tensor | None
) -> Tensor:
    wide = rows.dtype
    if rows.dtype in FLOAT_TYPES:
        wide = accumulator(rows.dtype)
    elif reduce == "mean" and not rows.is_complex():
        wide = torch.int64  # The mean of small integers fits where their sum does not.
    if initial is None:
        start = rows.new_full((groups.size, rows.size(1)), int(reduce == "mul"), dtype=wide)
    else:
        start = initial.to(wide, copy=True)  # `out` is overwritten before backward reads this.
    if reduce == "mul" and may_carry_tangents():  # scatter_reduce gives a product no tangent.
        return (start * products(rows.to(wide), groups)).to(rows.dtype)
    result = start.scatter_reduce(
        0,
        groups.segment_of.long().unsqueeze(1).expand(rows.shape),
        rows.to(wide),
        _TORCH_NAMES[reduce],
        include_self=initial is not None or reduce not in ("max", "min"),
    )
    if reduce == "mean":
        result = result.div(_divisors(groups), rounding_mode=None if rows.is_complex() else "floor")
    return result.to(rows.dtype, copy=result.requires_grad)  # Backward reads `result` itself.


def products(rows: Tensor, groups: Segments) -> Tensor:
    """Multiplies the rows of each group, by running products over twice as many at each step."""
    running, step = rows[groups.perm], 1
    rank = torch.arange(len(rows), device=rows.device) - groups.ptr[groups.segment_of[groups.perm]]
    while step < len(rows):
        running = running * running.roll(step, 0).where((rank >= step).unsqueeze(1), 1)
        step *= 2
    last = groups.ptr[1:].where(groups.counts() > 0, 0)
    return torch.nn.functional.pad(running, (0, 0, 1, 0), value=1)[last]


def _divisors(groups: Segments) -> Tensor:
    return groups.counts().clamp(min=1).unsqueeze(1)


def _compact_index(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """Makes the index 1-D if it varies along `dim` alone, or else like `src` with `dim` first."""
    if index.dim() == 1 and index.size(0) == src.size(dim):
        return index
    leading = dim if index.dim() == 1 else 0
    shape = [1] * leading + list(index.shape) + [1] * (src.dim() - index.dim() - leading)
    if len(shape) != src.dim() or any(
        a != 1 and a != b for a, b in zip(shape, src.shape, strict=True)
    ):
        raise ValueError(
            f"index of shape {list(index.shape)} does not fit src of shape {list(src.shape)} "
            f"along dimension {dim}"
        )
    index = index.reshape(shape).expand(src.shape).movedim(dim, 0)
    if all(
        n == 1 or (n > 1 and step == 0)
        for n, step in zip(index.shape[1:], index.stride()[1:], strict=True)
    ):
        return index[(slice(None),) + (0,) * (index.dim() - 1)]
    return index


def _check_call(src: Tensor, index: Tensor, dim: int, reduce: str) -> int:
    if reduce not in _TORCH_NAMES:
        raise ValueError(
            f"reduce must be 'sum', 'add', 'mean', 'max', 'min' or 'mul', not {reduce!r}"
        )
    return check_arguments(src, index, dim, "index")


def check_arguments(src: Tensor, index: Tensor, dim: int, index_name: str) -> int:
    """Checks what every scatter takes, and returns `dim` counted from the front."""
    check_dense(src, "src")
    check_index_type(index, index_name)
    check_same_device(index, index_name, src.device, "src")
    if src.is_floating_point() and src.dtype not in FLOAT_TYPES:
        raise TypeError(f"src cannot be {src.dtype}: convert it to a 16-bit or wider type")
    if not -src.dim() <= dim < src.dim():
        raise IndexError(f"dim is {dim}, but src has {src.dim()} dimensions")
    return dim % src.dim()


def check_out(out: Tensor, src: Tensor, dim: int) -> None:
    check_dense(out, "out")
    check_same_device(out, "out", src.device, "src")
    if out.dtype != src.dtype:
        raise TypeError(f"out is {out.dtype}, but src is {src.dtype}")
    if out.dim() != src.dim() or any(
        out.size(other) != src.size(other) for other in range(src.dim()) if other != dim
    ):
        raise ValueError(
            f"out of shape {list(out.shape)} must match src of shape {list(src.shape)} "
            f"in every dimension but {dim}"
        )
