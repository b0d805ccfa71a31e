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
    """The standard deviation of each group, whose divisor gains 1e-6.

    The squared distances are added to `out`, and the result is a new tensor made from that sum.
    """
    values, option = src if src.is_floating_point() else src.float(), float(unbiased)
    if out is None:
        return run("scatter", "std", values, index, dim, None, dim_size, option)[0]
    found = run("scatter", "std", values, index, dim, out.clone(), None, option)[0]
    run("scatter", "squares", values, index, dim, out, None)
    return found
