"""Linear maps and products of matrices. A map of several parts splits into a term for each."""

from collections.abc import Sequence
from functools import reduce as fold
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._convert.lazy_edges.algebra import (
    NARROW,
    is_cat_of_columns,
    is_uniform,
    joined,
    op_of,
    plus,
    terms_of,
    uniform_value,
)
from oversquash_ext._convert.lazy_edges.expression import (
    Constant,
    Expr,
    Gather,
    NoRule,
    apply,
    cast,
    is_autocasting,
)
from oversquash_ext._convert.lazy_edges.forms import lazy_rows
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.rules.common import (
    PerEdge,
    broadcast_operands,
    is_lazy,
    pieces_of,
    row_wise,
    rule,
    shape_of,
)


@rule("linear", widens=True)
def linear(
    scope: Scope, func: Any, input: Any, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if not is_lazy(input) or is_lazy(weight) or is_lazy(bias) or weight.dim() != 2:
        raise NoRule
    shape = shape_of(input)
    if len(shape) < 2 or shape[-1] != weight.size(1) or weight.layout != torch.strided:
        raise NoRule
    if (bias is not None and bias.shape != weight.shape[:1]) or (
        input.form is None and shape[-1] >= len(weight)
    ):
        raise NoRule
    return lazy_rows(scope, [_mapped(own, weight, bias) for own in pieces_of(scope, input)])


def _mapped(expr: Expr, weight: Tensor, bias: Tensor | None) -> Expr:
    """Maps what depends on one end once for each node, and the rest for each edge."""
    if not op_of(expr):
        return apply("linear", functional.linear, expr, weight, bias)
    columns = _columns(expr)
    blocks = weight.split([own.tail[-1] for own in columns], 1) if columns[1:] else [weight]
    terms, rest = list[Expr](), list[tuple[Expr, Tensor]]()
    for column, block in zip(columns, blocks, strict=True):
        found = [_as_expression(own, column) for own in terms_of(column)]
        if all(_is_cheap(own) and own.tail == column.tail for own in found):
            terms += [_mapped_term(own, block, expr.dtype) for own in found]
        else:
            rest.append((column, block))
    if not terms:
        return apply("linear", functional.linear, expr, weight, bias)
    if rest:
        others = joined([cast(own, expr.dtype) for own, _ in rest], len(expr.tail))
        block = torch.cat([own for _, own in rest], 1)
        terms.append(apply("linear", functional.linear, others, block, None))
    return _sum(terms, bias)


def _columns(expr: Expr) -> list[Expr]:
    if not is_cat_of_columns(expr):
        return [expr]
    return [column for own in expr.operands for column in _columns(own)]


def _as_expression(term: Any, whole: Expr) -> Expr:
    if isinstance(term, Expr) and not is_uniform(term):
        if isinstance(term, Gather) and term.tail != whole.tail:
            return Gather(term.part, term.tensor.expand(-1, *whole.tail), term.end)
        return term
    row = torch.as_tensor(uniform_value(term), dtype=whole.dtype).to(whole.part.device)
    return Constant(whole.part, row.expand(1, *whole.tail))


def _is_leaf(term: Expr) -> bool:
    return isinstance(term, (Gather, Constant))


def _is_cheap(term: Expr) -> bool:
    op = op_of(term)
    if op == "linear":
        return term.operands[0].width <= min(NARROW, term.width)
    return _is_leaf(term) or (op == "lookup" and term.option is not None)  # type: ignore[attr-defined]


def _mapped_term(term: Any, weight: Tensor, dtype: torch.dtype) -> Expr:
    if _is_leaf(term):
        return apply("linear", functional.linear, cast(term, dtype), weight, None)
    if term.op == "lookup":
        numbers, table = term.operands
        return apply(
            "lookup", term.function, numbers, functional.linear(table, weight), option=term.option
        )
    rows, first, bias = term.operands
    bias = None if bias is None else functional.linear(bias, weight)
    return apply("linear", functional.linear, rows, weight @ first, bias)


def _sum(terms: list[Expr], bias: Tensor | None) -> Expr:
    """Adds the terms of each end, and the constants, once for each node."""
    ends: Any = [
        [own for own in terms if isinstance(own, Gather) and own.end == end] for end in (0, 1)
    ]
    constants: list[Any] = [own for own in terms if isinstance(own, Constant)]
    constants += [] if bias is None else [bias.to(terms[0].dtype)]
    others = [own for own in terms if not _is_leaf(own)]
    groups: list[list[Any]] = [own for own in (*ends, others) if own] or [[]]
    groups[0] += constants
    return fold(plus, [fold(plus, own) for own in groups])


@rule("matmul mm bmm __matmul__", widens=True)
def matmul(scope: Scope, func: Any, left: Tensor, right: Tensor) -> Tensor:
    dims, is_general = (left.dim(), right.dim()), "matmul" in func.__name__
    if (
        not is_lazy(right)
        and dims[1] == 2
        and (is_general or (dims[0] == 2 and func.__name__ == "mm"))
    ):
        return linear(scope, func, left, right.T)
    if any(is_lazy(own) and own.form is None for own in (left, right)):  # type: ignore[attr-defined]
        raise NoRule
    if not is_lazy(right) and dims[1] == 1 and dims[0] > 1:
        return row_wise(scope, "matmul", func, left, right)
    if max(dims) < 3:
        raise NoRule
    return row_wise(scope, "matmul", func, *broadcast_operands([left, right]))


@rule("bilinear")
def bilinear(
    scope: Scope, func: Any, left: Tensor, right: Tensor, weight: Tensor, bias: Any = None
) -> Tensor:
    if is_lazy(weight) or is_lazy(bias) or left.dim() < 2:
        raise NoRule
    rows = [own if is_lazy(own) else PerEdge(own) for own in (left, right)]
    return row_wise(scope, "matmul", func, *rows, weight, bias)


@rule("einsum")
def einsum(scope: Scope, func: Any, equation: str, *tensors: Any) -> Tensor:
    tensors = tuple(tensors[0]) if isinstance(tensors[0], (tuple, list)) else tensors
    if not isinstance(equation, str) or "->" not in equation:
        raise NoRule
    inputs, output = equation.replace(" ", "").split("->")
    if not output or len(subscripts := inputs.split(",")) != len(tensors):
        raise NoRule
    edges, operands = "..." if output.startswith(".") else output[0], []
    spans = {
        own.dim() - len(letters.replace("...", ""))
        for own, letters in zip(tensors, subscripts, strict=True)
        if edges in letters
    }
    if edges == "..." and (len(spans) != 1 or min(spans) < 1):
        raise NoRule
    for tensor, letters in zip(tensors, subscripts, strict=True):
        has_rows = letters.startswith(edges)
        if letters.count(edges) != has_rows or (is_lazy(tensor) and not has_rows):
            raise NoRule
        operands.append(PerEdge(tensor) if has_rows and not is_lazy(tensor) else tensor)
    is_same_type = len({own.dtype for own in tensors}) == 1 and not is_autocasting(scope.device)
    is_same_type = is_same_type and tensors[0].is_floating_point()
    if is_same_type and (out := _as_product(subscripts, output, tensors)) is not None:
        return out
    return row_wise(scope, "matmul", lambda *rows: func(equation, *rows), *operands)


def _as_product(subscripts: list[str], output: str, tensors: Sequence[Tensor]) -> Tensor | None:
    """Writes an einsum such as ehc,ehc->eh or eh,ehc->ehc with ops that a kernel may absorb."""
    whole = max(subscripts, key=len)
    if output not in (whole, whole[:-1]) or len(set(whole)) < len(whole) or len(tensors) < 2:
        return None
    factors = []
    for tensor, letters in zip(tensors, subscripts, strict=True):
        if (
            letters != "".join(own for own in whole if own in letters)
            or len(letters) != tensor.dim()
        ):
            return None
        sizes = dict(zip(letters, tensor.shape, strict=True))
        factors.append(tensor.reshape([sizes.get(own, 1) for own in whole]))
    out = fold(torch.mul, factors)
    return out if output == whole else out.sum(-1)
