"""Reads an expression as a sum of terms, or as a product of factors."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import (
    Apply,
    Constant,
    Expr,
    Gather,
    apply,
    is_autocasting,
)
from oversquash_ext._convert.lazy_edges.parts import AllPairs
from oversquash_ext._layers.differences import centres, keeps_digits
from oversquash_ext.ops._rows import as_matrix, shaped_like_rows_of

# Up to this width, edge features are cheaper to project inside a kernel than to keep projected.
NARROW = 32
# A difference of so few channels, as of coordinates, is cheap enough to take for each edge.
_COORDINATES = 4


def op_of(expr: Any) -> str:
    """Names the op that is still to run, if there is one."""
    return expr.op if isinstance(expr, Apply) and expr.known() is None else ""


def is_uniform(operand: Any) -> bool:
    return not isinstance(operand, Expr) or isinstance(operand, Constant)


def uniform_value(operand: Any) -> Any:
    """Returns a number, or a tensor that broadcasts against rows."""
    return operand.tensor if isinstance(operand, Constant) else operand


def undetached(expr: Any) -> Any:
    """Looks through `detach` where no gradient is being recorded anyway."""
    while op_of(expr) == "detach" and not torch.is_grad_enabled():
        expr = expr.operands[0]
    return expr


def terms_of(expr: Any) -> list[Any]:
    """Lists what adds up to `expr`: expressions, and values that are the same for every edge."""
    op = op_of(expr := undetached(expr))
    if op == "add":
        return [term for own in expr.operands for term in terms_of(own)]
    if op == "sub":
        left, right = expr.operands
        if is_uniform(right):
            return [*terms_of(left), -uniform_value(right)]
        if isinstance(left, Gather) and isinstance(right, Gather):
            return _ends_of_difference(expr)
    if op == "cast":
        terms = terms_of(expr.operands[0])
        if all(isinstance(own, (Gather, Constant)) for own in terms):
            return [apply(op, expr.function, own) for own in terms]
    if op == "mul":  # As in a BatchNorm's scale.
        varying, scale = sorted(expr.operands, key=is_uniform)
        terms = terms_of(varying) if is_uniform(scale) else [None]
        if all(isinstance(own, (Gather, Constant, Tensor, Real)) for own in terms):
            return [times(uniform_value(own), uniform_value(scale)) for own in terms]
    return [expr]


def _ends_of_difference(expr: Apply) -> list[Any]:
    """Splits xⱼ − xᵢ, unless terms far from the origin would swamp their difference."""
    (left, right), part = expr.operands, expr.part
    if expr.width <= _COORDINATES or left.tail != right.tail or left.dtype != right.dtype:
        return [expr]
    if not left.dtype.is_floating_point:
        return [expr]
    far, own = as_matrix(left.tensor), as_matrix(right.tensor)
    if isinstance(part, AllPairs):
        at_far, at_own = (one.nan_to_num(0, 0, 0) for one in centres(far, part.graph(right.end)))
        far, own = far - at_far, own - at_own
    elif not keeps_digits(far, own, part.graph(right.end)):
        return [expr]
    return [
        Gather(part, shaped_like_rows_of(far, left.tensor), left.end),
        Gather(part, shaped_like_rows_of(-own, right.tensor), right.end),
    ]


class Divisor(NamedTuple):
    operand: Any


def operand_of(factor: Any) -> Any:
    return factor.operand if isinstance(factor, Divisor) else factor


def factors_of(expr: Any) -> list[Any]:
    """Lists what multiplies to `expr`, as `terms_of` does for a sum. Some may be a `Divisor`."""
    op = op_of(expr := undetached(expr))
    if op == "mul":
        return [factor for own in expr.operands for factor in factors_of(own)]
    if op == "div":
        return [*factors_of(expr.operands[0]), Divisor(expr.operands[1])]
    return [expr]


def product(factors: Sequence[Any]) -> Any:
    out = None
    for own in sorted(factors, key=lambda factor: isinstance(factor, Divisor)):
        if isinstance(own, Divisor):
            given = 1 if out is None else out, own.operand
            is_lazy = any(isinstance(one, Expr) for one in given)
            out = apply("div", operator.truediv, *given) if is_lazy else operator.truediv(*given)
        else:
            out = own if out is None else times(out, own)
    return out


def unshaped(expr: Any) -> Any:
    """Looks through a reshape, which keeps the order of a row's values."""
    return expr.operands[0] if op_of(expr := undetached(expr)) == "reshape" else expr


