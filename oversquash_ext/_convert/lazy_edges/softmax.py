"""The softmax over each node's edges, as an expression that an attention kernel may absorb."""

import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges import methods
from oversquash_ext._convert.lazy_edges.algebra import (
    Divisor,
    factors_of,
    is_uniform,
    op_of,
    product,
    reshaped,
    terms_of,
    uniform_value,
    unshaped,
)
from oversquash_ext._convert.lazy_edges.expression import Apply, Data, Expr, Gather, NoRule, apply
from oversquash_ext._convert.lazy_edges.fusion import evaluate, fits_kernel, message_term
from oversquash_ext._convert.lazy_edges.lowering import Lowering
from oversquash_ext._convert.lazy_edges.modes import recording, without_autocast
from oversquash_ext._convert.lazy_edges.parts import AllPairs
from oversquash_ext._convert.lazy_edges.reductions import Pieces, Targets
from oversquash_ext._layers.neighbours import per_row, reduce_sources
from oversquash_ext.ops import aggregate_messages, scatter
from oversquash_ext.ops._attend import attend, attend_with_lse, merge_attention
from oversquash_ext.ops._rows import as_dtype


class Softmax:
    """Normalises `scores` over the edges of each target. `epsilon` joins the normaliser."""

    def __init__(self, scores: Pieces, targets: Targets, epsilon: float) -> None:
        if any(own.has_data and isinstance(own.part, AllPairs) for own in scores):
            raise NoRule
        self.scores, self.targets, self.epsilon = scores, targets, epsilon
        self.leaves = {key: leaf for own in scores for key, leaf in own.leaves.items()}

    @cached_property
    def weights(self) -> list[Expr]:
        """Takes a pass for each target's highest score, and one for its normaliser."""
        targets, dtype = self.targets, self.scores[0].dtype

        def at_edges(rows: Tensor) -> list[Gather]:
            rows, end = as_dtype(rows, dtype), targets.end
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
        self.op, self.function, self.autocast, self._value = "softmax", _itself, None, None

    @property
    def operands(self) -> list[Expr]:  # type: ignore[override]
        return [self.softmax.weights[self.place]]


def _itself(rows: Tensor) -> Tensor:
    return rows


def attention_sum(messages: Pieces, targets: Targets) -> Tensor | None:
    """Sums softmax weights times values in a kernel, if there is one for them."""
    found = [_split(unshaped(own), targets) for own in messages]
    if any(own is None for own in found):
        return None
    splits: Any = found
    if any(weights.softmax is not splits[0][0].softmax for weights, _, _ in splits):
        return None
    softmax, lowerings = splits[0][0].softmax, targets.lowerings(messages[0].dtype)
    given = list(zip(lowerings, softmax.scores, (value for _, _, value in splits), strict=True))
    if not any(lowering.is_pairs for lowering in lowerings):
        out = _by_channel(*given[0]) if len(given) == 1 and splits[0][1] is None else None
    elif all(heads is not None for _, heads, _ in splits):
        out = _by_head(given, splits[0][1])
    else:
        out = None
    return None if out is None else out.reshape(targets.size, *messages[0].tail)


def _split(message: Expr, targets: Targets) -> tuple[Weights, int | None, Expr] | None:
    """Returns the weights, their heads (None for a weight in each channel), and the values."""
    factors = factors_of(message)
    weighing = [own for own in factors if op_of(unshaped(own)) == "softmax"]
    if len(weighing) != 1 or len(factors) == 1:
        return None
    weights, shape = unshaped(weighing[0]), weighing[0].tail
    own = weights.softmax.targets
    if own.end != targets.end or list(own.parts) != list(targets.parts):
        return None
    value = product([factor for factor in factors if factor is not weighing[0]])
    if not isinstance(value, Expr) or value.tail != message.tail:
        return None
    if shape == message.tail:
        return weights, None, value
    return (weights, weights.width, value) if shape == (*message.tail[:-1], 1) else None


def _by_channel(lowering: Lowering, score: Expr, value: Expr) -> Tensor | None:
    part, end, dtype = lowering.part, lowering.end, lowering.dtype
    if not fits_kernel(part, value.tail, dtype):
        return None
    shifted = [own for own in terms_of(value) if not is_uniform(own)]
    if score is value and len(shifted) == 1 and shifted[0].tail == value.tail:
        # A shift leaves the weights as they are, and they sum to one.
        shift = sum(uniform_value(own) for own in terms_of(value) if is_uniform(own))
        term = message_term(shifted[0], part, end, value.tail, dtype)
        out = aggregate_messages(term, part.graph(end), "softmax").view(-1, *value.tail)
        out = out + shift * per_row(part.degrees(end).clamp(max=1).to(dtype), out)
    else:
        gate, term = (message_term(own, part, end, value.tail, dtype) for own in (score, value))
        out = aggregate_messages(term, part.graph(end), "softmax", gate=gate)
    lowering.log.add(methods.FUSED_MESSAGES)
    return out


