"""The attention ops under one signature, and a plain answer for each."""

import functools

import torch
from torch.nn.functional import leaky_relu

import oversquash_ext as ox

from support import assert_matches_float64

SCORES = ["gat", "gatv2", "dot"]


def attention(score, *arguments, **keywords):
    return getattr(ox.ops, f"{score}_attention")(*arguments, **keywords)


def make_inputs(score, sources, targets, heads, width, dtype=torch.float64):
    rows = [(sources, heads, width), (targets, heads, width)]
    shapes = {
        "gat": [rows[0], (sources, heads), (targets, heads)],
        "gatv2": [*rows, (heads, width)],
        "dot": [rows[1], rows[0], rows[0]],
    }[score]
    inputs = [torch.randn(shape) for shape in shapes]
    if score == "gatv2":
        inputs[2] /= width**0.5
    return [tensor.to(dtype) for tensor in inputs]


def attention_by_loop(score, a, b, c, edge_index, option=None, bias=0, keep=None, vectors=0):
    """torch.softmax on one target at a time, in 32 bits or more. `option` is the slope or scale."""
    source, target = edge_index
    slope, dtype = 0.2 if option is None else option, a.dtype
    wide = torch.promote_types(dtype, torch.float32)
    values, (a, b, c) = (c if score == "dot" else a).to(wide), (x.to(wide) for x in (a, b, c))
    if score == "gat":
        scores, targets = leaky_relu(b[source] + c[target] + bias, slope), len(c)
    elif score == "gatv2":
        scores, targets = (
            (leaky_relu(a[source] + vectors + b[target], slope) * c).sum(2) + bias,
            len(b),
        )
    else:
        scale = a.size(2) ** -0.5 if option is None else option
        scores, targets = (a[target] * (b[source] + vectors)).sum(2) * scale + bias, len(a)
    order, counts = target.argsort(), target.bincount(minlength=targets).tolist()
    messages = (values[source] + (vectors if score == "dot" else 0))[order]
    scores, target = scores[order], target[order]
    weights = torch.cat([scores[:0], *(row.softmax(0) for row in scores.split(counts))])
    kept = weights if keep is None else weights * keep[order].to(wide)
    messages = kept.unsqueeze(2) * messages
    out = values.new_zeros(targets, *values.shape[1:]).index_add(0, target, messages)
    if dtype == wide:
        return out
    return (out + misreading(out.to(dtype) - out, scores, weights, target)).to(dtype)


def attention_with_vectors(score, edge_index, a, b, c, edge_attr, edge_map=None, **options):
    wide = torch.promote_types(a.dtype, torch.float32)
    if edge_map is None:
        vectors = edge_attr.to(wide)
    elif edge_attr.is_floating_point():
        vectors = (edge_attr.to(wide).unsqueeze(2) * edge_map.to(wide)).sum(1)
    else:
        vectors = edge_map.to(wide)[edge_attr].sum(1)
    vectors = vectors.view(len(vectors), *a.shape[1:])
    return attention_by_loop(score, a, b, c, edge_index, vectors=vectors, **options)


def misreading(error, scores, weights, target):
    """Zeros, whose gradient is what backward gets wrong by reading an output with this `error`.

    Like flash attention, the kernels read theirs after it has been rounded.
    """
    shifts = weights.detach() * (scores - scores.detach())
    log_sums = shifts.new_zeros(error.shape[:2]).index_add(0, target, shifts)
    return -error.detach() * log_sums.unsqueeze(2)


# A score's gradient is a difference of two sums, which round alike only in plain PyTorch.
assert_attention_matches = functools.partial(assert_matches_float64, floor=64, widen=False)
