import torch
from torch import Tensor

from oversquash_ext._compat.tracing import is_exporting_onnx


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of a floating `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def sum_rows(rows: Tensor, index: Tensor, size: int) -> Tensor:
    """Sums the `rows` [E, ...] that share an `index` [E]. Returns [size, ...]."""
    zeros = rows.new_zeros(size, *rows.shape[1:])
    if is_exporting_onnx():  # index_add becomes ScatterND, where a runtime's threads may race.
        return zeros.scatter_add(0, _spread(index, rows), rows)
    return zeros.index_add(0, index, rows)


def count_rows(index: Tensor, size: int) -> Tensor:
    """How often `index` holds each number below `size`, as int64."""
    return sum_rows(torch.ones_like(index, dtype=torch.int64), index, size)


def _spread(index: Tensor, rows: Tensor) -> Tensor:
    return index.long()[(slice(None), *[None] * (rows.dim() - 1))].expand_as(rows)


def scatter_rows(rows: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    """Reduces the floating `rows` [E, C] that share an `index` [E]. Returns [size, C]."""
    values = rows.to(accumulator(rows.dtype))
    if reduce in ("sum", "mean"):
        out = sum_rows(values, index, size)
        if reduce == "mean":
            out = out / count_rows(index, size).clamp(min=1).unsqueeze(1)
    elif is_exporting_onnx():
        out = _extremes_in_onnx(values, index, size, reduce)
    else:
        zeros, spread = values.new_zeros(size, values.size(1)), _spread(index, values)
        best = zeros.scatter_reduce(0, spread, values.detach(), f"a{reduce}", include_self=False)
        # scatter_reduce's own gradient counts the initial zero among the ties.
        tied = values == best[index]
        ties = sum_rows(tied.to(values.dtype), index, size).clamp(min=1)
        out = best + sum_rows(gradient_only(values, tied), index, size) / ties
    return out.to(rows.dtype)


def _extremes_in_onnx(values: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    """There, include_self=False would lose an infinity, and an extreme may pass over a NaN."""
    start = values.new_full((size, values.size(1)), -torch.inf if reduce == "max" else torch.inf)
    best = start.scatter_reduce(0, _spread(index, values), values, f"a{reduce}")
    nans = sum_rows(values.where(values.isnan(), 0), index, size)
    return (best + nans).where(count_rows(index, size).unsqueeze(1) > 0, 0)


def gradient_only(values: Tensor, chosen: Tensor) -> Tensor:
    """Zeros, with the gradient of `values` where `chosen` and finite."""
    return torch.where(chosen & values.isfinite(), values - values.detach(), 0)


def first_extremes(
    x: Tensor, index: Tensor, size: int, reduce: str, limit: float, keeps_limit: bool
) -> tuple[Tensor, Tensor]:
    """The maximum or minimum of the rows that share an `index`, and the first row that has it.

    A maximum must exceed `-limit`, and a minimum stay under it; integers have their type's bounds.
    Failing that, the row is `len(x)`, and the value is 0, or with `keeps_limit` that bound unless
    the group is empty.
    """
    if x.is_floating_point():
        bound = -limit if reduce == "max" else limit
    else:
        bound = torch.iinfo(x.dtype).min if reduce == "max" else torch.iinfo(x.dtype).max
    count, shape, spread = x.size(0), (size, *x.shape[1:]), _spread(index, x)
    is_inside = x > bound if reduce == "max" else x < bound
    best = x.new_full(shape, bound).scatter_reduce(
        0, spread, x.where(is_inside, bound), f"a{reduce}"
    )
    numbers = _spread(torch.arange(count, device=x.device), x)
    numbers = numbers.where(is_inside & (x == best.gather(0, spread)), count)
    first = numbers.new_full(shape, count).scatter_reduce(0, spread, numbers, "amin")
    is_kept = first < count
    if keeps_limit:
        is_kept = _spread(count_rows(index, size), best) > 0
    return best.where(is_kept, 0), first
