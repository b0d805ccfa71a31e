"""Ops that transpose the matrices, or rearrange only the dimensions before them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import NoRule
from oversquash_ext._convert.lazy_edges.scope import Rule, Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.padded.lazy import lazy_matrix, lazy_view
from oversquash_ext._convert.padded.matrices import Matrix
from oversquash_ext._convert.padded.rules.common import RULES, is_lazy, rule


def _places(tensor: LazyTensor) -> Tensor:
    """Numbers the matrices."""
    leading = tensor.shape[:-2]
    return torch.arange(leading.numel(), device=tensor.device).view(leading)


def _picked(tensor: LazyTensor, places: Tensor) -> Matrix:
    def pick(own: Tensor) -> Tensor:
        if own.shape[:-2].numel() == 1:
            return own if own.dim() == 2 else own.reshape(own.shape[-2:])
        return own.expand(*tensor.shape[:-2], -1, -1).flatten(0, -3)[places]

    return tensor.form.mapped(pick)


def _viewed(tensor: LazyTensor, moved: Tensor, view: Any) -> LazyTensor:
    """`moved` is what `view` makes of a tensor without data. Its strides tell where entries go."""
    length = tensor.size(-1)
    steps = [moved.storage_offset(), *moved.stride()[:-2]]
    steps[1:] = [step * (size > 1) for step, size in zip(steps[1:], moved.shape, strict=False)]
    if length == 0 or moved.shape[-2:] != (length, length) or moved.dtype != tensor.dtype:
        raise NoRule
    is_square = length == 1 or set(moved.stride()[-2:]) == {1, length}
    if not is_square or any(step % length**2 for step in steps):
        raise NoRule
    matrix, (offset, *strides) = tensor.form, (step // length**2 for step in steps)
    places = _places(tensor)
    moved_places = places.as_strided(moved.shape[:-2], strides, offset)
    if moved_places.shape != places.shape or not moved_places.is_contiguous():
        matrix = _picked(tensor, moved_places)
    return lazy_view(
        tensor, matrix if moved.stride(-1) == 1 else matrix.transposed(), moved.shape, view
    )


@rule("t transpose swapaxes swapdims permute movedim unsqueeze squeeze", reads_values=False)
@rule("expand broadcast_to view reshape flatten unflatten", reads_values=False)
@rule("select narrow unbind split chunk", reads_values=False)
def view(scope: Scope, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_lazy(tensor) or any(isinstance(own, Tensor) for own in (*args, *kwargs.values())):
        raise NoRule

    def apply(real: Tensor, place: int | None = None) -> Any:
        out = func(real, *args, **kwargs)
        return out if place is None else out[place]

    moved = apply(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    if isinstance(moved, Tensor):
        return _viewed(tensor, moved, apply)
    return tuple(_viewed(tensor, own, partial(apply, place=i)) for i, own in enumerate(moved))


for _name in ("T", "mT"):
    RULES[getattr(Tensor, _name).__get__] = Rule(view, reads_values=False)


@rule("expand_as", reads_values=False)
def expand_as(scope: Scope, func: Any, tensor: Tensor, other: Tensor) -> Tensor:
    return (
        view(scope, Tensor.expand, tensor, other.shape)
        if is_lazy(tensor)
        else tensor.expand(other.shape)
    )


@rule("__getitem__", reads_values=False)
def index(scope: Scope, func: Any, tensor: Any, key: Any) -> Any:
    keys = key if type(key) is tuple else (key,)
    if not all(type(own) in (int, slice) or own is None or own is ... for own in keys):
        raise NoRule
    return view(scope, func, tensor, key)


@rule("repeat")
def repeat(scope: Scope, func: Any, tensor: LazyTensor, *counts: Any) -> LazyTensor:
    *leading, rows, columns = counts[0] if len(counts) == 1 else counts
    if (rows, columns) != (1, 1):
        raise NoRule
    places = _places(tensor).repeat(leading)
    shape = *places.shape, *tensor.shape[-2:]
    return lazy_matrix(scope, _picked(tensor, places), shape, tensor.dtype)


@rule("contiguous", reads_values=False)
def contiguous(scope: Scope, func: Any, tensor: LazyTensor) -> LazyTensor:
    return tensor if tensor.as_view is None else lazy_view(tensor, tensor.form, tensor.shape, func)


@rule("coalesce", reads_values=False)
def coalesce(scope: Scope, func: Any, tensor: LazyTensor) -> LazyTensor:
    return tensor


@rule("to_dense", reads_values=False)
def to_dense(scope: Scope, func: Any, tensor: LazyTensor) -> LazyTensor:
    return lazy_view(tensor, tensor.form, tensor.shape, func)


@rule("detach", reads_values=False)
def detach(scope: Scope, func: Any, tensor: LazyTensor) -> LazyTensor:
    if tensor.requires_grad:
        raise NoRule
    return lazy_view(tensor, tensor.form, tensor.shape, func)
