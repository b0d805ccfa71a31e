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
    """The logarithm of each group's sum of exponentials, which `out` joins as one more entry.

    NaN is left out. A group with nothing above -inf gives 0, whatever `out` holds.
    """
    return run_on_floats("logsumexp", src, index, dim, out, dim_size, eps)
