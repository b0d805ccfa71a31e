"""The registered op `gated_sum`: Σⱼ sigmoid(ownᵢ + farⱼ) valueⱼ over all pairs.

With `by_slope`, the sigmoid's derivative stands in its place, and first derivatives need no more.
Both are sums that `film_sum` takes going backward, so the op has no kernel of its own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _library, _native, reference
from oversquash_ext.graph import Complete
from oversquash_ext.graph._csr import Segments
from oversquash_ext.ops._rows import as_dtype, dense_rows


def gated_sum(own: Tensor, far: Tensor, value: Tensor, graph: Complete) -> Tensor:
    """Trusts that each is [nodes, C]. The result has the accumulator type of `value`."""
    dtype = reference.accumulator(value.dtype)
    own, far, value = (as_dtype(rows, dtype) for rows in (own, far, value))
    if _native.needs_reference(value.device):
        return reference.gated_sum(own, far, value, False, graph.self_pairs, graph._graphs)
    return _op(own, far, value, False, graph.self_pairs, *graph._graphs)


def _kernel(
    own: Tensor, far: Tensor, value: Tensor, by_slope: bool, self_pairs: bool, *graphs: Tensor
) -> Tensor:
    out, ones = _fake(own), far.new_ones(1, far.size(-1)).expand_as(far)
    own, far, value = map(dense_rows, (own, far, value))
    integral = "sigmoid" if by_slope else "softplus"
    perm, batch = (graphs[0], graphs[1], None), (None, graphs[2], None)
    _native.binary.film_sum(
        out, None, own, ones, far, value, True, integral, 0.0, perm, batch, self_pairs
    )
    return out


def _fake(own: Tensor, *_: Any) -> Tensor:
    return own.new_empty(own.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.by_slope, ctx.self_pairs = inputs[3:5]
    ctx.save_for_backward(*inputs[:3], *inputs[5:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    own, far, value, *graphs = ctx.saved_tensors
    if ctx.by_slope:
        plain = partial(
            reference.gated_sum, by_slope=True, self_pairs=ctx.self_pairs, graphs=Segments(*graphs)
        )
        return *torch.func.vjp(plain, own, far, value)[1](grad), *[None] * 5
    over = ctx.self_pairs, *graphs
    of_own = grad * _op(own, far, value, True, *over)
    of_far = value * _op(far, own, grad, True, *over)
    return of_own, of_far, _op(far, own, grad, False, *over), *[None] * 5


_op = _library.define_differentiable(
    "gated_sum(Tensor own, Tensor far, Tensor value, bool by_slope, bool self_pairs, "
    "Tensor ptr, Tensor perm, Tensor batch) -> Tensor",
    _kernel,
    _fake,
    _save,
    _backward,
    by_channel=("own", "far", "value"),
)
