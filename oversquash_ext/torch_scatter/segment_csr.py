"""Reductions and a gather by the offsets at which segments start."""

from torch import Tensor

from oversquash_ext.torch_scatter._entry import run


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Sums each segment. See `segment_csr`."""
    return run("csr", "sum", src, indptr, 0, out, None)[0]


def segment_add_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Another name for `segment_sum_csr`."""
    return run("csr", "sum", src, indptr, 0, out, None)[0]


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Averages each segment. A mean of integers is rounded towards zero."""
    return run("csr", "mean", src, indptr, 0, out, None)[0]


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each segment's minimum, and the first place that has it."""
    return run("csr", "min", src, indptr, 0, out, None)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each segment's maximum, and the first place that has it."""
    return run("csr", "max", src, indptr, 0, out, None)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the entries from `indptr[i]` up to `indptr[i + 1]`, along its last dimension.

    Entries outside every segment are left out. `out` is overwritten.
    """
    if reduce not in ["sum", "add", "mean", "min", "max"]:
        raise ValueError(f"reduce must be 'sum', 'add', 'mean', 'min' or 'max', not '{reduce}'")
    return run("csr", "sum" if reduce == "add" else reduce, src, indptr, 0, out, None)[0]


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats entry `i` of `src` over segment `i`, along the last dimension of `indptr`."""
    return run("csr", "gather", src, indptr, 0, out, None)[0]
