"""The functions of `oversquash_ext.torch_scatter`, whose formulas run here on lazy tensors."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import (
    Expr,
    Gather,
    Index,
    NoRule,
    is_autocasting,
)
from oversquash_ext._convert.lazy_edges.forms import lazy_rows
from oversquash_ext._convert.lazy_edges.lowering import Lowering
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._convert.lazy_edges.reductions import Targets
from oversquash_ext._convert.lazy_edges.scope import Rule, Scope
from oversquash_ext._convert.lazy_edges.softmax import Softmax, Weights
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage, replaced
from oversquash_ext._convert.rules.common import RULES, is_lazy, shape_of
from oversquash_ext._convert.rules.scatter import messages_for, targets_of, with_rows
from oversquash_ext._layers.neighbours import per_row
from oversquash_ext.graph._checks import as_count
from oversquash_ext.graph._csr import Segments
from oversquash_ext.ops._rows import as_dtype
from oversquash_ext.reference._scatter import gradient_only
from oversquash_ext.torch_scatter._entry import torch_scatter
from oversquash_ext.torch_scatter._formulas import Grouping, by_formula
from oversquash_ext.torch_scatter._request import Request


class _LazyGrouping(Grouping):
    """Takes each step with ops of torch that have rules."""

    def __init__(self, scope: Scope, index: Tensor, size: int) -> None:
        self.scope, self.index, self.size = scope, index, size

    def counts(self) -> Tensor:
        return self.sum(torch.ones_like(self.index, dtype=torch.float64))

    def sum(self, x: Tensor) -> Tensor:
        zeros = torch.zeros(self.size, *shape_of(x)[1:], dtype=x.dtype, device=self.scope.device)
        return zeros.index_add_(0, self.index, x)

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.index)

    def highest(self, x: Tensor) -> Tensor:
        targets = targets_of(self.scope, self.index, self.size)
        with torch.no_grad(), without_autocast(self.scope.device):
            top = targets.extreme(messages_for(self.scope, x, targets.parts), "max")
        top = as_dtype(with_rows(top, self.size), x.dtype)
        return top.where(per_row(self.counts() > 0, top), -math.inf)

    def extreme(self, x: Tensor, request: Request, limit: float) -> tuple[Tensor, Tensor, None]:
        targets = targets_of(self.scope, self.index, self.size)
        messages, sign = messages_for(self.scope, x, targets.parts), _sign(request.kind)
        shape = targets.size, *messages[0].tail
        best = torch.zeros(shape, dtype=x.dtype, device=self.scope.device)
        has_winner = torch.zeros_like(best, dtype=torch.bool)
        with without_autocast(self.scope.device):
            for lowering, message in zip(targets.lowerings(x.dtype), messages, strict=True):
                own = _first_extreme(lowering, message, request.kind)
                wins = per_row(lowering.part.degrees(targets.end) > 0, own) & (sign * own > -limit)
                wins &= ~has_winner | (sign * own > sign * best.to(own.dtype))
                best, has_winner = own.where(wins, best), has_winner | wins
        return as_dtype(with_rows(best, self.size), x.dtype), with_rows(has_winner, self.size), None


def _sign(reduce: str) -> int:
    return 1 if reduce == "max" else -1


def _first_extreme(lowering: Lowering, message: Expr, reduce: str) -> Tensor:
    """The first edge that attains it gets the whole gradient. NaN is the worst value."""
    part, worst = lowering.part, -_sign(reduce) * math.inf
    is_far = isinstance(message, Gather) and message.end != lowering.end
    if not (isinstance(message, Gather) and is_far and lowering.is_pairs):
        return lowering.row_by_row(message, partial(_first_of_rows, reduce))
    # No two sources tie in rank, so pooling the ranks leads the gradient to one of them.
    values = message.tensor.double()
    values = values.masked_fill(values.isnan(), worst)
    ordered, order = values.detach().sort(dim=0, descending=reduce == "max", stable=True)
    numbers = per_row(torch.arange(len(values), device=part.device), values).expand_as(order)
    ranks = torch.empty_like(order).scatter_(0, order, numbers)
    marked = Gather(part, ranks + gradient_only(values, ranks >= 0), message.end)
    first = Targets([part], lowering.end, lowering.log).extreme([marked], "min")
    return as_dtype(ordered.gather(0, first.long()) + (first - first.detach()), lowering.dtype)


def _first_of_rows(reduce: str, rows: Tensor, segments: Segments) -> Tensor:
    best, has_winner, _ = Grouping(segments).extreme(rows, Request("scatter", reduce), math.inf)
    return best.where(has_winner, -_sign(reduce) * math.inf)


def _softmax(scope: Scope, scores: Tensor, index: Tensor, size: int) -> Tensor:
    """An expression that an attention kernel may absorb."""
    targets = targets_of(scope, index, size)
    softmax = Softmax(messages_for(scope, scores, targets.parts), targets, 0.0)
    if softmax.is_of_sources:
        return lazy_rows(scope, softmax.weights)
    return lazy_rows(scope, [Weights(softmax, place) for place in range(len(targets.parts))])


def _along_edges(scope: Scope, index: Any, shape: tuple[int, ...]) -> Tensor:
    """Undoes the broadcasting of an index."""
    if not is_lazy(index) or shape_of(index)[:1] != shape[:1] or 0 in shape:
        raise NoRule
    if len(own := shape_of(index)) == 1:
        return index
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own, shape, strict=False)):
        raise NoRule
    pieces: Any = index.form
    if not all(isinstance(piece, Index) for piece in pieces):
        raise NoRule
    return lazy_rows(scope, [Index(piece.part, piece.end, piece.dtype) for piece in pieces])


def torch_scatter_call(
    scope: Scope,
    func: Any,
    family: str,
    kind: str,
    src: Any,
    index: Any,
    dim: int,
    out: Any,
    size: Any,
    option: float,
) -> tuple[Tensor, Any]:
    """Which edge attained an extreme is found only if it is read."""
    request, shape = Request(family, kind, option), shape_of(src)
    is_extreme = kind in ("max", "min")
    if family == "csr" or kind == "mul" or not shape or dim not in (0, -len(shape)):
        raise NoRule
    if (family == "coo" and index.dim() != 1) or index.is_floating_point() or is_lazy(out):
        raise NoRule
    if kind == "gather":
        if out is not None or is_lazy(src):
            raise NoRule
        return src.index_select(0, index), None
    if out is not None and (out.shape[1:] != shape[1:] or out.dtype != src.dtype):
        raise NoRule
    if not scope.has_pairs and kind not in ("sum", "mean", "softmax"):
        raise NoRule  # On listed edges, their kernels are faster than these steps.
    index = _along_edges(scope, index, shape)
    size = len(out) if out is not None else int(index.max()) + 1 if size is None else size
    size = as_count(size, "dim_size")
    if kind == "softmax" and not is_autocasting(scope.device):
        return _softmax(scope, src, index, size), None
    initial = None if out is None else out.clone()
    found, _ = by_formula(request, src, _LazyGrouping(scope, index, size), initial)
    found = found if out is None else out.copy_(found)
    if not is_extreme:
        return found, None
    start = None if initial is None else initial.detach().clone()
    kept = family, kind, src.detach().clone(), index.clone(), 0, start, size, option
    places = Storage(lambda: torch_scatter(*replaced(kept, lambda own: scope.read(own, func)))[1])
    return found, LazyTensor.of(scope, places, None, found.shape, torch.int64)


RULES[torch_scatter] = Rule(torch_scatter_call)
