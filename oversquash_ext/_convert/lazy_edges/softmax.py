"""The softmax over each node's edges, as an expression that an attention kernel may absorb."""

import operator
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.expression import (
    Apply,
    Data,
    Expr,
    Gather,
    NoRule,
    apply,
    itself,
)
from oversquash_ext._convert.lazy_edges.modes import recording, without_autocast
from oversquash_ext._convert.lazy_edges.parts import AllPairs
from oversquash_ext._convert.lazy_edges.reductions import Pieces, Targets
from oversquash_ext.ops import aggregate, scatter
from oversquash_ext.ops._rows import as_dtype


class Softmax:
    """Normalises `scores` over the edges of each target. `epsilon` joins the normaliser."""

    def __init__(self, scores: Pieces, targets: Targets, epsilon: float) -> None:
        if any(own.has_data and isinstance(own.part, AllPairs) for own in scores):
            raise NoRule
        self.scores, self.targets, self.epsilon = scores, targets, epsilon
        for own in scores:
            own.uses += 1
        self.leaves = {key: leaf for own in scores for key, leaf in own.leaves.items()}

    @property
    def is_of_sources(self) -> bool:
        """Whether all targets of a graph give a source the same weight, so no pair is needed."""
        (score, *others), part = self.scores, self.targets.parts[0]
        is_far = isinstance(score, Gather) and score.end != self.targets.end
        is_whole = isinstance(part, AllPairs) and part.has_graph and part.pairs.self_pairs
        return is_far and not others and is_whole

    @cached_property
    def weights(self) -> list[Expr]:
        """Takes a pass for each target's highest score, and one for its normaliser."""
        targets, dtype = self.targets, self.scores[0].dtype

        def at_edges(rows: Tensor) -> list[Gather]:
            rows, end = as_dtype(rows, dtype), targets.end ^ self.is_of_sources
            if self.is_of_sources and (back := targets.parts[0].graph(end)).is_bipartite:  # type: ignore[union-attr]
                rows = aggregate(rows, back, "max")  # The targets of a graph have the same row.
            return [Gather(part, part.snapshot(rows, end), end) for part in targets.parts]

        with without_autocast(targets.parts[0].device), recording(bool(self.leaves)):
            with torch.no_grad():
                highest = at_edges(targets.extreme(self.scores, "max"))
            terms = [
                apply("exp", lambda score, top: (score - top).exp(), *own)
                for own in zip(self.scores, highest, strict=True)
            ]
            sums = at_edges(targets.sum(terms) + self.epsilon)
            return [apply("div", operator.truediv, *own) for own in zip(terms, sums, strict=True)]

    def of_rows(self, rows_of: Callable[[Expr], Tensor]) -> list[Tensor]:
        """The weights of each part, from whole scores."""
        parts, size = self.targets.parts, self.targets.size
        index = torch.cat([part.edge_index()[self.targets.end] for part in parts])
        scores = torch.cat([rows_of(own) for own in self.scores])
        terms = (scores - scatter(scores.detach(), index, 0, None, size, "max")[index]).exp()
        by_part = terms.split([part.count for part in parts])
        sums = self.targets.sum([Data(*own) for own in zip(parts, by_part, strict=True)])
        weights = terms / (as_dtype(sums, terms.dtype) + self.epsilon)[index]
        return list(weights.split([part.count for part in parts]))


class Weights(Apply):
    """One part of a softmax. Its operand is made when something other than a kernel needs it."""

    def __init__(self, softmax: Softmax, place: int) -> None:
        score = softmax.scores[place]
        self.softmax, self.place, self.part = softmax, place, softmax.targets.parts[place]
        self.tail, self.dtype, self.leaves = score.tail, score.dtype, softmax.leaves
        self.width, self.widest, self.depth = score.width, score.widest, score.depth + 3
        self.op, self.function, self.autocast, self.value = "softmax", itself, None, None

    @property
    def operands(self) -> list[Expr]:  # type: ignore[override]
        return [self.softmax.weights[self.place]]
