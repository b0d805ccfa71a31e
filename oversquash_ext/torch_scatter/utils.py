from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands an index `src` to the shape of `other`. A 1-D one runs along `dim`."""
    leading = 0 if src.dim() != 1 else dim + other.dim() if dim < 0 else dim
    trailing = other.dim() - src.dim() - leading
    return src.view([1] * leading + list(src.shape) + [1] * trailing).expand_as(other)
