"""The registered op `attend_second_order`.

An attention f has the backward pass B(grad, x), the gradient of grad · f(x). This op gives the
derivatives of f and of B along a direction u. As the Hessian is symmetric, those are also the
gradients of u · B with respect to `grad` and x. So one op serves reverse and forward mode.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext._library import Grads, Needs, plain
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.ops._rows import as_dtype
from oversquash_ext.ops._second_order import blocks, scores
from oversquash_ext.reference import Settings, accumulator
from oversquash_ext.reference._dropout import keeps


class Inputs(NamedTuple):
    """What an attention can be differentiated by, or a direction in which they change."""

    query: Any
    key: Any
    value: Any
    weight: Any = None
    pos: Any = None
    spline: Any = None


class Setup(NamedTuple):
    """The rest of an attention's arguments. Only a spline has a `density`."""

    seed: Tensor | None
    settings: Settings
    density: float
    graph: PairEnds
    extents: Tensor


def second_order(
    grad: Tensor, grad_lse: Tensor | None, inputs: Inputs, direction: Inputs, setup: Setup
) -> tuple[Tensor, Tensor, Inputs]:
    """The derivatives along `direction` of the output, of the lse, and of each input's gradient.

    None stands for zeros in the direction, and for an absent input elsewhere.
    """
    steps = (None if x is None else step for x, step in zip(inputs, direction, strict=True))
    args: tuple[Any, ...] = grad, grad_lse, *inputs, *steps, *setup
    d_out, d_lse, *found = _op(*args)
    present = (None if x is None else part for x, part in zip(inputs, found, strict=True))
    return d_out, d_lse, Inputs(*present)


