"""Ops that rearrange or select the channels of each row, and share the values of their input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.algebra import narrowed, reshaped
from oversquash_ext._convert.lazy_edges.expression import Expr, Index, NoRule, apply
from oversquash_ext._convert.lazy_edges.forms import lazy_rows
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, lazy_tensors_in
from oversquash_ext._convert.rules.common import (
    channel_dim,
    is_dense,
    is_lazy,
    pieces_of,
    rule,
    shape_of,
    stand_in,
)
from oversquash_ext._convert.rules.samples import moved

with torch.inference_mode(False):
    _ONE_VALUE = torch.zeros((), device="cpu")


def view_of(
    scope: Scope,
    base: LazyTensor,
    view: Callable[[Tensor], Tensor],
    change: Callable[[Any], Expr] | None = None,
) -> LazyTensor:
    """Records `view(base)`. Without `change`, it must hold for any number of rows."""
    pieces = pieces_of(scope, base)
    changed = [apply("view", view, own) if change is None else change(own) for own in pieces]
    return lazy_rows(scope, changed, base, view)


def _result_shape(func: Any, tensor: LazyTensor, args: Any, kwargs: Any) -> tuple[int, ...]:
    """Asks torch itself. Only dimensions of size 1 may come before the edges."""
    shape = shape_of(tensor)
    if any(isinstance(own, torch.dtype) for own in (*args, *kwargs.values())):
        raise NoRule
    if lazy_tensors_in(kwargs.values()):
        raise NoRule
    given = [_ONE_VALUE.expand(shape_of(own)) if is_lazy(own) else own for own in args]
    try:
        out = func(_ONE_VALUE.expand(shape), *given, **kwargs).shape
    except (RuntimeError, IndexError) as error:
        raise NoRule from error
    if 0 in out or out[_edge_dim(out, shape[0]) :][:1] != shape[:1]:
        raise NoRule
    return tuple(out)


def _edge_dim(shape: tuple[int, ...], edges: int) -> int:
    return next((dim for dim, size in enumerate(shape) if size != 1 or size == edges), 0)


def _with_tail(expr: Expr, tail: tuple[int, ...]) -> Expr:
    return (
        Index(expr.part, expr.end, expr.dtype, tail)
        if isinstance(expr, Index)
        else reshaped(expr, tail)
    )


@rule("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze", reads_values=False)
def reshape(scope: Scope, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not is_lazy(tensor):
        return func(tensor, *stand_in(args), **stand_in(kwargs))
    shape = _result_shape(func, tensor, args, kwargs)
    if dim := _edge_dim(shape, len(tensor)):
        rows = tensor.reshape(shape[dim], *shape[:dim], *shape[dim + 1 :])
        return moved(scope, rows, dim, tensor, lambda base: base.reshape(shape))
    if func.__name__ in ("reshape", "reshape_as", "flatten") and not is_dense(tensor, shape):
        return lazy_rows(scope, [_with_tail(own, shape[1:]) for own in pieces_of(scope, tensor)])
    out = view_of(
        scope, tensor, lambda base: base.reshape(shape), lambda own: _with_tail(own, shape[1:])
    )
    out.is_whole = tensor.is_whole and out.requires_grad == tensor.requires_grad
    return out


@rule("expand expand_as broadcast_to", reads_values=False)
def expand(scope: Scope, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not is_lazy(tensor):
        return func(tensor, *stand_in(args), **stand_in(kwargs))
    _, *tail = _result_shape(func, tensor, args, kwargs)
    if len(tail) != len(shape_of(tensor)) - 1:
        raise NoRule

    def view(rows: Tensor) -> Tensor:
        return rows.expand(-1, *tail)

    def change(own: Expr) -> Expr:
        return _with_tail(own, tuple(tail)) if isinstance(own, Index) else apply("view", view, own)

    return view_of(scope, tensor, view, change)


@rule("repeat tile")
def repeat(scope: Scope, func: Any, tensor: LazyTensor, *repeats: Any) -> Tensor:
    first, *others = repeats[0] if isinstance(repeats[0], (tuple, list)) else repeats
    _, *tail = shape_of(tensor)
    if first != 1 or len(others) != len(tail):
        raise NoRule
    if set(others) <= {1}:
        return tensor.clone()
    wider = tuple(size * times for size, times in zip(tail, others, strict=True))
    return lazy_rows(
        scope,
        [
            _with_tail(own, wider)
            if isinstance(own, Index)
            else apply("repeat", lambda rows: rows.repeat(1, *others), own)
            for own in pieces_of(scope, tensor)
        ],
    )


@rule("transpose swapaxes swapdims")
def transpose(scope: Scope, func: Any, tensor: LazyTensor, dim0: int, dim1: int) -> Tensor:
    dims = [channel_dim(own, tensor.dim()) for own in (dim0, dim1)]
    return view_of(scope, tensor, lambda rows: rows.transpose(*dims))


@rule("permute")
def permute(scope: Scope, func: Any, tensor: LazyTensor, *dims: Any) -> Tensor:
    order = tuple(dims[0] if isinstance(dims[0], (tuple, list)) else dims)
    if order[0] % tensor.dim() != 0:
        raise NoRule
    return view_of(scope, tensor, lambda rows: rows.permute(order))


@rule("narrow")
def narrow(
    scope: Scope, func: Any, tensor: LazyTensor, dim: int, start: int, length: int
) -> Tensor:
    shape = shape_of(tensor)
    dim = channel_dim(dim, len(shape))
    if not (type(start) is type(length) is int and 0 <= start < start + length <= shape[dim]):
        raise NoRule
    return view_of(
        scope,
        tensor,
        lambda base: base.narrow(dim, start, length),
        lambda own: narrowed(own, dim, start, length),
    )


@rule("split chunk split_with_sizes tensor_split")
def split(scope: Scope, func: Any, tensor: LazyTensor, *args: Any, **kwargs: Any) -> Any:
    shape = shape_of(tensor)
    dim = channel_dim(args[1] if len(args) > 1 else kwargs.get("dim", 0), len(shape))
    sizes = [own.size(dim) for own in func(_ONE_VALUE.expand(shape), *args, **kwargs)]
    if sum(sizes) != shape[dim]:
        raise NoRule
    return tuple(
        narrow(scope, func, tensor, dim, sum(sizes[:place]), size)
        for place, size in enumerate(sizes)
    )


def select_channel(scope: Scope, tensor: LazyTensor, dim: int, place: int) -> Tensor:
    shape = shape_of(tensor)
    dim = channel_dim(dim, len(shape))
    if not -shape[dim] <= place < shape[dim]:
        raise NoRule
    start, tail = place % shape[dim], (*shape[1:dim], *shape[dim + 1 :])
    return view_of(
        scope,
        tensor,
        lambda base: base.select(dim, start),
        lambda own: reshaped(narrowed(own, dim, start, 1), tail),
    )


def index_channels(scope: Scope, tensor: LazyTensor, items: tuple[Any, ...]) -> Tensor:
    """Serves `tensor[:, ...]` and `tensor[..., ...]`."""
    shape, whole = shape_of(tensor), slice(None)
    is_basic = [own is None or own is ... or type(own) in (int, slice) for own in items]
    named = sum(own is not None and own is not ... for own in items)
    keeps_rows = items and (
        (type(items[0]) is slice and items[0] == whole) or (items[0] is ... and named < len(shape))
    )
    if not keeps_rows or any(map(is_lazy, items)):
        raise NoRule
    if not all(is_basic):  # One list of channels stays in its place, and gives a copy.
        place = is_basic.index(False)
        if is_basic.count(False) > 1 or any(type(own) in (int, bool) for own in items):
            raise NoRule
        chosen = torch.as_tensor(items[place], device=scope.device)
        if chosen.dim() != 1:
            raise NoRule

        def take(rows: Tensor, chosen: Tensor) -> Tensor:
            return rows[(*items[:place], chosen, *items[place + 1 :])]

        return lazy_rows(
            scope, [apply("take", take, own, chosen) for own in pieces_of(scope, tensor)]
        )
    chosen_items = [
        (place, own) for place, own in enumerate(items) if own not in (None, ..., whole)
    ]
    if not chosen_items:
        return reshape(scope, Tensor.__getitem__, tensor, items)
    if len(chosen_items) == 1 and None not in items:
        ((place, item),) = chosen_items
        dim = place if ... not in items[:place] else len(shape) - len(items) + place
        if type(item) is int:
            return select_channel(scope, tensor, dim, item)
        start, stop, step = item.indices(shape[channel_dim(dim, len(shape))])
        if step == 1:
            return narrow(scope, None, tensor, dim, start, stop - start)
    return view_of(scope, tensor, lambda rows: rows[items])
