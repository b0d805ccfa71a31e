from torch import Tensor

from oversquash_ext.torch_scatter._entry import run_on_floats


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """Takes the softmax over the entries that share an `index`.

    Args:
        src: floating-point values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to normalise along.
        dim_size: the number of groups; by default the largest index plus one.

    Returns:
        The shape of `src`.

    Examples:
        >>> src, index = torch.zeros(3), torch.tensor([0, 0, 1])
        >>> ox.torch_scatter.scatter_softmax(src, index)
        tensor([0.5000, 0.5000, 1.0000])
    """
    return run_on_floats("softmax", src, index, dim, None, dim_size, 0.0)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """Takes the logarithm of `scatter_softmax`.

    Args:
        src: floating-point values, of any shape.
        index: [src.size(dim)], or broadcast to `src`.
        dim: the dimension to normalise along.
        eps: joins each normaliser.
        dim_size: the number of groups; by default the largest index plus one.

    Returns:
        The shape of `src`.

    Examples:
        >>> src, index = torch.zeros(3), torch.tensor([0, 0, 1])
        >>> ox.torch_scatter.scatter_log_softmax(src, index).exp()
        tensor([0.5000, 0.5000, 1.0000])
    """
    return run_on_floats("log_softmax", src, index, dim, None, dim_size, eps)
