"""Ops that make a tensor of a given size. With a row for each pair, it stays one row."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oversquash_ext._compat.tracing import never_compiled
from oversquash_ext._convert.lazy_edges.expression import Constant, NoRule
from oversquash_ext._convert.lazy_edges.forms import constant_rows, lazy_rows
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.rules.common import is_lazy, pieces_of, rule, stand_in

_FILLED = {torch.ones: 0, torch.zeros: 0, torch.full: 0}
_FILLED |= {Tensor.new_ones: 1, Tensor.new_zeros: 1, Tensor.new_full: 1, Tensor.repeat: 1}
_UNIQUE = {torch.rand, torch.randn, torch.empty}
_LESS = {Tensor.lt, Tensor.__lt__}
_CLAMPS = {
    torch.clamp,
    torch.clamp_min,
    Tensor.clamp,
    Tensor.clamp_,
    Tensor.clamp_min,
    Tensor.clamp_min_,
}


@rule("ones_like zeros_like full_like", reads_values=False, is_pointwise=True)
def filled_like(scope: Scope, func: Any, tensor: LazyTensor, *args: Any, **kwargs: Any) -> Tensor:
    pieces = pieces_of(scope, tensor)
    row = func(stand_in(tensor)[:1], *args, **kwargs)
    if row.requires_grad or row.device != scope.device:
        raise NoRule
    if not scope.has_pairs:
        return func(stand_in(tensor), *args, **kwargs)
    return lazy_rows(scope, [Constant(own.part, row) for own in pieces])


@rule("new_zeros new_ones new_full new_empty new_tensor new", reads_values=False)
def new(scope: Scope, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not is_lazy(tensor):
        raise NoRule
    return make(scope, func, (stand_in(tensor), *args), kwargs)


def make(scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `func`, unless it would fill a row for each pair."""
    place = _FILLED.get(func, 0)
    is_spread = len(args) > place and type(args[place]) is int
    size = args[place:] if is_spread else args[place] if len(args) > place else kwargs.get("size")
    if not isinstance(size, (tuple, list)) or not size or type(size[0]) is not int:
        return func(*args, **kwargs)
    if not (scope.counts_pairs(size[0]) and scope.takes_rules()) or kwargs.get("out") is not None:
        return func(*args, **kwargs)
    if func not in _FILLED or kwargs.get("requires_grad") or "size" in kwargs:
        scope.check_count(size[0], func)
        return func(*args, **kwargs)
    rest = () if is_spread else args[place + 1 :]
    row = func(*args[:place], (1, *size[1:]), *rest, **kwargs)
    if is_lazy(row) or len(row) != 1 or row.device != scope.device or row.layout != torch.strided:
        return func(*args, **kwargs)
    return constant_rows(scope, row, size[0])


class WatchingFactories(TorchFunctionMode):
    """Sees `torch.ones(edge_index.size(1))`, which has no lazy argument."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope = scope

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # The user has compiled a part of the layer.
            return func(*args, **kwargs)
        if (func in _FILLED or func in _UNIQUE) and LazyTensor not in types:
            return make(self.scope, func, args, kwargs)
        if self.scope.weighted_counts and func in _CLAMPS and self._guards_a_mean(args, kwargs):
            out = args[0].where(args[0] > 0, 1)
            return args[0].copy_(out) if func.__name__.endswith("_") else out
        if self.scope.weighted_counts and func in _LESS and self._guards_a_mean(args, kwargs):
            return args[0] <= 0
        return func(*args, **kwargs)

    def _guards_a_mean(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """`count.clamp(min=1)` is meant for nodes without edges, and not for a weight under 1."""
        bounds = [*args[1:], *kwargs.values()]
        is_count = any(args[0] is own for own in self.scope.weighted_counts)
        return (
            is_count
            and "max" not in kwargs
            and len(bounds) == 1
            and type(bounds[0]) in (int, float)
            and bounds[0] == 1
        )
