"""Reductions and a gather by the offsets at which segments start."""

from torch import Tensor

from oversquash_ext.torch_scatter._entry import run


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Sums each segment between two offsets.

    Args:
        src: floating-point or integer values, of any shape.
        indptr: [..., segments + 1], where each segment starts, and then where the last ends.
        out: is overwritten with the result.

    Returns:
        The shape of `src`, with an entry for each segment.

    Examples:
        >>> src, indptr = torch.tensor([1, 5, 4]), torch.tensor([0, 2, 2, 3])
        >>> ox.torch_scatter.segment_sum_csr(src, indptr)
        tensor([6, 0, 4])
    """
    return run("csr", "sum", src, indptr, 0, out, None)[0]


def segment_add_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Sums each segment, as `segment_sum_csr` does.

    Args:
        src: floating-point or integer values, of any shape.
        indptr: [..., segments + 1], where each segment starts, and then where the last ends.
        out: is overwritten with the result.

    Returns:
        The shape of `src`, with an entry for each segment.

    Examples:
        >>> src, indptr = torch.tensor([1, 5, 4]), torch.tensor([0, 2, 2, 3])
        >>> ox.torch_scatter.segment_add_csr(src, indptr)
        tensor([6, 0, 4])
    """
    return run("csr", "sum", src, indptr, 0, out, None)[0]


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Averages each segment. A mean of integers is rounded towards zero.

    Args:
        src: floating-point or integer values, of any shape.
        indptr: [..., segments + 1], where each segment starts, and then where the last ends.
        out: is overwritten with the result.

    Returns:
        The shape of `src`, with an entry for each segment.

    Examples:
        >>> src, indptr = torch.tensor([1, 5, 4]), torch.tensor([0, 2, 2, 3])
        >>> ox.torch_scatter.segment_mean_csr(src, indptr)
        tensor([3, 0, 4])
    """
    return run("csr", "mean", src, indptr, 0, out, None)[0]


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Finds each segment's minimum, and the first place that has it.

    Args:
        src: floating-point or integer values, of any shape.
        indptr: [..., segments + 1], where each segment starts, and then where the last ends.
        out: is overwritten with the result.

    Returns:
        (values, places), each in the shape of `src` with an entry for each segment.

    Examples:
        >>> src, indptr = torch.tensor([1, 5, 4]), torch.tensor([0, 2, 2, 3])
        >>> ox.torch_scatter.segment_min_csr(src, indptr)
        (tensor([1, 0, 4]), tensor([0, 3, 2]))
    """
    return run("csr", "min", src, indptr, 0, out, None)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Finds each segment's maximum, and the first place that has it.

    Args:
        src: floating-point or integer values, of any shape.
        indptr: [..., segments + 1], where each segment starts, and then where the last ends.
        out: is overwritten with the result.

    Returns:
        (values, places), each in the shape of `src` with an entry for each segment.

    Examples:
        >>> src, indptr = torch.tensor([1, 5, 4]), torch.tensor([0, 2, 2, 3])
        >>> ox.torch_scatter.segment_max_csr(src, indptr)
        (tensor([5, 0, 4]), tensor([1, 3, 2]))
    """
    return run("csr", "max", src, indptr, 0, out, None)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the entries from `indptr[i]` up to `indptr[i + 1]`, along its last dimension.

    Entries outside every segment are left out.

    Args:
        src: floating-point or integer values, of any shape.
        indptr: [..., segments + 1], where each segment starts, and then where the last ends.
        out: is overwritten with the result.
        reduce: "sum" (or "add"), "mean", "min" or "max".

    Returns:
        The shape of `src`, with an entry for each segment.

    Examples:
        >>> src, indptr = torch.tensor([1, 5, 4]), torch.tensor([0, 2, 2, 3])
        >>> ox.torch_scatter.segment_csr(src, indptr, reduce="max")
        tensor([5, 0, 4])
    """
    if reduce not in ["sum", "add", "mean", "min", "max"]:
        raise ValueError(f"reduce must be 'sum', 'add', 'mean', 'min' or 'max', not '{reduce}'")
    return run("csr", "sum" if reduce == "add" else reduce, src, indptr, 0, out, None)[0]


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats entry `i` of `src` over segment `i`, along the last dimension of `indptr`.

    Args:
        src: [..., segments, ...], where the first dots are those of `indptr`.
        indptr: [..., segments + 1], where each segment starts, and then where the last ends.
        out: is overwritten with the result.

    Returns:
        The shape of `src`, with as many entries in place of the segments as `indptr` ends in.

    Examples:
        >>> src, indptr = torch.tensor([1, 5, 4]), torch.tensor([0, 2, 2, 3])
        >>> ox.torch_scatter.gather_csr(src, indptr)
        tensor([1, 1, 4])
    """
    return run("csr", "gather", src, indptr, 0, out, None)[0]
