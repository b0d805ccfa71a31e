from torch import Tensor

from oversquash_ext.torch_scatter._entry import run_on_floats


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """Takes the logarithm of each group's sum of exponentials.

    NaN is left out. A group with nothing above -inf gives 0, whatever `out` holds.

    Args:
        src: floating-point values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to reduce along.
        out: joins each group as one more entry, and is updated in place.
        dim_size: the number of groups; by default the largest index plus one.
        eps: joins each sum before its logarithm.

    Returns:
        The shape of `src`, with `dim_size` entries along `dim`.

    Examples:
        >>> src, index = torch.zeros(3), torch.tensor([0, 0, 1])
        >>> ox.torch_scatter.scatter_logsumexp(src, index)  # log 2 and log 1
        tensor([0.6931, 0.0000])
    """
    return run_on_floats("logsumexp", src, index, dim, out, dim_size, eps)
