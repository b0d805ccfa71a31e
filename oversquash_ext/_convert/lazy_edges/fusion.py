"""Recognises the expressions that the edge-message kernels compute, over listed edges."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.algebra import (
    NARROW,
    factors_of,
    is_uniform,
    op_of,
    operand_of,
    product,
    terms_of,
    uniform_value,
    unshaped,
)
from oversquash_ext._convert.lazy_edges.expression import (
    Apply,
    Expr,
    Gather,
    compute,
    leaf_rows,
)
from oversquash_ext._convert.lazy_edges.modes import recording, without_autocast
from oversquash_ext._convert.lazy_edges.parts import Listed
from oversquash_ext.ops import MessageTerm, edge_messages
from oversquash_ext.ops._rows import FLOAT_TYPES, as_dtype, as_matrix

# Narrower messages take little time or memory in plain torch.
_LEAST_WIDTH = 8


def evaluate(expr: Expr) -> Tensor:
    """Computes all rows. It keeps them, and whatever else may be asked for again."""

    def keep(own: Apply, value: Tensor) -> None:
        may_recur = (
            own is expr or own.uses > 1 or (own.holder is not None and own.holder() is not None)
        )
        if may_recur and (value.requires_grad or not own.leaves):
            own.value = value

    with recording(bool(expr.leaves)), without_autocast(expr.part.device):
        return compute(expr, _rows_of, keep)


def _rows_of(expr: Any) -> Tensor | None:
    if not isinstance(expr, Apply):
        return leaf_rows(expr, lambda tensor: tensor)
    if (known := expr.known()) is not None:
        return known
    heads, whole = None, expr
    if expr.op == "sum":  # over the last dimension, as in a score
        heads, whole = expr.width, expr.operands[0]
    elif expr.op not in ("add", "mul", "activation"):
        return None
    if not fits_kernel(whole.part, whole.tail, whole.dtype):
        return None
    factors = factors_of(whole)
    varying = [own for own in factors if isinstance(own, Expr) and own.tail == whole.tail]
    others = [own for own in factors if not any(own is one for one in varying)]
    if len(varying) + bool(others) > 2 or not any(map(gains_by_kernel, varying)):
        return None
    if not all(is_uniform(operand_of(own)) for own in others):
        return None
    given = [*varying, *([product(others)] if others else [])]
    value, *gate = (message_term(own, whole.part, 1, whole.tail, whole.dtype) for own in given)
    out = edge_messages(value, whole.part.graph(1), gate=gate[0] if gate else None, heads=heads)
    out = as_dtype(out, expr.dtype)
    return out if expr.tail == out.shape[1:] else out.view(-1, *expr.tail)


def fits_kernel(part: Any, tail: Sequence[int], dtype: torch.dtype) -> bool:
    is_wide = math.prod(tail) >= _LEAST_WIDTH
    return is_wide and dtype in FLOAT_TYPES and isinstance(part, Listed) and part.has_sizes


def _inside(expr: Any) -> tuple[tuple[str, float], Any]:
    """Returns an expression's activation, and what that applies to."""
    expr = unshaped(expr)
    if op_of(expr) == "activation":
        return expr.option, expr.operands[0]
    return ("identity", 0.0), expr


def _flat_terms(expr: Any) -> list[tuple[Any, tuple[int, ...]]]:
    """Lists the terms of a sum, each with the shape to which it broadcasts."""
    expr, found = unshaped(expr), []
    for term in terms_of(expr):
        if op_of(term) == "reshape" and term.tail == expr.tail:
            found += _flat_terms(term)
        else:
            is_cast = op_of(term) == "cast" and _is_projection(term.operands[0])
            found.append((term.operands[0] if is_cast else term, expr.tail))
    return found


def _is_projection(term: Any) -> bool:
    """Whether the kernel can make this term of narrow features, or of a table's rows."""
    op = op_of(term)
    if op == "linear":
        return len(term.tail) == 1 and term.operands[0].width <= min(NARROW, term.width)
    return op == "lookup" and term.option is not None


