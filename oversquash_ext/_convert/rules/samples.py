"""Per-edge tensors with dimensions before the edges, as from `x` of shape [S, N, d].

Each stands for a lazy tensor with the edges first. An op runs on that, and is moved back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import NoRule
from oversquash_ext._convert.lazy_edges.forms import chained
from oversquash_ext._convert.lazy_edges.scope import Rule, Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage
from oversquash_ext._convert.rules.common import is_lazy, stand_in

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"}
_EXPANDS = {"expand", "expand_as", "broadcast_to"}
_SCATTERS = {"scatter_add", "scatter_reduce", "index_add", "index_reduce"}
_ALONG_A_DIM = {"sum", "mean", "amax", "amin", "softmax", "cat", "concat"}


class Moved(NamedTuple):
    """The form of `rows.movedim(0, dim)`."""

    rows: LazyTensor
    dim: int

    def answer(self, scope: Scope, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, dims = func.__name__, self.rows.dim()
        is_first = bool(args) and is_lazy(args[0]) and args[0].form is self
        along = args[1] if args[1:] else kwargs.get("dim")
        along = along % dims if type(along) is int and -dims <= along < dims else -1
        if (
            not args
            or kwargs.get("inplace")
            or any(isinstance(own, Tensor) for own in kwargs.values())
        ):
            raise NoRule
        if name.rstrip("_") in _SCATTERS and not is_lazy(args[0]) and len(args) > 3:
            return self._scatter(scope, rule, func, args, kwargs)
        if is_first and name in _RESHAPES | _EXPANDS:
            return self._reshaped(scope, func, args, kwargs)
        if name == "cat" and along == self.dim:
            return moved(scope, torch.cat(_edges_first(args[0], along, dims)), along)
        is_map = name in ("linear", "matmul") and args[1].dim() == 2 and self.dim < dims - 1
        if is_first and (is_map or name in _CASTS):
            given, dim = [self.rows, *args[1:]], self.dim
        elif rule.is_pointwise or (name in _ALONG_A_DIM and along > self.dim):
            widest = max([dims, *(own.dim() for own in args if isinstance(own, Tensor))])
            dim = self.dim + widest - dims
            given = [_edges_first(own, dim, widest) for own in args]
        elif rule.reads_values and name not in _CASTS:
            raise NoRule
        else:  # It asks only for a type or a shape.
            return rule.run(scope, func, *args, **kwargs)
        if (out := rule.run(scope, func, *given, **kwargs)) is given[0]:
            return args[0]
        return moved(scope, out, dim) if is_lazy(out) else _real(out, dim)

    def _reshaped(self, scope: Scope, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        try:
            shape = func(*stand_in(args), **stand_in(kwargs)).shape
        except (RuntimeError, IndexError) as error:
            raise NoRule from error
        order = shape[self.dim], *shape[: self.dim], *shape[self.dim + 1 :]
        if func.__name__ in _EXPANDS and len(shape) == self.rows.dim():
            return moved(
                scope, self.rows.expand(order), self.dim, args[0], lambda own: own.expand(shape)
            )
        if func.__name__ in _EXPANDS or shape[: self.dim + 1] != args[0].shape[: self.dim + 1]:
            raise NoRule
        return moved(
            scope, self.rows.reshape(order), self.dim, args[0], lambda own: own.reshape(shape)
        )

    def _scatter(self, scope: Scope, rule: Rule, func: Any, args: Any, kwargs: Any) -> Tensor:
        out, dim, index, src, *others = args
        dims = self.rows.dim()
        if dim not in (self.dim, self.dim - dims) or out.dim() != dims or src.dim() != dims:
            raise NoRule
        index = index if index.dim() == 1 else _edges_first(index, self.dim, dims)
        given = out.movedim(dim, 0), 0, index, _edges_first(src, self.dim, dims)
        result = rule.run(scope, func, *given, *others, **kwargs)
        return out if func.__name__.endswith("_") else _real(result, self.dim)


def _real(rows: Any, dim: int) -> Any:
    return rows.movedim(0, dim).contiguous() if isinstance(rows, Tensor) else rows


def _edges_first(value: Any, dim: int, dims: int) -> Any:
    """Lays out an operand that broadcasts to `dims` dimensions, with the edges at `dim`."""
    if isinstance(value, (list, tuple)):
        return [_edges_first(own, dim, dims) for own in value]
    if not isinstance(value, Tensor) or value.dim() == 0:
        return value
    missing = dims - value.dim()
    if not is_lazy(value):
        return value[(None,) * missing].movedim(dim, 0)
    rows, own_dim = value.form if isinstance(value.form, Moved) else (value, 0)  # type: ignore[attr-defined]
    if own_dim + missing != dim:
        raise NoRule
    return rows[(slice(None), *[None] * missing)] if missing else rows


def moved(
    scope: Scope, rows: Any, dim: int, base: LazyTensor | None = None, view: Any = None
) -> Tensor:
    """Stands for `rows.movedim(0, dim)`. With a `base`, that is the alias `view(base)`."""
    if not is_lazy(rows):
        raise NoRule
    shape: Sequence[int] = *rows.shape[1 : dim + 1], len(rows), *rows.shape[dim + 1 :]
    if base is None:
        storage = Storage(
            lambda: rows.materialize().movedim(0, dim).clone(memory_format=torch.contiguous_format)
        )
    else:
        storage, view = base.storage_of, chained(base.as_view, view)
    tensor = LazyTensor.of(scope, storage, Moved(rows, dim), shape, rows.dtype, view)
    tensor.link(lambda own: own.movedim(0, dim), [rows] if rows.requires_grad else [])
    return tensor
