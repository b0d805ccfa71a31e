"""Replaces the scatters in a changed layer's own code that `torch.onnx.export` gets wrong.

It turns a "mean" into a plain overwrite. And `index_add` becomes ScatterND, where a runtime's
threads may race for a repeated index.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    after = source.dim() - 1 - dim % source.dim()
    return index.long()[(..., *[None] * after)].expand_as(source)


def _index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    terms = source if alpha == 1 else source * alpha
    return input.scatter_add(dim, _spread(index, dim, source), terms)


def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool
) -> Tensor:
    return _scatter_reduce(input, dim, _spread(index, dim, source), source, reduce, **options)


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce != "mean":
        return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    start = input if include_self else input.masked_fill(counts > 0, 0)
    divisors = counts + 1 if include_self else counts.clamp(min=1)
    rounding = None if input.is_floating_point() else "floor"
    return start.scatter_add(dim, index, src).div(divisors, rounding_mode=rounding)


_IN_PLACE: dict[Any, Any] = {
    Tensor.index_add_: _index_add,
    Tensor.index_reduce_: _index_reduce,
    Tensor.scatter_reduce_: _scatter_reduce,
}
_REPLACEMENTS: dict[Any, Any] = _IN_PLACE | {
    Tensor.index_add: _index_add,
    Tensor.index_reduce: _index_reduce,
    Tensor.scatter_reduce: _scatter_reduce,
    torch.index_add: _index_add,
    torch.index_reduce: _index_reduce,
    torch.scatter_reduce: _scatter_reduce,
}


class TranslatableScatters(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func not in _REPLACEMENTS:
            return func(*args, **kwargs)
        out = args[0] if func in _IN_PLACE else kwargs.pop("out", None)
        result = _REPLACEMENTS[func](*args, **kwargs)
        return result if out is None else out.copy_(result)
