"""Reduces a per-edge tensor: each of its parts apart, and then merged."""

from collections.abc import Sequence
from functools import reduce as fold

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.algebra import factors_of
from oversquash_ext._convert.lazy_edges.expression import Expr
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

    def degrees(self) -> Tensor:
        return fold(torch.add, (part.degrees(self.end) for part in self.parts))

    @property
    def is_weighted(self) -> bool:
        return any(isinstance(part, AllPairs) and part.weighs_mean for part in self.parts)

    def total_weights(self) -> Tensor:
        return fold(torch.add, (_weighted(part.degrees(self.end), part) for part in self.parts))

    def sum(self, pieces: Pieces, weighted: bool = True) -> Tensor:
        sums = []
        for lowering, expr in zip(self.lowerings(pieces[0].dtype), pieces, strict=True):
            out = lowering.sum(factors_of(expr), len(expr.tail))
            sums.append(_weighted(out, lowering.part) if weighted else out)
        return fold(torch.add, sums).expand(self.size, *pieces[0].tail)

    def extreme(self, pieces: Pieces, reduce: str) -> Tensor:
        """A node without edges gets any finite value."""
        shape = self.size, *pieces[0].tail
        given = list(zip(self.lowerings(pieces[0].dtype), pieces, strict=True))
        outs = [lowering.extreme(expr, reduce).expand(shape) for lowering, expr in given]
        if len(outs) == 1:
            return outs[0]
        has_edges = torch.stack(
            [per_row(part.degrees(self.end) > 0, outs[0]) for part in self.parts]
        )
        stacked, worst = torch.stack(outs), -torch.inf if reduce == "max" else torch.inf
        best = getattr(stacked.detach().where(has_edges, worst), f"a{reduce}")(0)
        best = best.where(has_edges.any(0), 0)
        if not stacked.requires_grad:
            return best
        with torch.no_grad():  # All the edges that attain it share the gradient equally.
            ties = [lowering.extreme(expr, reduce, True).expand(shape) for lowering, expr in given]
            shares = torch.stack(ties) * (has_edges & (stacked == best))
            shares /= shares.sum(0).clamp(min=1)
        return best + (shares * (stacked - stacked.detach()).nan_to_num(0)).sum(0)


def _weighted(sums: Tensor, part: Edges) -> Tensor:
    if not (isinstance(part, AllPairs) and part.weighs_mean):
        return sums
    return (sums if sums.is_floating_point() else sums.double()) / per_row(part.graph_sizes(), sums)
