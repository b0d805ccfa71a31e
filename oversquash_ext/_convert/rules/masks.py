"""Masks of the edges. One that drops or keeps the self loops is answered by the graph."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import (
    Apply,
    Constant,
    Data,
    Expr,
    Gather,
    Index,
    NoRule,
    compute,
    detached,
    leaf_rows,
)
from oversquash_ext._convert.lazy_edges.forms import Ends, lazy_edge_index, lazy_rows
from oversquash_ext._convert.lazy_edges.fusion import evaluate
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._convert.lazy_edges.parts import AllPairs, Edges, Listed, Part
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.rules.common import is_lazy, pieces_of, split_like


class _Loops(Edges):
    """The self pairs of some nodes, in their order."""

    def edge_index(self) -> Tensor:
        return torch.arange(self.count, device=self.device).expand(2, -1)


def _selections(scope: Scope, mask: Any) -> list[tuple[Any, Any]]:
    """Pairs each part of a mask with what it selects: other pairs, loops, a real mask or None."""
    if not (is_lazy(mask) and scope.has_pairs) or mask.dtype != torch.bool or mask.dim() != 1:
        raise NoRule
    found: list[tuple[Any, Any]] = []
    for piece in pieces_of(scope, mask):
        part = piece.part
        if isinstance(piece, Constant):
            found.append((part, part if piece.tensor.item() else None))
        elif not isinstance(part, AllPairs):
            found.append((part, evaluate(piece)))
        elif piece.op == "is_no_loop":
            found.append((part, part.without_loops()))
        elif piece.op == "is_loop" and not part.weighs_mean:
            found.append(
                (part, _Loops(scope.nodes, part.device) if part.pairs.self_pairs else None)
            )
        else:
            raise NoRule
    return found


def _listed_subset(part: Any, mask: Tensor, nodes: int) -> Listed:
    """The same mask gives the same part, so that tensors which it filters go together."""
    return part.kept(
        ("subset", id(mask)), lambda: (Listed(part.edge_index()[:, mask], nodes), mask)
    )[0]


def masked_ends(scope: Scope, ends: Ends, mask: Any, dtype: torch.dtype) -> Tensor:
    selections, parts = _selections(scope, mask), []
    if [own.count for own, _ in selections] != [own.count for own in ends.parts]:
        raise NoRule
    for part, (of_mask, kept) in zip(ends.parts, selections, strict=True):
        _check_same_edges(part, of_mask)
        if isinstance(kept, Tensor):
            parts.append(_listed_subset(part, kept, scope.nodes))
        elif kept is not None:
            parts.append(
                part
                if kept is of_mask
                else Listed(kept.edge_index(), scope.nodes)
                if isinstance(kept, _Loops)
                else kept
            )
    parts = [own for own in parts if own.count]
    if not parts:
        return torch.empty(2, 0, dtype=dtype, device=scope.device)
    return lazy_edge_index(scope, Ends(parts, ends.order), dtype)


def _check_same_edges(part: Part, of_mask: Part) -> None:
    if part is not of_mask and isinstance(part, Edges) and isinstance(of_mask, Edges):
        raise NoRule


def masked_rows(scope: Scope, tensor: LazyTensor, mask: LazyTensor) -> Tensor:
    selections, pieces = _selections(scope, mask), list[Expr]()
    given = split_like(pieces_of(scope, tensor), [own.count for own, _ in selections])
    with without_autocast(scope.device):
        for piece, (of_mask, kept) in zip(given, selections, strict=True):
            _check_same_edges(piece.part, of_mask)
            piece = piece if torch.is_grad_enabled() else detached(piece)
            if kept is of_mask:
                pieces.append(piece)
            elif isinstance(kept, Tensor) and isinstance(piece, Index):
                pieces.append(_moved(piece, _listed_subset(piece.part, kept, scope.nodes)))
            elif isinstance(kept, (Tensor, _Loops)):
                rows = evaluate(piece)[kept] if isinstance(kept, Tensor) else _at_loops(piece, kept)
                pieces.append(Data(Part(len(rows), scope.device), rows))
            elif kept is not None:
                pieces.append(_moved(piece, kept))
        pieces = [own for own in pieces if own.part.count]
        if any(
            isinstance(own.part, AllPairs) or scope.counts_pairs(own.part.count) for own in pieces
        ):
            return lazy_rows(scope, pieces)
        nothing = torch.empty(0, *given[0].tail, dtype=given[0].dtype, device=scope.device)
        return torch.cat([nothing, *map(evaluate, pieces)])


def _check_row_wise(expr: Any) -> None:
    if isinstance(expr, Expr) and expr.has_data:
        raise NoRule


def _moved(expr: Any, part: Edges) -> Any:
    """Restricts an expression to some of its edges."""
    _check_row_wise(expr)
    if isinstance(expr, Index):
        return Index(part, expr.end, expr.dtype, expr.tail)
    if isinstance(expr, Gather):
        return Gather(part, part.snapshot(expr.tensor, expr.end), expr.end)
    if isinstance(expr, Apply):
        operands = [_moved(own, part) for own in expr.operands]
        return Apply(expr.op.replace("softmax", "view"), expr.call, operands, expr.option)
    return Constant(part, expr.tensor) if isinstance(expr, Constant) else expr


def _at_loops(expr: Expr, loops: _Loops) -> Tensor:
    _check_row_wise(expr)

    def rows_of(own: Any) -> Tensor | None:
        if isinstance(own, Index):
            return own.spread(loops.edge_index()[0])
        if isinstance(own, Constant):
            return own.tensor.expand(loops.count, *own.tail)
        return own.tensor if isinstance(own, Gather) else leaf_rows(own, lambda tensor: tensor)

    return compute(expr, rows_of)
