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
