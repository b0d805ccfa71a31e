"""Ops that make a diagonal matrix, or that set the diagonal of another."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oversquash_ext._compat.tracing import is_traced, never_compiled
from oversquash_ext._convert.lazy_edges.expression import NoRule
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.padded.lazy import assign, lazy_matrix, matrix_of
from oversquash_ext._convert.padded.matrices import Diagonal, Sum, Table
from oversquash_ext._convert.padded.rules.common import is_lazy, is_plain, rule

_OF_VECTORS = {torch.diag_embed, Tensor.diag_embed}
_OF_ONE_VECTOR = {torch.diag, Tensor.diag, torch.diagflat, Tensor.diagflat}


class WatchingDiagonals(TorchFunctionMode):
    """Keeps `eye` and `diag_embed` lazy where they have the size of the matrix."""

    NAMES = frozenset({"eye", "diag_embed", "diag", "diagflat"})

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope = scope

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, scope = kwargs or {}, self.scope
        is_watched = func is torch.eye or func in _OF_VECTORS or func in _OF_ONE_VECTOR
        if not is_watched or not args or is_traced() or not scope.takes_rules():
            return func(*args, **kwargs)
        length, vector = scope.nodes, args[0]
        if func is torch.eye:
            if set(kwargs) <= {"dtype", "device"} and all(own == length for own in args):
                like = func(0, **kwargs)
                if like.device == scope.device and not like.is_complex():
                    return lazy_matrix(scope, Table.identity(), (length, length), like.dtype)
        elif len(args) == 1 and not kwargs and is_plain(vector, scope) and not vector.is_complex():
            is_vector = vector.dim() == 1 or func in _OF_VECTORS
            if is_vector and vector.shape[-1:] == (length,):
                matrix = Diagonal(vector.unsqueeze(-1).clone())
                return lazy_matrix(scope, matrix, (*vector.shape, length), vector.dtype)
        return func(*args, **kwargs)


@rule("fill_diagonal_")
def fill_diagonal(scope: Scope, func: Any, tensor: LazyTensor, fill_value: Any) -> LazyTensor:
    if tensor.dim() != 2:
        raise NoRule
    return _set_diagonal(tensor, fill_value)


@rule("__setitem__")
def set_items(scope: Scope, func: Any, tensor: Any, key: Any, value: Any) -> None:
    """Serves `adj[:, idx, idx] = 1`."""
    if not (is_lazy(tensor) and type(key) is tuple and len(key) >= 2):
        raise NoRule
    *leading, rows, columns = key
    is_whole = all(type(own) is slice and own == slice(None) for own in leading)
    if not ((is_whole and len(key) == tensor.dim()) or (len(key) == 3 and key[0] is ...)):
        raise NoRule
    for own in (rows, columns):
        is_list = type(own) is Tensor and own.dtype == torch.int64
        if not isinstance(own, (range, list)) and not is_list:
            raise NoRule
        if (own.tolist() if is_list else list(own)) != list(range(tensor.size(-1))):
            raise NoRule
    _set_diagonal(tensor, value)


def _set_diagonal(tensor: LazyTensor, value: Any) -> LazyTensor:
    if not isinstance(value, (int, float)):
        raise NoRule
    value = torch.full((), value, dtype=tensor.dtype, device="cpu").item()
    if type(tensor.form) is Table:
        return assign(tensor, replace(tensor.form, loop=value, padding_loop=value))
    return assign(tensor, Sum(matrix_of(tensor).without_diagonal(), Table.identity(value)))
