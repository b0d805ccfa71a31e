"""The registered ops `messages` and `messages_backward`. See `reference.messages`.

Their tensors may differ in dtype. The kernels read those of edges × channels as they are, and all
others in the accumulator's type.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _library, _native, reference
from oversquash_ext._library import Grads, Needs, plain
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.ops._arrays import by_source, by_target
from oversquash_ext.ops._rows import as_dtype, dense_rows, empty_like
from oversquash_ext.reference import MessageForm, accumulator, result_type

# The value's source, target, edge and map, then the gate's, then the weight.
Inputs = Sequence[Tensor | None]
_INPUTS, _VALUE_EDGE, _GATE_EDGE = 9, 2, 6
# How many rows of statistics a target keeps for the backward pass. See csrc/common/messages.h.
_FIELDS = {"max": 2, "min": 2, "normalized": 2, "softmax": 3}


def _forward(
    value_source: Tensor | None,
    value_target: Tensor | None,
    value_edge: Tensor | None,
    value_map: Tensor | None,
    gate_source: Tensor | None,
    gate_target: Tensor | None,
    gate_edge: Tensor | None,
    gate_map: Tensor | None,
    weight: Tensor | None,
    form: MessageForm,
    csr: CsrCsc,
) -> tuple[Tensor, Tensor]:
    """Returns the result and the targets' statistics."""
    value = value_source, value_target, value_edge, value_map
    inputs = *value, gate_source, gate_target, gate_edge, gate_map, weight
    dtype, like = result_type(*inputs), _row_like(inputs)
    is_wide = form.reduce == "none" and not form.heads
    out, stats = _allocate(like, dtype if is_wide else accumulator(dtype), form, csr)
    if like.size(1) and csr.sources.size(0):
        _launch(out, stats, _readable(inputs, stats.dtype), (), form, like.size(1), csr)
    else:
        out.zero_()
        stats.zero_()
    return as_dtype(out, dtype), stats


def _backward(
    grad: Tensor,
    stats: Tensor,
    wanted: int,
    value_source: Tensor | None,
    value_target: Tensor | None,
    value_edge: Tensor | None,
    value_map: Tensor | None,
    gate_source: Tensor | None,
    gate_target: Tensor | None,
    gate_edge: Tensor | None,
    gate_map: Tensor | None,
    weight: Tensor | None,
    form: MessageForm,
    csr: CsrCsc,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradient of each input whose bit is set in `wanted`, or else an empty tensor."""
    value = value_source, value_target, value_edge, value_map
    inputs = *value, gate_source, gate_target, gate_edge, gate_map, weight
    rows, width = _readable(inputs, stats.dtype), _row_like(inputs).size(1)
    has_messages = width and csr.sources.size(0)
    grads = [
        None if x is None or not wanted >> place & 1 else empty_like(x)
        for place, x in enumerate(rows)
    ]
    if has_messages:
        if form.reduce != "none" or form.heads:
            grad = as_dtype(grad, stats.dtype)
        by_term = tuple(grads[:4]), tuple(grads[4:8]), grads[8]
        _launch(dense_rows(grad), dense_rows(stats), rows, by_term, form, width, csr)
    return tuple(  # type: ignore[return-value]
        grad.new_empty(0)
        if found is None or x is None
        else as_dtype(found if has_messages else found.zero_(), x.dtype)
        for found, x in zip(grads, inputs, strict=True)
    )


def _row_like(inputs: Inputs) -> Tensor:
    """A matrix that is as wide as a message."""
    source, target, edge, edge_map = inputs[:4]
    return next(x for x in (source, target, edge_map, edge) if x is not None)


def _allocate(
    like: Tensor, dtype: torch.dtype, form: MessageForm, csr: CsrCsc
) -> tuple[Tensor, Tensor]:
    assert csr.target_ptr is not None
    targets, width = csr.target_ptr.size(0) - 1, like.size(1)
    rows = csr.sources.size(0) if form.reduce == "none" else targets
    stats = like.new_empty(targets, _FIELDS.get(form.reduce, 0) * width, dtype=accumulator(dtype))
    return like.new_empty(rows, form.heads or width, dtype=dtype), stats


def _readable(inputs: Inputs, dtype: torch.dtype) -> list[Tensor | None]:
    rows = list(inputs)
    for place, x in enumerate(inputs):
        if x is None:
            continue
        if x.dtype != dtype and x.is_floating_point():
            is_wide = place in (_VALUE_EDGE, _GATE_EDGE) and inputs[place + 1] is None
            x = x if is_wide and dtype == torch.float32 else x.to(dtype)
        rows[place] = dense_rows(x)
    return rows


def _launch(
    out: Tensor,
    stats: Tensor,
    rows: Inputs,
    grads: tuple[Any, ...],
    form: MessageForm,
    width: int,
    csr: CsrCsc,
) -> None:
    assert csr.source_ptr is not None
    value, gate, weight = _term(*rows[:4], form.value_activation, form.value_slope), (), rows[8]
    if form.gate_activation:
        edge = rows[_VALUE_EDGE if form.shares_edge else _GATE_EDGE]
        gate = _term(rows[4], rows[5], edge, rows[7], form.gate_activation, form.gate_slope)
    sizes = form.heads if weight is None else weight.size(1), width, csr.source_ptr.size(0) - 1
    options, arrays = (form.reduce, form.eps, form.shares_edge), (by_target(csr), by_source(csr))
    _native.binary.messages(out, stats, value, gate, weight, grads, *options, *sizes, *arrays)


def _term(*parts: Any) -> Any:
    edge = parts[_VALUE_EDGE]
    return *parts, edge is not None and not edge.is_floating_point()


def _empty_results(*args: Any) -> tuple[Tensor, Tensor]:
    *inputs, form, csr = args
    return _allocate(_row_like(inputs), result_type(*inputs), form, csr)


def _empty_grads(grad: Tensor, stats: Tensor, wanted: int, *args: Any) -> tuple[Tensor, ...]:
    pairs = zip(args, _needs(wanted), strict=False)
    return tuple(empty_like(x) if is_wanted else grad.new_empty(0) for x, is_wanted in pairs)


def _needs(wanted: int) -> list[bool]:
    return [bool(int(wanted) >> place & 1) for place in range(_INPUTS)]


def _gradients(grad: Tensor, needs: Needs, stats: Tensor, *args: Any) -> Grads:
    wanted = sum(1 << place for place in range(_INPUTS) if needs[place])
    found = _backward_op(grad, stats, wanted, *args)
    return [part if is_needed else None for part, is_needed in zip(found, needs, strict=False)]


def _plain_backward(grad: Tensor, stats: Tensor, wanted: int, *args: Any) -> Grads:
    """`messages_backward` by the reference, which finds the statistics again from the inputs."""
    return plain.gradients(reference.messages, grad, _needs(wanted), *args)


messages = _library.define_differentiable(
    "messages",
    _forward,
    _empty_results,
    _gradients,
    lambda *args: (*plain.jvp(reference.messages, *args), None),
    save=lambda results, *args: (results[1], *args),
    has_aux=True,
)
_backward_op = _library.define_differentiable(
    "messages_backward",
    _backward,
    _empty_grads,
    partial(plain.vjp, _plain_backward),
    partial(plain.jvp, _plain_backward),
)
