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

_RESHAPES = {
    "view",
    "reshape",
    "view_as",
    "reshape_as",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
}
_EXPANDS = {"expand", "expand_as", "broadcast_to"}
_SCATTERS = {"scatter_add", "scatter_reduce", "index_add", "index_reduce"}
_ALONG_A_DIM = {"sum", "mean", "amax", "amin", "softmax", "cat", "concat"}


class Moved(NamedTuple):
    """The form of `rows.movedim(0, dim)`."""

    rows: LazyTensor
    dim: int

    def answer(self, scope: Scope, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, first, dims = func.__name__, args[0], self.rows.dim()
        is_mine = is_lazy(first) and first.form is self
        if name.rstrip("_") in _SCATTERS and not is_lazy(first) and len(args) > 3:
            return self._scatter(scope, rule, func, args, kwargs)
        if is_mine and (name in _RESHAPES or name in _EXPANDS):
            return self._reshaped(scope, func, args, kwargs)
        if name == "cat" and (args[1] if args[1:] else kwargs.get("dim")) in (
            self.dim,
            self.dim - dims,
        ):
            return moved(scope, torch.cat(_edges_first(first, self.dim, dims)), self.dim)
        if not (rule.reads_values or rule.is_pointwise):
            return rule.run(scope, func, *args, **kwargs)
        if rule.is_pointwise and not kwargs.get("inplace"):
            dims = max(own.dim() for own in args if isinstance(own, Tensor))
        elif (
            name in ("linear", "matmul") and is_mine and args[1].dim() == 2 and self.dim < dims - 1
        ):
            return moved(scope, rule.run(scope, func, self.rows, *args[1:], **kwargs), self.dim)
        elif name not in _ALONG_A_DIM or not self._is_after_edges(
            args[1] if args[1:] else kwargs.get("dim")
        ):
            raise NoRule
        if any(isinstance(own, Tensor) for own in kwargs.values()):
            raise NoRule
        dim = self.dim + dims - self.rows.dim()
        given = [_edges_first(own, dim, dims) for own in args]
        out = rule.run(scope, func, *given, **kwargs)
        return (
            first
            if out is given[0]
            else moved(scope, out, dim)
            if is_lazy(out)
            else _real(out, dim)
        )

    def _is_after_edges(self, dim: Any) -> bool:
        return type(dim) is int and dim % self.rows.dim() > self.dim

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