def gains_by_kernel(expr: Expr) -> bool:
    return any(
        isinstance(term, Gather) or _is_projection(term)
        for term, _ in _flat_terms(_inside(expr)[1])
    )


def message_term(
    expr: Any, part: Listed, end: int, tail: Sequence[int], dtype: torch.dtype
) -> MessageTerm:
    """Writes any factor as activation(source + target + edge), for the graph into `end`."""
    activation, inner = _inside(expr)
    terms = _flat_terms(inner) if isinstance(inner, Expr) else [(inner, tuple(tail))]
    at_ends: list[list[Tensor]] = [[], []]
    uniform, of_edges = [], []
    for term, shape in terms:
        if isinstance(term, Gather):
            at_ends[term.end == end].append(as_matrix(term.tensor.expand(-1, *shape)))
        elif is_uniform(term):
            value = uniform_value(term)
            if not isinstance(value, Tensor):
                value = torch.full((), value, dtype=dtype, device=part.device)
            uniform.append(as_matrix(value.to(part.device).expand(1, *shape)))
        else:
            of_edges.append((term, shape))
    edge, edge_map, biases = _edge_term(of_edges)
    source, target = (reduce(torch.add, own) if own else None for own in at_ends)
    if uniform or biases:
        shift = reduce(torch.add, [*uniform, *biases])
        if target is not None:
            target = target + shift
        else:
            source = shift.expand(part.sizes[1 - end], -1) if source is None else source + shift
    source, target, edge_map = (
        None if own is None else as_dtype(own, dtype) for own in (source, target, edge_map)
    )
    if edge is not None and (edge_map is None or edge.is_floating_point()):
        edge = as_dtype(edge, dtype)
    return MessageTerm(source, target, edge, edge_map, *activation)


def _are_lookups(terms: list[tuple[Any, Any]]) -> bool:
    return all(op_of(term) == "lookup" for term, _ in terms)


def _edge_term(terms: list[tuple[Any, Any]]) -> tuple[Tensor | None, Tensor | None, list[Tensor]]:
    """Returns the kernel's `edge` and `edge_map`, and the biases that those leave out."""
    if not terms:
        return None, None, []
    if all(_is_projection(term) and term.tail == shape for term, shape in terms):
        exprs = [term for term, _ in terms]
        if _are_lookups(terms):
            return *_joined_tables(exprs), []
        if all(term.op == "linear" for term in exprs):
            return _joined_maps(exprs)
    rows = (as_matrix(evaluate(term).expand(-1, *shape)) for term, shape in terms)
    return reduce(torch.add, rows), None, []


def _joined_maps(terms: list[Apply]) -> tuple[Tensor, Tensor, list[Tensor]]:
    features: dict[int, Tensor] = {}
    maps: dict[int, Tensor] = {}
    for rows, weight, _ in (term.operands for term in terms):
        key = id(rows.known() if rows.known() is not None else rows)
        features[key], maps[key] = evaluate(rows), maps[key] + weight if key in maps else weight
    biases = [term.operands[2].unsqueeze(0) for term in terms if term.operands[2] is not None]
    return _side_by_side(list(features.values())), _side_by_side(list(maps.values())).T, biases


def _joined_tables(terms: list[Apply]) -> tuple[Tensor, Tensor]:
    columns, offset = [], 0
    for rows, table in (term.operands for term in terms):
        numbers = evaluate(rows).long()
        # A number past its own table must not reach the next one. The kernel refuses -1.
        columns.append((numbers + offset).where((numbers >= 0) & (numbers < len(table)), -1))
        offset += len(table)
    return torch.stack(columns, 1), torch.cat([term.operands[1] for term in terms])


def _side_by_side(matrices: list[Tensor]) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices, 1)
