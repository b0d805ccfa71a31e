"""Recognises a sum of softmax weights times values, which one kernel can compute."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges import methods
from oversquash_ext._convert.lazy_edges.algebra import (
    factors_of,
    is_uniform,
    op_of,
    operand_of,
    product,
    reshaped,
    terms_of,
    uniform_value,
    unshaped,
)
from oversquash_ext._convert.lazy_edges.expression import Data, Expr, Gather
from oversquash_ext._convert.lazy_edges.fusion import evaluate, fits_kernel, message_term
from oversquash_ext._convert.lazy_edges.lowering import Lowering
from oversquash_ext._convert.lazy_edges.reductions import Pieces, Targets
from oversquash_ext._convert.lazy_edges.softmax import Weights
from oversquash_ext._layers.neighbours import per_row, reduce_sources
from oversquash_ext.ops import aggregate_messages
from oversquash_ext.ops._attend import attend, attend_with_lse, merge_attention
from oversquash_ext.ops._rows import as_dtype


class _Attention(NamedTuple):
    """The arguments of `attend` that come before the graph, and those that come after."""

    score: str
    query: Tensor
    key: Tensor
    value: Tensor
    options: dict[str, Any]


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
    on_pairs = [own for own in given if own[0].is_pairs]
    if len(on_pairs) != 1 or on_pairs[0][0].needs_tiles:
        return None
    if (form := _attention_over_pairs(*on_pairs[0], heads)) is None:
        return None
    part, listed = on_pairs[0][0].part, [own for own in given if not own[0].is_pairs]
    end = on_pairs[0][0].end
    on_pairs[0][0].log.add(methods.ATTENTION)
    if not listed:  # All pairs weigh the same, so their weight cancels.
        return attend(*form[:4], part.graph(end), **form.options)
    out, lse = attend_with_lse(*form[:4], part.graph(end), **form.options)
    if part.weighs_mean:
        lse = lse - part.graph_sizes(end).to(lse.dtype).log().unsqueeze(1)
    return merge_attention([(out, lse), *(_listed_state(*own, heads) for own in listed)])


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


def _attention_over_pairs(
    lowering: Lowering, score: Expr, value: Expr, heads: int
) -> _Attention | None:
    """Knows the scores of GAT, of GATv2 and of a Transformer."""
    factors = factors_of(unshaped(score))
    scales = [own for own in factors if isinstance(operand_of(own), (int, float))]
    cores = [unshaped(own) for own in factors if not isinstance(operand_of(own), (int, float))]
    if not isinstance(value, Gather) or value.end == lowering.end or len(cores) != 1:
        return None
    values = as_dtype(value.tensor, lowering.dtype).reshape(-1, heads, value.tail[-1])
    (core,), scale = cores, product(scales) if scales else 1
    if scale == 1 and (found := _leaky_sum(lowering, core)) is not None:
        target, source, slope = found
        query, key = target.reshape(-1, heads), source.reshape(-1, heads)
        return _Attention("gat", query, key, values, {"slope": slope})
    if op_of(core) != "sum" or core.operands[0].width != value.width:
        return None
    terms = core.operands[0]

    def by_head(rows: Tensor) -> Tensor:
        rows = as_dtype(rows, lowering.dtype).expand(-1, *terms.tail)
        return rows.reshape(-1, *values.shape[1:])

    uniform, own, far, others = lowering.sort(factors_of(terms))
    if own and far and not others:
        query, key = by_head(product([*own, *uniform]).tensor), by_head(product(far).tensor)
        return _Attention("dot", query, key, values, {"scale": scale})
    if own or far or len(others) != 1 or operand_of(others[0]).width != value.width:
        return None
    weight, found = uniform_value(product(uniform)), _leaky_sum(lowering, unshaped(others[0]))
    if found is None or not isinstance(weight, Tensor):
        return None
    target, source, slope = found
    options = {"weight": by_head(weight.expand(1, *terms.tail) * scale)[0], "slope": slope}
    query, key = target.reshape(-1, *values.shape[1:]), source.reshape_as(values)
    return _Attention("gatv2", query, key, values, options)


def _leaky_sum(lowering: Lowering, expr: Any) -> tuple[Tensor, Tensor, float] | None:
    """Reads `expr` as LeakyReLU(target + source), and gives the two and the slope."""
    if op_of(expr) != "activation" or expr.option[0] != "leaky_relu":
        return None
    ends = lowering.both_ends(expr.operands[0])
    return None if ends is None else (*ends, expr.option[1])
