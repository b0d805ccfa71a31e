"""Reduces a per-edge tensor: each of its parts apart, and then merged."""

from collections.abc import Sequence
from functools import reduce as fold
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.algebra import factors_of
from oversquash_ext._convert.lazy_edges.expression import Apply, Expr, Index, NoRule
from oversquash_ext._convert.lazy_edges.lowering import Lowering
from oversquash_ext._convert.lazy_edges.methods import Method
from oversquash_ext._convert.lazy_edges.parts import AllPairs, Edges
from oversquash_ext._layers.neighbours import per_row

# A per-edge tensor: an expression for each part of its edges.
Pieces = Sequence[Expr]


class Targets:
    """The nodes at one end of some parts, into which reductions go. Autocast must be off."""

    def __init__(self, parts: Sequence[Edges], end: int, log: set[Method]) -> None:
        self.parts, self.end, self.log = parts, end, log
        self.size: int = parts[0].sizes[end]

    def lowerings(self, dtype: torch.dtype) -> list[Lowering]:
        return [Lowering(part, self.end, dtype, self.log) for part in self.parts]

    @property
    def is_weighted(self) -> bool:
        return any(isinstance(part, AllPairs) and part.weighs_mean for part in self.parts)

    def total_weights(self) -> Tensor:
        return fold(
            torch.add, (_weighted(part.degrees(self.end), part, self.end) for part in self.parts)
        )

    def sum(self, pieces: Pieces, weighted: bool = True) -> Tensor:
        return fold(torch.add, self.sums_by_part(pieces, weighted))

    def sums_by_part(self, pieces: Pieces, weighted: bool = True) -> list[Tensor]:
        sums = []
        for lowering, expr in zip(self.lowerings(pieces[0].dtype), pieces, strict=True):
            out = lowering.sum(factors_of(expr), len(expr.tail))
            sums.append(_weighted(out, lowering.part, self.end) if weighted else out)
        return [own.expand(self.size, *pieces[0].tail) for own in sums]

    def extreme(self, pieces: Pieces, reduce: str, initial: Tensor | None = None) -> Tensor:
        """`initial` joins as one more edge of each node. A node without any gets a finite value."""
        shape = self.size, *pieces[0].tail
        given = list(zip(self.lowerings(pieces[0].dtype), pieces, strict=True))
        outs = [lowering.extreme(expr, reduce).expand(shape) for lowering, expr in given]
        if len(outs) == 1 and initial is None:
            return outs[0]
        has_edges = [per_row(part.degrees(self.end) > 0, outs[0]) for part in self.parts]
        if initial is not None:
            outs.append(initial.to(outs[0].dtype))
            has_edges.append(torch.ones_like(has_edges[0]))
        stacked, is_given = torch.stack(outs), torch.stack(has_edges)
        worst = -torch.inf if reduce == "max" else torch.inf
        best = getattr(stacked.detach().where(is_given, worst), f"a{reduce}")(0)
        best = best.where(is_given.any(0), 0)
        if not stacked.requires_grad:
            return best
        with torch.no_grad():  # All the edges that attain it share the gradient equally.
            shares = (is_given & (stacked == best)).to(best.dtype)
            if not best.is_cpu or (shares.sum(0) > 1).any():
                for share, (lowering, expr) in zip(shares, given, strict=False):
                    share *= lowering.extreme(expr, reduce, True)
            shares /= shares.sum(0).clamp(min=1)
        return best + (shares * (stacked - stacked.detach()).nan_to_num(0)).sum(0)


def check_fits_floats(pieces: Pieces) -> None:
    """Other types are reduced as float64, which holds no large integer and no complex number."""
    for expr in pieces:
        if expr.dtype.is_complex or (expr.dtype == torch.int64 and not _is_small(expr)):
            raise NoRule


def _is_small(expr: Any) -> bool:
    if isinstance(expr, Apply):
        return all(isinstance(own, Expr) and own.dtype == torch.bool for own in expr.operands)
    return isinstance(expr, Index) or bool(expr.tensor.double().abs().max() < 2**22)


def _weighted(sums: Tensor, part: Edges, end: int) -> Tensor:
    if not (isinstance(part, AllPairs) and part.weighs_mean):
        return sums
    sizes = per_row(part.graph_sizes(end), sums)
    return (sums if sums.is_floating_point() else sums.double()) / sizes
