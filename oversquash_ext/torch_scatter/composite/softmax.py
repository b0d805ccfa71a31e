from torch import Tensor

from oversquash_ext.torch_scatter._entry import run_on_floats


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax over the entries that share an `index`, in the shape of `src`."""
    return run_on_floats("softmax", src, index, dim, None, dim_size, 0.0)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`. `eps` joins each normaliser."""
    return run_on_floats("log_softmax", src, index, dim, None, dim_size, eps)