def _by_head(given: list[tuple[Lowering, Expr, Expr]], heads: int) -> Tensor | None:
    forms = [_pair_form(*own, heads) for own in given if own[0].is_pairs]
    if len(forms) != 1 or forms[0] is None:
        return None
    (name, *rows, options), states = forms[0], []
    for lowering, score, value in given:
        if not lowering.is_pairs:
            states.append(_listed_state(lowering, score, value, heads))
            continue
        lowering.log.add(methods.ATTENTION)
        part = lowering.part
        if len(given) == 1:  # All pairs weigh the same, so their weight cancels.
            return attend(name, *rows, part.pairs, **options)
        out, lse = attend_with_lse(name, *rows, part.pairs, **options)
        if part.weighs_mean:
            lse = lse - part.graph_sizes().to(lse.dtype).log().unsqueeze(1)
        states.append((out, lse))
    return merge_attention(states)


def _listed_state(
    lowering: Lowering, score: Expr, value: Expr, heads: int
) -> tuple[Tensor, Tensor]:
    part, end = lowering.part, lowering.end
    scores, segments = (
        as_dtype(evaluate(score), lowering.dtype).reshape(-1, heads),
        part.segments(end),
    )
    highest = reduce_sources(scores.detach(), segments, "max")
    highest = highest.where(highest.isfinite(), 0)
    terms = (scores - part.gather(highest, end)).exp()
    sums = reduce_sources(terms, segments, "sum")
    is_empty = sums == 0
    sums = sums.masked_fill(is_empty, 1)
    weights = Data(part, terms.unsqueeze(2))
    out = lowering.sum([weights, *factors_of(reshaped(value, (heads, value.tail[-1])))], 2)
    return out / sums.unsqueeze(2), (highest + sums.log()).masked_fill(is_empty, -torch.inf)


def _pair_form(lowering: Lowering, score: Expr, value: Expr, heads: int) -> tuple[Any, ...] | None:
    """Returns `attend`'s score, query, key, value and options, if they give this attention."""
    if not isinstance(value, Gather) or value.end == lowering.end:
        return None
    values = as_dtype(value.tensor, lowering.dtype).reshape(-1, heads, value.tail[-1])
    factors = factors_of(unshaped(score))
    scales = [
        own
        for own in factors
        if isinstance(own.operand if isinstance(own, Divisor) else own, (int, float))
    ]
    if len(factors) != len(scales) + 1:
        return None
    core = unshaped(next(own for own in factors if not any(own is one for one in scales)))
    scale = product(scales) if scales else 1
    if op_of(core) == "activation" and core.option[0] == "leaky_relu" and scale == 1:
        if (ends := lowering.both_ends(core.operands[0])) is None:
            return None
        return "gat", *(own.reshape(-1, heads) for own in ends), values, {"slope": core.option[1]}
    if op_of(core) != "sum" or not core.option or core.operands[0].width != value.width:
        return None
    inner = core.operands[0]
    by_kind: dict[Any, list[Any]] = {
        "uniform": [],
        "other": [],
        lowering.end: [],
        1 - lowering.end: [],
    }
    for own in factors_of(inner):
        operand = own.operand if isinstance(own, Divisor) else own
        is_gather = isinstance(operand, Gather)
        by_kind["uniform" if is_uniform(operand) else operand.end if is_gather else "other"].append(
            own
        )

    def rows(tensor: Tensor) -> Tensor:
        return (
            as_dtype(tensor, lowering.dtype).expand(-1, *inner.tail).reshape(-1, *values.shape[1:])
        )

    own, far, other, uniform = (
        by_kind[key] for key in (lowering.end, 1 - lowering.end, "other", "uniform")
    )
    if own and far and not other:
        query, key = product([*own, *uniform]), product(far)
        return "dot", rows(query.tensor), rows(key.tensor), values, {"scale": scale}
    activated = unshaped(other[0]) if len(other) == 1 and uniform and not (own or far) else None
    if op_of(activated) != "activation" or activated.option[0] != "leaky_relu":  # type: ignore[union-attr]
        return None
    assert activated is not None
    weight = uniform_value(product(uniform))
    ends = lowering.both_ends(activated.operands[0])
    if ends is None or not isinstance(weight, Tensor) or activated.width != value.width:
        return None
    options = {
        "weight": rows(weight.expand(1, *inner.tail) * scale)[0],
        "slope": activated.option[1],
    }
    return "gatv2", *(own.reshape(values.shape) for own in ends), values, options
