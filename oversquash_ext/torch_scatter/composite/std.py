from torch import Tensor

from oversquash_ext.torch_scatter._entry import run


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Takes the standard deviation of each group, whose divisor gains 1e-6.

    Args:
        src: floating-point or integer values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to reduce along.
        out: the squared distances are added to it. The result is a new tensor made from that sum.
        dim_size: the number of groups; by default the largest index plus one.
        unbiased: whether to divide by one less than the count.

    Returns:
        The shape of `src`, with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.tensor([1.0, 5.0, 4.0]), torch.tensor([0, 0, 1])
        >>> ox.torch_scatter.scatter_std(src, index, unbiased=False)
        tensor([2.0000, 0.0000])
    """
    values, option = src if src.is_floating_point() else src.float(), float(unbiased)
    if out is None:
        return run("scatter", "std", values, index, dim, None, dim_size, option)[0]
    found = run("scatter", "std", values, index, dim, out.clone(), None, option)[0]
    run("scatter", "squares", values, index, dim, out, None)
    return found
