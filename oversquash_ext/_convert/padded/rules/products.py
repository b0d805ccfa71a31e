"""Matrix products in all their spellings, and sums of rows and columns."""

import math
import string
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import NoRule
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.padded.lazy import lazy_matrix, matrix_of, multiplied
from oversquash_ext._convert.padded.matrices import Matrix, Product, Table
from oversquash_ext._convert.padded.rules.common import broadcast, is_lazy, is_plain, rule, stand_in
from oversquash_ext._convert.padded.rules.entries import scaled

_DIMENSIONS = {"mm": (2, 2), "spmm": (2, 2), "_sparse_mm": (2, 2), "bmm": (3, 3), "mv": (2, 1)}


def _times(scope: Scope, lazy: LazyTensor, matrix: Matrix, y: Tensor, dtype: torch.dtype) -> Tensor:
    if y.size(-2) != lazy.size(-1):
        raise NoRule
    leading = broadcast(lazy.shape[:-2], y.shape[:-2])
    return multiplied(scope, matrix, y, dtype).expand(*leading, *y.shape[-2:])


@rule("matmul __matmul__ mm spmm bmm mv")
def product(scope: Scope, func: Any, left: Any, right: Any) -> Tensor:
    if not all(is_lazy(own) or (is_plain(own, scope) and own.dim() > 0) for own in (left, right)):
        raise NoRule
    if func.__name__ in _DIMENSIONS and (
        (left.dim(), right.dim()) != _DIMENSIONS[func.__name__]
        or left.shape[:-2] != right.shape[:-2]
    ):
        raise NoRule
    dtype = (stand_in(left, 2) @ stand_in(right, 2)).dtype
    if left.dtype != right.dtype and not torch.is_autocast_enabled(scope.device.type):
        raise NoRule
    if is_lazy(left) and is_lazy(right):
        both = Product(matrix_of(left), matrix_of(right))
        return lazy_matrix(scope, both, broadcast(left.shape, right.shape), dtype)
    lazy, y = (left, right) if is_lazy(left) else (right, left)
    matrix = matrix_of(lazy) if lazy is left else matrix_of(lazy).transposed()
    if y.dim() == 1:
        return _times(scope, lazy, matrix, y.unsqueeze(1), dtype).squeeze(-1).contiguous()
    out = _times(scope, lazy, matrix, y if lazy is left else y.mT, dtype)
    return (out if lazy is left else out.mT).contiguous()


@rule("matrix_power")
def power(scope: Scope, func: Any, tensor: LazyTensor, n: int) -> LazyTensor:
    if not 0 <= n <= 100:
        raise NoRule
    factors: list[Matrix] = [matrix_of(tensor)] * n or [Table.identity()]
    return lazy_matrix(scope, reduce(Product, factors), tensor.shape, tensor.dtype)


@rule("sum mean")
def total(
    scope: Scope,
    func: Any,
    tensor: LazyTensor,
    dim: Any = None,
    keepdim: bool = False,
    **kwargs: Any,
) -> Tensor:
    dim, keepdim = kwargs.pop("axis", dim), kwargs.pop("keepdims", keepdim)
    rank, length = tensor.dim(), tensor.size(-1)
    dims = [dim] if isinstance(dim, int) else list(dim or range(rank))
    if not all(type(own) is int and -rank <= own < rank for own in dims):
        raise NoRule
    dims = [own % rank for own in dims]
    if max(dims) < rank - 2:
        raise NoRule
    dtype = (Tensor.mean if func.__name__ == "mean" else Tensor.sum)(
        stand_in(tensor), **kwargs
    ).dtype
    exact = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    is_by_row = rank - 1 in dims
    matrix = matrix_of(tensor) if is_by_row else matrix_of(tensor).transposed()
    sums = _times(scope, tensor, matrix, torch.ones(length, 1, device=scope.device), exact)
    out = (sums if is_by_row else sums.mT).sum(dims, keepdim)
    if func.__name__ == "mean":
        out = out / math.prod(tensor.size(own) for own in dims)
    return out.to(dtype)


@rule("einsum")
def einsum(scope: Scope, func: Any, equation: Any, *operands: Any) -> Tensor:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    lazy = [own for own in operands if is_lazy(own)]
    others = [own for own in operands if not is_lazy(own)]
    if len(lazy) != 1 or not all(is_plain(own, scope) for own in others):
        raise NoRule
    inputs, output = _subscripts(equation, operands)
    mine = inputs.pop([is_lazy(own) for own in operands].index(True))
    *leading, row, column = list(mine)
    matrix = matrix_of(lazy[0])
    if output == mine:
        for letters, factor in zip(inputs, others, strict=True):
            if factor.dtype != lazy[0].dtype or not set(letters) <= set(mine):
                raise NoRule
            factor = _arranged(factor, letters, mine)
            if broadcast(factor.shape, lazy[0].shape) != list(lazy[0].shape):
                raise NoRule
            matrix = scaled(scope, matrix, factor)
        return lazy_matrix(scope, matrix, lazy[0].shape, lazy[0].dtype)
    if not others:
        inputs, others = [row if column in output else column], [lazy[0].new_ones(lazy[0].size(-1))]
    if len(others) != 1:
        raise NoRule
    theirs, y = inputs[0], others[0]
    if row in theirs:
        row, column, matrix = column, row, matrix.transposed()
    if row in theirs or column not in theirs or column in output:
        raise NoRule
    if y.dtype != lazy[0].dtype and not torch.is_autocast_enabled(scope.device.type):
        raise NoRule
    dtype = (stand_in(lazy[0], 2) @ stand_in(y, 2)).dtype
    rest = [own for own in theirs if own not in mine]
    y = _arranged(y, theirs, "".join([*leading, column, *rest]))
    channels = y.shape[len(leading) + 1 :]
    y = y.reshape(*y.shape[: len(leading) + 1], channels.numel())
    out = _times(scope, lazy[0], matrix, y, dtype)
    out = out.reshape(*out.shape[:-1], *channels)
    return torch.einsum(f"{''.join([*leading, row, *rest])}->{output}", out).contiguous()


def _subscripts(equation: Any, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    """Returns a letter for every dimension of each operand, and of the result."""
    if not isinstance(equation, str):
        raise NoRule
    left, arrow, output = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    if len(inputs) != len(operands):
        raise NoRule
    if not arrow:
        output = "..." + "".join(
            sorted(own for own in left if own.isalpha() and left.count(own) == 1)
        )
    spare, most = "".join(own for own in string.ascii_letters if own not in equation), 0
    for place, operand in enumerate(operands):
        if "..." in inputs[place]:
            count = max(operand.dim() - len(inputs[place]) + 3, 0)
            inputs[place], most = (
                inputs[place].replace("...", spare[:count][::-1]),
                max(most, count),
            )
        if not len(set(inputs[place])) == len(inputs[place]) == operand.dim():
            raise NoRule
    return inputs, output.replace("...", spare[:most][::-1])


def _arranged(tensor: Tensor, letters: str, wanted: str) -> Tensor:
    """Orders the dimensions as `wanted` does, with one of size 1 for each letter that it lacks."""
    tensor = tensor.permute([letters.index(own) for own in wanted if own in letters])
    return tensor[tuple(slice(None) if own in letters else None for own in wanted)]
