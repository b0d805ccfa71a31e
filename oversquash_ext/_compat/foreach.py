"""Tensor methods for a whole list at once, which takes few launches on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _foreach(method: str) -> Callable[..., Any]:
    """Returns torch's op for lists or, if torch has none, a loop with the same result."""

    def loop(tensors: Sequence[Tensor], *arguments: Any, **keywords: Any) -> list[Tensor]:
        lists = (one if isinstance(one, Sequence) else [one] * len(tensors) for one in arguments)
        rows = zip(tensors, *lists, strict=True)
        return [getattr(Tensor, method)(*row, **keywords) for row in rows]

    return getattr(torch, f"_foreach_{method}", loop)


add, norm, sqrt_, sub_ = map(_foreach, ["add", "norm", "sqrt_", "sub_"])
mul_, div_, addcmul_, addcdiv_ = map(_foreach, ["mul_", "div_", "addcmul_", "addcdiv_"])
