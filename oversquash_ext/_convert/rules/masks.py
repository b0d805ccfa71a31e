"""Masks of the edges. That of the self loops is answered by the graph, and any other in tiles."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges import methods
from oversquash_ext._convert.lazy_edges.expression import (
    Apply,
    Constant,
    Data,
    Expr,
    Gather,
    Index,
    NoRule,
)
from oversquash_ext._convert.lazy_edges.forms import Ends, lazy_edge_index, lazy_rows
from oversquash_ext._convert.lazy_edges.fusion import evaluate
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._convert.lazy_edges.parts import AllPairs, Edges, Listed, Part
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.lazy_edges.tiles import chosen_pairs
from oversquash_ext._convert.rules.common import RULES, is_lazy, pieces_of, rule, split_like

# A part of a mask, and what it selects of that part: None, other edges, or listed ones by a mask.
Selection = tuple[Part, Part | Tensor | None]


def _selections(scope: Scope, mask: Any) -> list[Selection]:
    if not (is_lazy(mask) and scope.has_pairs) or mask.dtype != torch.bool or mask.dim() != 1:
        raise NoRule
    with without_autocast(scope.device):
        return [(own.part, _selected(scope, own)) for own in pieces_of(scope, mask)]


def _selected(scope: Scope, mask: Expr) -> Part | Tensor | None:
    part = mask.part
    if isinstance(mask, Constant):
        return part if mask.tensor.item() else None
    if not isinstance(part, AllPairs):
        return evaluate(mask)
    if mask.op == "is_no_loop":
        return part.without_loops()
    if part.weighs_mean or mask.has_data:
        raise NoRule
    if mask.op == "is_loop":
        return part.loops()

    def check_count(count: int) -> None:
        if count > (scope.max_pairs or 0):
            scope.check_count(count)

    def choose() -> tuple[Listed, Expr]:
        scope.log.add(methods.TILES)  # As a cutoff does, it may keep few pairs.
        return Listed(chosen_pairs(mask, part, check_count), part.sizes), mask

    return part.kept(("subset", id(mask)), choose)[0]


def _subset(part: Any, kept: Part | Tensor) -> Any:
    """The same mask gives the same part, so that the tensors which it filters go together."""
    if not isinstance(kept, Tensor):
        return kept
    return part.kept(
        ("subset", id(kept)), lambda: (Listed(part.edge_index()[:, kept], part.sizes), kept)
    )[0]


def masked_ends(scope: Scope, ends: Ends, mask: Any, dtype: torch.dtype) -> Tensor:
    selections, parts = _selections(scope, mask), []
    if [own.count for own, _ in selections] != [own.count for own in ends.parts]:
        raise NoRule
    for part, (of_mask, kept) in zip(ends.parts, selections, strict=True):
        _check_same_edges(part, of_mask)
        if kept is not None:
            parts.append(part if kept is of_mask else _subset(part, kept))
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
            if kept is of_mask:
                pieces.append(piece)
            elif isinstance(kept, Tensor) and not isinstance(piece, Index):
                rows = evaluate(piece)[kept]
                pieces.append(Data(Part(len(rows), scope.device), rows))
            elif kept is not None and (subset := _subset(piece.part, kept)).count:
                pieces.append(_restricted(piece, subset))
        if any(isinstance(own.part, AllPairs) for own in pieces) or any(
            isinstance(own, Constant) and scope.counts_pairs(own.part.count) for own in pieces
        ):
            return lazy_rows(scope, [own for own in pieces if own.part.count])
        nothing = torch.empty(0, *given[0].tail, dtype=given[0].dtype, device=scope.device)
        return torch.cat([nothing, *map(evaluate, pieces)])


def _restricted(expr: Any, part: Edges) -> Any:
    """Moves an expression to some of its edges."""
    if isinstance(expr, Index):
        return Index(part, expr.end, expr.dtype, expr.tail)
    if isinstance(expr, Gather):
        return Gather(part, part.snapshot(expr.tensor, expr.end), expr.end)
    if isinstance(expr, Apply):
        operands = [_restricted(own, part) for own in expr.operands]
        return Apply("detach" if expr.op == "detach" else "view", expr.call, operands)
    if isinstance(expr, Data):
        raise NoRule
    return Constant(part, expr.tensor) if isinstance(expr, Constant) else expr


@rule("__setitem__")
def assign(scope: Scope, func: Any, tensor: Any, mask: Any, value: Any) -> None:
    """Serves `messages[mask] = number`."""
    is_mask = is_lazy(tensor) and is_lazy(mask) and mask.dtype == torch.bool
    if (
        not is_mask
        or not isinstance(value, (int, float))
        or tensor.shape[: mask.dim()] != mask.shape
    ):
        raise NoRule
    spread = mask.reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim()))
    RULES[Tensor.masked_fill_].run(scope, Tensor.masked_fill_, tensor, spread, value)
