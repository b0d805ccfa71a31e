"""Reductions and a gather by a sorted index."""

from torch import Tensor

from oversquash_ext.torch_scatter._entry import run


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Sums each segment of a sorted index.

    Args:
        src: floating-point or integer values, of any shape.
        index: [..., n], the segment of each entry. Its last dimension is the one reduced.
        out: joins the reduction, and is updated in place.
        dim_size: the number of segments; by default the largest index plus one.

    Returns:
        The shape of `src`, with an entry for each segment.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.segment_sum_coo(src, index)
        tensor([6, 0, 4])
    """
    return run("coo", "sum", src, index, 0, out, dim_size)[0]


def segment_add_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Sums each segment, as `segment_sum_coo` does.

    Args:
        src: floating-point or integer values, of any shape.
        index: [..., n], the segment of each entry. Its last dimension is the one reduced.
        out: joins the reduction, and is updated in place.
        dim_size: the number of segments; by default the largest index plus one.

    Returns:
        The shape of `src`, with an entry for each segment.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.segment_add_coo(src, index)
        tensor([6, 0, 4])
    """
    return run("coo", "sum", src, index, 0, out, dim_size)[0]


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Averages each segment. A mean of integers is rounded towards zero.

    Args:
        src: floating-point or integer values, of any shape.
        index: [..., n], the segment of each entry. Its last dimension is the one reduced.
        out: joins the sum but not the count, and is updated in place.
        dim_size: the number of segments; by default the largest index plus one.

    Returns:
        The shape of `src`, with an entry for each segment.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.segment_mean_coo(src, index)
        tensor([3, 0, 4])
    """
    return run("coo", "mean", src, index, 0, out, dim_size)[0]


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Finds each segment's minimum, and the first place that has it.

    Args:
        src: floating-point or integer values, of any shape.
        index: [..., n], the segment of each entry. Its last dimension is the one reduced.
        out: joins the reduction, and is updated in place.
        dim_size: the number of segments; by default the largest index plus one.

    Returns:
        (values, places), each in the shape of `src` with an entry for each segment.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.segment_min_coo(src, index)
        (tensor([1, 0, 4]), tensor([0, 3, 2]))
    """
    return run("coo", "min", src, index, 0, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Finds each segment's maximum, and the first place that has it.

    Args:
        src: floating-point or integer values, of any shape.
        index: [..., n], the segment of each entry. Its last dimension is the one reduced.
        out: joins the reduction, and is updated in place.
        dim_size: the number of segments; by default the largest index plus one.

    Returns:
        (values, places), each in the shape of `src` with an entry for each segment.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.segment_max_coo(src, index)
        (tensor([5, 0, 4]), tensor([1, 3, 2]))
    """
    return run("coo", "max", src, index, 0, out, dim_size)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces each segment of a sorted index, as `scatter` does along its last dimension.

    Args:
        src: floating-point or integer values, of any shape.
        index: [..., n], the segment of each entry. Its last dimension is the one reduced.
        out: joins the reduction, and is updated in place.
        dim_size: the number of segments; by default the largest index plus one.
        reduce: "sum" (or "add"), "mean", "min" or "max".

    Returns:
        The shape of `src`, with an entry for each segment.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.segment_coo(src, index, reduce="max")
        tensor([5, 0, 4])
    """
    if reduce not in ["sum", "add", "mean", "min", "max"]:
        raise ValueError(f"reduce must be 'sum', 'add', 'mean', 'min' or 'max', not '{reduce}'")
    return run("coo", "sum" if reduce == "add" else reduce, src, index, 0, out, dim_size)[0]


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Picks the entry of `src` that each `index` names, along the last dimension of `index`.

    Args:
        src: [..., segments, ...], where the first dots are those of `index`.
        index: [..., n], the segment of each entry.
        out: is overwritten with the result.

    Returns:
        The shape of `src`, with n entries in place of the segments.

    Examples:
        >>> src, index = torch.tensor([1, 5, 4]), torch.tensor([0, 0, 2])
        >>> ox.torch_scatter.gather_coo(src, index)
        tensor([1, 1, 4])
    """
    return run("coo", "gather", src, index, 0, out, None)[0]
