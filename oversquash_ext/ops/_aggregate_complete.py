"""The registered op `aggregate_complete`: for each node, a reduction over its own graph."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _library, _native
from oversquash_ext.graph._csr import Segments
from oversquash_ext.ops._rows import dense_rows
from oversquash_ext.reference import accumulator


def aggregate_complete(x: Tensor, graphs: Segments, reduce: str, self_pairs: bool) -> Tensor:
    return _op(x, reduce, self_pairs, *graphs)


def _kernel(
    x: Tensor, reduce: str, self_pairs: bool, ptr: Tensor, perm: Tensor, batch: Tensor
) -> Tensor:
    out, by_graph, by_node = x.new_empty(x.shape), (ptr, perm, None), (None, batch, None)
    _native.binary.aggregate_complete(out, dense_rows(x), by_graph, by_node, reduce, self_pairs)
    return out


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.reduce, ctx.self_pairs, *graphs = inputs
    ctx.save_for_backward(*graphs, *((x, output) if ctx.reduce in ("max", "min") else ()))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    graphs, no_grads = Segments(*saved[:3]), (None,) * 5
    if ctx.reduce in ("sum", "mean"):  # Both are symmetric maps.
        return aggregate_complete(grad, graphs, ctx.reduce, ctx.self_pairs), *no_grads

    def share(given: Tensor, takers: Tensor) -> Tensor:
        """Each node divides what it is given among those of its sources that are takers."""
        marks = takers.to(accumulator(grad.dtype))
        counts = aggregate_complete(marks, graphs, "sum", ctx.self_pairs).clamp_min_(1)
        return aggregate_complete(given / counts, graphs, "sum", ctx.self_pairs).where(takers, 0)

    x, out = (tensor.detach() for tensor in saved[3:])
    if ctx.self_pairs:
        grad_x = share(grad, x == out)
    else:
        # In one graph and channel the outputs take at most two values: the extreme, and the
        # runner-up for a node that holds the extreme alone.
        highest, lowest = (aggregate_complete(out, graphs, end, True) for end in ("max", "min"))
        at_highest = out == highest
        grad_x = share(torch.where(at_highest, grad, 0), x == highest)
        grad_x = grad_x + share(torch.where(at_highest, 0, grad), x == lowest)
    return grad_x.to(grad.dtype), *no_grads


_op = _library.define_differentiable(
    "aggregate_complete(Tensor x, str reduce, bool self_pairs, "
    "Tensor ptr, Tensor perm, Tensor batch) -> Tensor",
    _kernel,
    _fake,
    _save,
    _backward,
    by_channel=("x",),
)
