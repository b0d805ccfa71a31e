"""Reductions by an index in any order."""

from torch import Tensor

from oversquash_ext.torch_scatter._entry import run


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Sums the entries of `src` that share an `index` along `dim`. See `scatter`."""
    return run("scatter", "sum", src, index, dim, out, dim_size)[0]


def scatter_add(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Another name for `scatter_sum`."""
    return run("scatter", "sum", src, index, dim, out, dim_size)[0]


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Multiplies each group. An empty one gives 1."""
    return run("scatter", "mul", src, index, dim, out, dim_size)[0]


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Averages each group. A mean of integers is rounded down."""
    return run("scatter", "mean", src, index, dim, out, dim_size)[0]


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns each group's minimum and its place, as `scatter_max` does the maximum."""
    return run("scatter", "min", src, index, dim, out, dim_size)


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns each group's maximum, and the first place along `dim` that has it.

    That place gets the whole gradient. NaN, -inf and the type's lowest value never win. A group
    without a winner gives 0, and the place `src.size(dim)`.
    """
    return run("scatter", "max", src, index, dim, out, dim_size)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the entries of `src` that share an `index` along `dim`.

    Args:
        src: floating-point or integer values.
        index: int64 or int32. A 1-D index runs along `dim`. Any other gains trailing dimensions and
            is broadcast to the shape of `src`.
        dim: the dimension to reduce along.
        out: updated in place and returned. Its values join the reduction; for "mean" they join the
            sum but not the count.
        dim_size: the size of the result along `dim`; by default the largest index plus one. `out`
            overrides it.
        reduce: "sum" (or "add"), "mean", "min", "max" or "mul".
    """
    if reduce not in ["sum", "add", "mean", "min", "max", "mul"]:
        raise ValueError(
            f"reduce must be 'sum', 'add', 'mean', 'min', 'max' or 'mul', not '{reduce}'"
        )
    return run("scatter", "sum" if reduce == "add" else reduce, src, index, dim, out, dim_size)[0]
