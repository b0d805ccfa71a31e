import torch
from torch import Tensor


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of a floating `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def scatter_rows(rows: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    """Reduces the floating `rows` [E, C] that share an `index` [E]. Returns [size, C]."""
    values = rows.to(accumulator(rows.dtype))
    zeros = values.new_zeros(size, values.size(1))
    if reduce in ("max", "min"):
        spread = index.long().unsqueeze(1).expand_as(values)
        best = zeros.scatter_reduce(0, spread, values.detach(), f"a{reduce}", include_self=False)
        # scatter_reduce's own gradient counts the initial zero among the ties.
        tied = values == best[index]
        ties = zeros.index_add(0, index, tied.to(values.dtype)).clamp(min=1)
        out = best + zeros.index_add(0, index, gradient_only(values, tied)) / ties
    else:
        out = zeros.index_add(0, index, values)
        if reduce == "mean":
            counts = values.new_zeros(size).index_add(0, index, values.new_ones(index.shape))
            out = out / counts.clamp(min=1).unsqueeze(1)
    return out.to(rows.dtype)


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
    column = -1, *[1] * (x.dim() - 1)
    shape, spread = (size, *x.shape[1:]), index.long().view(column).expand_as(x)
    is_inside = x > bound if reduce == "max" else x < bound
    best = x.new_full(shape, bound).scatter_reduce(
        0, spread, x.where(is_inside, bound), f"a{reduce}"
    )
    numbers = torch.arange(len(x), device=x.device).view(column)
    numbers = numbers.where(is_inside & (x == best.gather(0, spread)), len(x))
    first = numbers.new_full(shape, len(x)).scatter_reduce(0, spread, numbers, "amin")
    is_kept = first < len(x)
    if keeps_limit:
        is_kept = torch.zeros_like(is_kept).index_fill(0, index.long(), True)
    return best.where(is_kept, 0), first