def _kernel(
    grad: Tensor,
    grad_lse: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    pos: Tensor | None,
    spline: Tensor | None,
    d_query: Tensor | None,
    d_key: Tensor | None,
    d_value: Tensor | None,
    d_weight: Tensor | None,
    d_pos: Tensor | None,
    d_spline: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    density: float,
    graph: PairEnds,
    extents: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = Inputs(query, key, value, weight, pos, spline)
    direction = Inputs(d_query, d_key, d_value, d_weight, d_pos, d_spline)
    args = grad, grad_lse, *inputs, *direction, seed, settings, density, graph, extents
    results = _empty_results(*args)
    sums = [torch.zeros_like(part, dtype=accumulator(value.dtype)) for part in results]
    problem = _Problem(*args)
    for block in problem.plan():
        for place, nodes, term in problem.terms(block):
            sums[place].add_(term) if nodes is None else sums[place].index_add_(0, nodes, term)
    return tuple(as_dtype(a, b.dtype) for a, b in zip(sums, results, strict=True))  # type: ignore


def _empty_results(grad: Tensor, grad_lse: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    return (
        grad.new_empty(grad.shape),
        grad.new_empty(grad.shape[:2], dtype=accumulator(grad.dtype)),
        *(grad.new_empty(0) if x is None else x.new_empty(x.shape) for x in args[:6]),
    )


def _one_block(*args: Any, block: blocks.Block) -> tuple[Tensor, ...]:
    """One block's part of the results, with nothing changed in place, for higher derivatives."""
    problem, results = _Problem(*args), _empty_results(*args)
    sums = [torch.zeros_like(part, dtype=problem.dtype) for part in results]
    for place, nodes, term in problem.terms(block):
        sums[place] = sums[place] + term if nodes is None else sums[place].index_add(0, nodes, term)
    return tuple(as_dtype(a, b.dtype) for a, b in zip(sums, results, strict=True))


_OUT, _LSE, _QUERY, _KEY, _VALUE, _WEIGHT, _POS, _SPLINE = range(8)
# The place of a result, the nodes whose rows a term adds to (None for a parameter), and the term.
_Term = tuple[int, Tensor | None, Tensor]


class _Problem:
    def __init__(self, grad: Tensor, grad_lse: Tensor | None, *args: Any) -> None:
        self.grad, self.grad_lse, self.dtype = grad, grad_lse, accumulator(grad.dtype)
        self.x, self.d_x, self.setup = Inputs(*args[:6]), Inputs(*args[6:12]), Setup(*args[12:])
        self.spans = blocks.spans_by_size(self.setup.graph, self.setup.extents)

    def plan(self) -> list[blocks.Block]:
        _, heads, width = self.grad.shape
        # A spline takes about twice as many arrays.
        per_head = width if self.x.weight is not None else 1 if self.x.spline is None else 2
        return blocks.plan(self.setup.graph, self.setup.extents, heads * per_head, heads * width)

    def terms(self, block: blocks.Block) -> list[_Term]:
        _, settings, _, graph, _ = self.setup
        nodes = blocks.nodes_of(block, self.spans, graph, settings.over == "pairs")
        with torch.autocast(self.grad.device.type, enabled=False):
            terms = self._terms(*nodes)
        return [
            (place, None, term) if own is None else self._as_rows(place, own, term)
            for place, own, term in terms
        ]

    def _as_rows(self, place: int, nodes: Tensor, term: Tensor) -> _Term:
        rows = term.transpose(1, 2).flatten(0, 1)
        has_channels = place == _OUT or (place != _LSE and self.x[place - _QUERY].dim() == 3)
        return place, nodes.flatten(), rows if has_channels else rows.squeeze(2)

    def _rows(self, x: Tensor, nodes: Tensor) -> Tensor:
        """Takes [N, H] or [N, H, C] to [graphs, H, nodes, C]."""
        rows = x.index_select(0, nodes.flatten()).unflatten(0, nodes.shape)
        rows = rows if x.dim() == 3 else rows.unsqueeze(3)
        return as_dtype(rows, self.dtype).transpose(1, 2).contiguous()

    def _both(self, name: str, nodes: Tensor) -> tuple[Tensor, Tensor]:
        rows, step = self._rows(getattr(self.x, name), nodes), getattr(self.d_x, name)
        return rows, torch.zeros_like(rows) if step is None else self._rows(step, nodes)

    def _ends(
        self, at_targets: str, targets: Tensor, at_sources: str, sources: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        own, d_own = self._both(at_targets, targets)
        other, d_other = self._both(at_sources, sources)
        return own, other, d_own, d_other

    def _scores(self, targets: Tensor, sources: Tensor) -> scores.Scores:
        settings, weight, d_weight = self.setup.settings, self.x.weight, self.d_x.weight
        query, key, d_query, d_key = self._ends("query", targets, "key", sources)
        if settings.score == "dot":
            return scores.dot(query, key, d_query, d_key, settings.scale)
        options = settings.scale, settings.slope
        if settings.score == "gat":
            return scores.gat(query, key, d_query, d_key, *options)
        d_weight = torch.zeros_like(weight) if d_weight is None else d_weight
        return scores.gatv2(query, key, d_query, d_key, weight, d_weight, *options)

    def _keep(self, seed: Tensor, targets: Tensor, sources: Tensor) -> Tensor:
        rate, heads = self.setup.settings.dropout, self.grad.size(1)
        target, source = torch.broadcast_tensors(targets.unsqueeze(2), sources.unsqueeze(1))
        kept = keeps(seed, target.flatten(), source.flatten(), heads, rate)
        kept = kept.unflatten(0, target.shape).movedim(3, 1).contiguous()
        return kept.to(self.dtype) * (1 / (1 - rate) if rate < 1 else 0)

    def _terms(self, targets: Tensor, sources: Tensor, absent: Tensor | None) -> list[_Term]:
        """The names are those of csrc/common/softmax.h, and `d_x` is the derivative of `x`."""
        score, d_score, pull = self._scores(targets, sources)
        if self.x.spline is not None:
            first = self.x.pos.size(0) - self.grad.size(0)  # The targets are its last rows.
            placed = targets + first if first else targets
            ends = self._ends("pos", placed, "pos", sources)
            bias = scores.radial(*ends, self.x.spline, self.d_x.spline, self.setup.density)
            score, d_score = score + bias.values, d_score + bias.d_values
        prob = _softmax(score, absent, self.setup.settings.score == "gat")
        d_lse = (prob * d_score).sum(3, True)
        d_log_prob = d_score - d_lse
        del score, d_score

        grad, (value, d_value) = self._rows(self.grad, targets), self._both("value", sources)
        grad_prob, d_grad_prob, kept = grad @ value.mT, grad @ d_value.mT, prob
        if self.setup.seed is not None:
            keep = self._keep(self.setup.seed, targets, sources)
            grad_prob, d_grad_prob, kept = grad_prob * keep, d_grad_prob * keep, prob * keep
        d_kept = kept * d_log_prob
        terms: list[_Term] = [
            (_OUT, targets, d_kept @ value + kept @ d_value),
            (_LSE, targets, d_lse),
            (_VALUE, sources, (grad.mT @ d_kept).mT),
        ]
        del kept, d_kept

        delta = (prob * grad_prob).sum(3, True)
        if self.grad_lse is not None:
            delta = delta - self._rows(self.grad_lse, targets)
        grad_prob = grad_prob - delta
        d_grad_score = d_grad_prob.addcmul(d_log_prob, grad_prob) * prob
        d_grad_score = d_grad_score.addcmul(prob, -d_grad_score.sum(3, True))
        grad_score = prob * grad_prob
        del prob, grad_prob, d_grad_prob, d_log_prob

        by_target, by_source, by_weight = pull(grad_score, d_grad_score)
        terms += (_QUERY, targets, by_target), (_KEY, sources, by_source)
        if by_weight is not None:
            terms.append((_WEIGHT, None, by_weight))
        if self.x.spline is not None:
            by_target, by_source, by_spline = bias.pull(grad_score, d_grad_score)
            assert by_spline is not None
            terms += (_POS, placed, by_target), (_POS, sources, by_source)
            terms.append((_SPLINE, None, by_spline))
        return terms


def _softmax(score: Tensor, absent: Tensor | None, may_mask: bool) -> Tensor:
    """Gives zeros to a target without sources. Given `may_mask`, the scores can hide them too."""
    if absent is not None:
        score = score.masked_fill(absent, -torch.inf)
    elif not may_mask:
        return score.softmax(3)
    has_sources = score.detach().amax(3, True) != -torch.inf
    return score.clamp(min=torch.finfo(score.dtype).min).softmax(3) * has_sources


def _gradients(grads: Grads, needs: Needs, *args: Any) -> Grads:
    return plain.vjp_by_blocks(_one_block, _Problem(*args).plan(), grads, needs, *args)


def _jvp(tangents: Grads, *args: Any) -> Grads:
    return plain.jvp_by_blocks(_one_block, _Problem(*args).plan(), tangents, *args)


_op = _library.define_differentiable(
    "attend_second_order", _kernel, _empty_results, _gradients, _jvp
)
