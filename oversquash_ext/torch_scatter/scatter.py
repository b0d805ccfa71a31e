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
    """Sums the entries of `src` that share an `index` along `dim`.

    Args:
        src: floating-point or integer values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to reduce along.
        out: joins the reduction, and is updated in place.
        dim_size: the number of groups; by default the largest index plus one.

    Returns:
        The shape of `src`, with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.scatter_sum(src, index)
        tensor([6, 0, 4])
    """
    return run("scatter", "sum", src, index, dim, out, dim_size)[0]


def scatter_add(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Sums each group, as `scatter_sum` does.

    Args:
        src: floating-point or integer values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to reduce along.
        out: joins the reduction, and is updated in place.
        dim_size: the number of groups; by default the largest index plus one.

    Returns:
        The shape of `src`, with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.scatter_add(src, index)
        tensor([6, 0, 4])
    """
    return run("scatter", "sum", src, index, dim, out, dim_size)[0]


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Multiplies each group. An empty one gives 1.

    Args:
        src: floating-point or integer values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to reduce along.
        out: joins the reduction, and is updated in place.
        dim_size: the number of groups; by default the largest index plus one.

    Returns:
        The shape of `src`, with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.scatter_mul(src, index)
        tensor([5, 1, 4])
    """
    return run("scatter", "mul", src, index, dim, out, dim_size)[0]


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Averages each group. A mean of integers is rounded down.

    Args:
        src: floating-point or integer values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to reduce along.
        out: joins the sum but not the count, and is updated in place.
        dim_size: the number of groups; by default the largest index plus one.

    Returns:
        The shape of `src`, with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.scatter_mean(src, index)
        tensor([3, 0, 4])
    """
    return run("scatter", "mean", src, index, dim, out, dim_size)[0]


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Finds each group's minimum and its place, as `scatter_max` does the maximum.

    Args:
        src: floating-point or integer values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to reduce along.
        out: joins the reduction, and is updated in place.
        dim_size: the number of groups; by default the largest index plus one.

    Returns:
        (values, places), each in the shape of `src` with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.scatter_min(src, index)
        (tensor([1, 0, 4]), tensor([0, 3, 2]))
    """
    return run("scatter", "min", src, index, dim, out, dim_size)


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Finds each group's maximum, and the first place along `dim` that has it.

    That place gets the whole gradient. NaN, -inf and the type's lowest value never win. A group
    without a winner gives 0, and the place `src.size(dim)`.

    Args:
        src: floating-point or integer values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to reduce along.
        out: joins the reduction, and is updated in place.
        dim_size: the number of groups; by default the largest index plus one.

    Returns:
        (values, places), each in the shape of `src` with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.scatter_max(src, index)
        (tensor([5, 0, 4]), tensor([1, 3, 2]))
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
        src: floating-point or integer values, of any shape.
        index: int64 or int32. A 1-D index runs along `dim`. Any other gains trailing dimensions and
            is broadcast to the shape of `src`.
        dim: the dimension to reduce along.
        out: updated in place and returned. Its values join the reduction; for "mean" they join the
            sum but not the count.
        dim_size: the number of groups; by default the largest index plus one. `out` overrides it.
        reduce: "sum" (or "add"), "mean", "min", "max" or "mul".

    Returns:
        The shape of `src`, with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.tensor([[1, 2], [3, 4]]), torch.tensor([1, 1])
        >>> ox.torch_scatter.scatter(src, index, dim=0, reduce="max").tolist()
        [[0, 0], [3, 4]]
    """
    if reduce not in ["sum", "add", "mean", "min", "max", "mul"]:
        raise ValueError(
            f"reduce must be 'sum', 'add', 'mean', 'min', 'max' or 'mul', not '{reduce}'"
        )
    return run("scatter", "sum" if reduce == "add" else reduce, src, index, dim, out, dim_size)[0]
