"""The attention ops under one signature, and a plain answer for each."""

import torch
from torch.nn.functional import leaky_relu

import oversquash_ext as ox

from support import with_gradients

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


def attention_by_loop(score, a, b, c, edge_index, option=None, bias=0, keep=None):
    """torch.softmax on one target at a time. `option` is the slope or the scale."""
    source, target = edge_index
    slope = 0.2 if option is None else option
    if score == "gat":
        scores, values, targets = leaky_relu(b[source] + c[target] + bias, slope), a, len(c)
    elif score == "gatv2":
        scores = (leaky_relu(a[source] + b[target], slope) * c).sum(2) + bias
        values, targets = a, len(b)
    else:
        scale = a.size(2) ** -0.5 if option is None else option
        scores, values, targets = (a[target] * b[source]).sum(2) * scale + bias, c, len(a)
    order, counts = target.argsort(), target.bincount(minlength=targets).tolist()
    weights = torch.cat([scores[:0], *(row.softmax(0) for row in scores[order].split(counts))])
    if keep is not None:
        weights = weights * keep[order]
    messages = weights.unsqueeze(2) * values[source[order]]
    return values.new_zeros(targets, *values.shape[1:]).index_add(0, target[order], messages)


def assert_attention_matches(ours, exact, inputs, device):
    """Against float64, by a share of each result's largest value."""
    got, upstream = with_gradients(ours, [tensor.to(device) for tensor in inputs])
    wanted, _ = with_gradients(exact, [tensor.double() for tensor in inputs], upstream)
    dtype = inputs[0].dtype
    tolerance = torch.finfo(dtype).eps * (3 if dtype.itemsize == 2 else 60)
    for actual, expected in zip(got, wanted, strict=True):
        assert actual.dtype == dtype
        scale = max(2.0, expected.abs().max().item()) if expected.numel() else 1.0
        torch.testing.assert_close(actual.double().cpu(), expected, rtol=0, atol=tolerance * scale)
