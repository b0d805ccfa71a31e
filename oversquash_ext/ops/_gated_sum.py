"""The registered op `gated_sum`: Σⱼ sigmoid(ownᵢ + farⱼ) valueⱼ over all pairs.

With `by_slope`, the sigmoid's derivative stands in its place, and first derivatives need no more.
Both are sums that `film_sum` takes going backward, so the op has no kernel of its own.
"""

import torch
from torch import Tensor

from oversquash_ext import _library, _native, reference
from oversquash_ext._library import Grads, Needs, plain
from oversquash_ext.graph import Complete
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.ops._rows import as_dtype, dense_rows, empty_like


def gated_sum(own: Tensor, far: Tensor, value: Tensor, graph: Complete) -> Tensor:
    """Sums gated values, in their accumulator's type.

    Trusts that `own` is [targets, C], and that `far` and `value` are [sources, C].
    """
    dtype = reference.accumulator(value.dtype)
    own, far, value = (as_dtype(rows, dtype) for rows in (own, far, value))
    if _native.needs_reference(value.device):
        return reference.gated_sum(own, far, value, False, graph.self_pairs, graph._ends)
    return _op(own, far, value, False, graph.self_pairs, graph._ends)


def _kernel(
    own: Tensor, far: Tensor, value: Tensor, by_slope: bool, self_pairs: bool, graphs: PairEnds
) -> Tensor:
    out, ones = empty_like(own), far.new_ones(1, far.size(-1)).expand_as(far)
    own, far, value = map(dense_rows, (own, far, value))
    integral = "sigmoid" if by_slope else "softplus"
    _native.binary.film_sum(
        out, None, own, ones, far, value, True, integral, 0.0, graphs.reversed(), self_pairs
    )
    return out


def _backward(
    grad: Tensor,
    needs: Needs,
    own: Tensor,
    far: Tensor,
    value: Tensor,
    by_slope: bool,
    self_pairs: bool,
    graphs: PairEnds,
) -> Grads:
    over = self_pairs, graphs
    if by_slope:
        return plain.vjp(reference.gated_sum, grad, needs, own, far, value, True, *over)
    grad_own = grad * _op(own, far, value, True, *over)
    back = self_pairs, graphs.reversed()
    grad_far = value * _op(far, own, grad, True, *back)
    return grad_own, grad_far, _op(far, own, grad, False, *back)


def _jvp(
    tangents: Grads,
    own: Tensor,
    far: Tensor,
    value: Tensor,
    by_slope: bool,
    self_pairs: bool,
    graphs: PairEnds,
) -> Tensor:
    over = self_pairs, graphs
    if by_slope:
        return plain.jvp(reference.gated_sum, tangents, own, far, value, True, *over)[0]
    (tangent_own, tangent_far, tangent_value, *_), out = tangents, torch.zeros_like(own)
    if tangent_own is not None:
        out = out + tangent_own * _op(own, far, value, True, *over)
    if tangent_far is not None:
        out = out + _op(own, far, tangent_far * value, True, *over)
    return out if tangent_value is None else out + _op(own, far, tangent_value, False, *over)


_op = _library.define_differentiable(
    "gated_sum",
    _kernel,
    lambda own, *_: empty_like(own),
    _backward,
    _jvp,
    by_channel=("own", "far", "value"),
)
