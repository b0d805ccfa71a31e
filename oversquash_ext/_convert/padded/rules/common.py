"""The table of rules, and what they share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tensors import builtin_functions
from oversquash_ext._compat.tracing import Function
from oversquash_ext._convert.lazy_edges.expression import NoRule
from oversquash_ext._convert.lazy_edges.scope import Rule, Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.padded.lazy import assign

RULES: dict[Any, Rule] = {}
_NAMESPACES = (torch, builtin_functions, Tensor, torch.nn.functional, torch.linalg, torch.sparse)


def rule(names: str, *, in_place: bool = False, **traits: bool) -> Callable[[Function], Function]:
    """Registers a rule for torch's functions of these names, and with `in_place` for `name_`."""

    def register(run: Function) -> Function:
        for name in names.split():
            for space in _NAMESPACES:
                if callable(func := getattr(space, name, None)):
                    RULES[func] = Rule(run, **traits)
                    if in_place and hasattr(space, f"{name}_"):
                        RULES[getattr(space, f"{name}_")] = Rule(_in_place(run, func))
        return run

    return register


def _in_place(run: Callable[..., Any], func: Any) -> Callable[..., Any]:
    def change(scope: Scope, _: Any, tensor: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not is_lazy(tensor):
            raise NoRule
        out = run(scope, func, tensor, *args, **kwargs)
        if out.shape != tensor.shape or out.dtype != tensor.dtype:
            raise NoRule
        return assign(tensor, out.form)

    return change


def is_lazy(value: Any) -> bool:
    return type(value) is LazyTensor


def is_plain(value: Any, scope: Scope) -> bool:
    """Whether a rule may compute with this real tensor."""
    is_tensor = type(value) in (Tensor, torch.nn.Parameter)
    return is_tensor and value.layout == torch.strided and value.device == scope.device


def stand_in(value: Any, dimensions: int = 1) -> Any:
    """Returns a tensor without elements, on which an op shows its dtype or refuses that."""
    if not isinstance(value, Tensor) or value.dim() == 0:
        return value
    return torch.empty((0,) * dimensions, dtype=value.dtype, device=value.device)


def broadcast(*shapes: Any) -> list[int]:
    out = [1] * max(map(len, shapes))
    for shape in shapes:
        for place, size in enumerate(shape, len(out) - len(shape)):
            if size != 1 and out[place] not in (1, size):
                raise NoRule
            out[place] = out[place] if size == 1 else size
    return out
