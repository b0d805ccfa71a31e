"""Ops on each entry: arithmetic, comparisons and casts."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import NoRule
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.padded.lazy import is_of_pairs, lazy_matrix, matrix_of
from oversquash_ext._convert.padded.matrices import Diagonal, Given, Matrix, Product, Sum, Table
from oversquash_ext._convert.padded.rules.common import broadcast, is_lazy, is_plain, rule, stand_in


@rule("eq ne gt ge lt le __eq__ __ne__ __gt__ __ge__ __lt__ __le__ isnan isinf where")
@rule("__and__ __or__ __xor__ __invert__ __pow__ maximum minimum")
@rule("logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or", in_place=True)
@rule("abs sign sqrt square pow clamp clip clamp_min clamp_max relu", in_place=True)
@rule("ceil floor round masked_fill nan_to_num", in_place=True)
def on_tables(scope: Scope, func: Any, *args: Any, **kwargs: Any) -> LazyTensor:
    """Runs the op on the four numbers of each `Table`."""
    found = [own for own in (*args, *kwargs.values()) if isinstance(own, Tensor)]
    if kwargs.get("inplace") or not all(is_lazy(own) and type(own.form) is Table for own in found):  # type: ignore[attr-defined]
        raise NoRule
    tables: list[Table] = [own.form for own in found]  # type: ignore[attr-defined]
    first, *others = [own for own in tables if not own.ignores_graphs] or tables[:1]
    if any(own.real is not first.real or own.blocks is not first.blocks for own in others):
        raise NoRule

    def numbers(own: Any) -> Any:
        return torch.tensor(own.form.values, dtype=own.dtype, device="cpu") if is_lazy(own) else own

    out = func(*map(numbers, args), **{name: numbers(own) for name, own in kwargs.items()})
    if not isinstance(out, Tensor) or out.shape != (4,):
        raise NoRule
    table = Table(*out.tolist())
    table.real, table.blocks = first.real, first.blocks
    table.is_of_pairs = any(own.is_of_pairs for own in tables)
    return lazy_matrix(scope, table, broadcast(*(own.shape for own in found)), out.dtype)


@rule("max min")
def extreme(scope: Scope, func: Any, one: Any, other: Any) -> LazyTensor:
    if not is_lazy(other):
        raise NoRule
    return on_tables(scope, func, one, other)


def _are_tables(*operands: Any) -> bool:
    forms = [getattr(own, "form", None) for own in operands if isinstance(own, Tensor)]
    if not all(type(own) is Table for own in forms):
        return False
    return len({(id(own.real), id(own.blocks)) for own in forms if not own.ignores_graphs}) < 2  # type: ignore[union-attr]


def _result(scope: Scope, func: Any, matrix: Matrix, *operands: Any, **kwargs: Any) -> LazyTensor:
    dtype = func(*map(stand_in, operands), **kwargs).dtype
    if dtype == torch.bool:  # Sums of bools stop at 1.
        raise NoRule
    shapes = [own.shape for own in operands if isinstance(own, Tensor)]
    return lazy_matrix(scope, matrix, broadcast(*shapes), dtype)


@rule("add sub subtract", in_place=True)
@rule("__add__ __radd__ __sub__ __rsub__ rsub")
def add(scope: Scope, func: Any, one: Any, other: Any, **kwargs: Any) -> LazyTensor:
    if _are_tables(one, other):
        return on_tables(scope, func, one, other, **kwargs)
    lazy = one if is_lazy(one) else other

    def term(own: Any) -> Matrix:
        if is_lazy(own):
            return matrix_of(own)
        is_matrix = is_plain(own, scope) and own.shape[-2:] == lazy.shape[-2:]
        if not (is_matrix and is_of_pairs(lazy.form)):
            raise NoRule
        return Given(own.clone())

    left, right = map(term, (other, one) if "rsub" in func.__name__ else (one, other))
    factor = kwargs.get("alpha", 1) * (-1 if "sub" in func.__name__ else 1)
    right = right if factor == 1 else scaled(scope, right, factor)
    return _result(scope, func, Sum(left, right), one, other, **kwargs)


def scaled(scope: Scope, matrix: Matrix, factor: Any, divides: bool = False) -> Matrix:
    """Multiplies each entry by a number, by a factor of its row, or by one of its column."""
    if isinstance(factor, (int, float)):
        factor = torch.full((), factor, dtype=torch.float64, device=scope.device)
    if not is_plain(factor, scope):
        raise NoRule
    factor = torch.atleast_2d(factor)
    is_by_column = factor.size(-1) > 1
    factor = factor.mT if is_by_column else factor
    if factor.size(-1) != 1:
        raise NoRule
    real = matrix.real_rows() if factor.size(-2) > 1 else None
    # In the padding, a degree of 0 would turn the zeros into NaN.
    factor = factor.clone() if real is None else factor.where(real, 1)
    if divides:
        exact = torch.float32 if factor.is_floating_point() else torch.float64
        factor = factor.to(torch.promote_types(factor.dtype, exact)).reciprocal()
    return Product(matrix, Diagonal(factor)) if is_by_column else Product(Diagonal(factor), matrix)


@rule("mul multiply div divide true_divide", in_place=True)
@rule("__mul__ __rmul__ __truediv__")
def multiply(scope: Scope, func: Any, one: Any, other: Any) -> LazyTensor:
    if _are_tables(one, other):
        return on_tables(scope, func, one, other)
    divides = "div" in func.__name__
    lazy, factor = (one, other) if divides or is_lazy(one) else (other, one)
    matrix = matrix_of(lazy)
    if broadcast(lazy.shape, getattr(factor, "shape", ()))[-2:] != list(lazy.shape[-2:]):
        raise NoRule
    return _result(scope, func, scaled(scope, matrix, factor, divides), one, other)


@rule("neg negative", in_place=True)
@rule("__neg__")
def negate(scope: Scope, func: Any, tensor: LazyTensor) -> LazyTensor:
    return multiply(scope, torch.mul, tensor, -1)


@rule("float double half bfloat16 long int bool byte to type type_as cpu cuda")
def cast(scope: Scope, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    others = [stand_in(own) if is_lazy(own) else own for own in args]
    if not is_lazy(tensor):
        return func(tensor, *others, **kwargs)
    before = stand_in(tensor)
    after = func(before, *others, **kwargs)
    if after is before or isinstance(after, str):
        return tensor if after is before else after
    if not is_plain(after, scope):
        raise NoRule
    if type(tensor.form) is Table:
        return on_tables(scope, Tensor.to, tensor, after.dtype)
    if not (after.is_floating_point() and tensor.is_floating_point()):
        raise NoRule
    return lazy_matrix(scope, tensor.form, tensor.shape, after.dtype)


@rule("clone")
def clone(scope: Scope, func: Any, tensor: LazyTensor, memory_format: Any = None) -> LazyTensor:
    return lazy_matrix(scope, tensor.form, tensor.shape, tensor.dtype)


@rule("new new_zeros new_ones new_full new_empty new_tensor", reads_values=False)
def new(scope: Scope, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Tensor:
    if any(map(is_lazy, [*args, *kwargs.values()])):
        raise NoRule
    return func(stand_in(tensor), *args, **kwargs)
