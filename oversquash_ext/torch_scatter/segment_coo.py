"""Reductions and a gather by a sorted index."""

from torch import Tensor

from oversquash_ext.torch_scatter._entry import run


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Sums each segment. See `segment_coo`."""
    return run("coo", "sum", src, index, 0, out, dim_size)[0]


def segment_add_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Another name for `segment_sum_coo`."""
    return run("coo", "sum", src, index, 0, out, dim_size)[0]


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Averages each segment. A mean of integers is rounded towards zero."""
    return run("coo", "mean", src, index, 0, out, dim_size)[0]


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each segment's minimum, and the first place that has it."""
    return run("coo", "min", src, index, 0, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each segment's maximum, and the first place that has it."""
    return run("coo", "max", src, index, 0, out, dim_size)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`scatter` along the last dimension of `index`, without "mul"."""
    if reduce not in ["sum", "add", "mean", "min", "max"]:
        raise ValueError(f"reduce must be 'sum', 'add', 'mean', 'min' or 'max', not '{reduce}'")
    return run("coo", "sum" if reduce == "add" else reduce, src, index, 0, out, dim_size)[0]


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns the entry of `src` that each `index` names, along the last dimension of `index`."""
    return run("coo", "gather", src, index, 0, out, None)[0]