def times(left: Any, right: Any) -> Any:
    if isinstance(left, Expr) or isinstance(right, Expr):
        return apply("mul", operator.mul, left, right)
    return left * right


def plus(left: Any, right: Any) -> Any:
    if isinstance(left, Expr) or isinstance(right, Expr):
        return apply("add", operator.add, left, right)
    return left + right


def reshaped(expr: Expr, tail: tuple[int, ...]) -> Expr:
    """Gives each row another shape. A product stays one, so that its factors can part."""
    if tail == expr.tail:
        return expr
    op = op_of(expr)
    if op == "reshape":
        return reshaped(expr.operands[0], tail)
    if op in ("mul", "div") and all(_follows(own, expr) for own in expr.operands):
        assert isinstance(expr, Apply)
        given = [reshaped(own, tail) if isinstance(own, Expr) else own for own in expr.operands]
        return apply(op, expr.function, *given)
    if is_cat_of_columns(expr) and tail[-1:] == expr.tail[-1:]:
        columns = [reshaped(own, (*tail[:-1], own.tail[-1])) for own in expr.operands]
        return joined(columns, len(tail))
    return apply("reshape", lambda rows: rows.reshape(rows.size(0), *tail), expr)


def is_cat_of_columns(expr: Any) -> bool:
    """Whether `expr` joins its operands along the last dimension."""
    return op_of(expr) == "cat" and expr.option == len(expr.tail)


def joined(columns: Sequence[Expr], dim: int) -> Expr:
    if len(columns) == 1:
        return columns[0]
    return apply("cat", lambda *rows: torch.cat(rows, dim), *columns, option=dim)


def _follows(operand: Any, result: Expr) -> bool:
    if isinstance(operand, Expr):
        return operand.tail == result.tail
    return not isinstance(operand, Tensor) or operand.dim() == 0


def narrowed(expr: Expr, dim: int, start: int, length: int) -> Expr:
    """Takes some channels of each row, and computes no others where that is simple."""
    if length == expr.tail[dim - 1]:
        return expr
    op, back = op_of(expr), dim - 1 - len(expr.tail)
    if isinstance(expr, Apply) and expr.autocast is None and not is_autocasting(expr.part.device):
        if op == "linear" and back == -1:
            rows, *weights = expr.operands
            kept = [None if own is None else own.narrow(0, start, length) for own in weights]
            return apply(op, expr.function, rows, *kept)
        if op == "cat" and expr.option != dim:
            return joined([narrowed(own, dim, start, length) for own in expr.operands], expr.option)
        if op == "cat":
            for column in expr.operands:
                size = column.tail[back]
                if 0 <= start <= size - length and column.dtype == expr.dtype:
                    return narrowed(column, dim, start, length)
                start -= size
            start += expr.tail[back]
        if op in ("add", "sub", "mul", "div", "activation"):
            given = [_narrowed_operand(own, back, start, length) for own in expr.operands]
            return apply(op, expr.function, *given, option=expr.option)
    return apply("narrow", lambda rows: rows.narrow(dim, start, length), expr)


def _narrowed_operand(operand: Any, back: int, start: int, length: int) -> Any:
    if isinstance(operand, Expr) and operand.tail[back] > 1:
        return narrowed(operand, len(operand.tail) + 1 + back, start, length)
    if isinstance(operand, Tensor) and operand.dim() >= -back and operand.size(back) > 1:
        return operand.narrow(back, start, length)
    return operand
