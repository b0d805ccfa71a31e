"""Copies a model or its input for a trial run, which must leave the original as it is."""

import copy
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

Copied = TypeVar("Copied")


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` pass tensors that are part of an autograd graph."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def trial_copy(value: Copied, substitutes: dict[int, Any] | None = None) -> Copied:
    """Returns a deep copy. `substitutes` replaces objects, by their identity."""
    with _Detaching():
        return copy.deepcopy(value, dict(substitutes or {}))
