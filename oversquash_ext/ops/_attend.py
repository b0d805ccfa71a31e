"""The registered ops `attend` and `attend_backward`, which serve every score and kind of graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _library, _native, reference
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._csr import CsrCsc, Segments
from oversquash_ext.ops import _attend_kernels as kernels
from oversquash_ext.ops._rows import as_dtype
from oversquash_ext.reference import Settings, accumulator

_SHARED_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? weight, Tensor? bias, Tensor? seed, "
    "str score, str over, float scale, float slope, float dropout, SymInt loops, "
    "Tensor graph0, Tensor graph1, Tensor graph2, Tensor graph3, Tensor? graph4, Tensor? graph5"
)
# For the seed, the settings and the graph.
_NO_OTHER_GRADS = (None,) * 13


def attend(
    score: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Adjacency | Complete,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    slope: float = 0.0,
    dropout: float = 0.0,
    loops: int = 0,
) -> Tensor:
    """Trusts its arguments. See `reference.Settings` for `score` and `loops`."""
    over = "edges" if isinstance(graph, Adjacency) else "pairs" if graph.self_pairs else "others"
    settings = Settings(score, over, float(scale), float(slope), float(dropout), loops)
    dtype, width = accumulator(value.dtype), value.size(2)
    if score == "gat":
        query, key = as_dtype(query, dtype), as_dtype(key, dtype)
    weight, bias = (None if part is None else as_dtype(part, dtype) for part in (weight, bias))
    seed = None
    if dropout > 0:
        seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=value.device)

    if _native.needs_reference(value.device):
        listed = graph._csr if isinstance(graph, Adjacency) else graph._graphs
        return reference.attention(query, key, value, weight, bias, seed, settings, listed)

    padding = -width % _native.HEAD_MULTIPLE
    if padding > 0:
        value = _pad(value, padding)
        weight = None if weight is None else _pad(weight, padding)
        if score != "gat":
            query, key = _pad(query, padding), _pad(key, padding)
    if isinstance(graph, Adjacency):
        arrays: Sequence[Tensor | None] = graph._csr
    else:
        arrays = *graph._graphs, graph._extents, None, None
    out = _attend_op(query, key, value, weight, bias, seed, *settings, *arrays)[0]
    return out[:, :, :width].contiguous() if padding > 0 else out


def _pad(x: Tensor, channels: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, channels))


def _split(shared: Sequence[Any]) -> tuple[Sequence[Any], Settings, Sequence[Any]]:
    return shared[:6], Settings(*shared[6:12]), shared[12:]


def _save(ctx: Any, own: Sequence[Tensor], shared: Sequence[Any]) -> None:
    inputs, ctx.settings, arrays = _split(shared)
    ctx.save_for_backward(*own, *inputs, *arrays)
    ctx.set_materialize_grads(False)


def _attend_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, output, inputs)


def _attend_backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5 + _NO_OTHER_GRADS
    out, stats, events, *saved = ctx.saved_tensors
    needed = ctx.needs_input_grad
    grads = _backward_op(
        grad, out.detach(), stats, events, needed[4], *saved[:6], *ctx.settings, *saved[6:]
    )
    return *(grads[i] if needed[i] else None for i in range(5)), *_NO_OTHER_GRADS


def _backward(
    grad: Tensor, out: Tensor, stats: Tensor, events: Tensor, wants_bias: bool, *shared: Any
) -> tuple[Tensor, ...]:
    return tuple(kernels.backward(grad, (out, stats, events), *_split(shared), wants_bias))


def _second_derivatives(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    """Through the reference, which finds `out` and `stats` again from the inputs."""
    grad, *saved = ctx.saved_tensors
    seed, arrays = saved[5], saved[6:]
    graph = CsrCsc(*arrays) if ctx.settings.over == "edges" else Segments(*arrays[:3])
    plain = partial(reference.attention, seed=seed, settings=ctx.settings, graph=graph)
    used = upstream if ctx.wants_bias else upstream[:4]
    of_grad, *of_inputs = _library.second_derivatives(plain, saved[:5], grad, used)
    return of_grad, None, None, None, None, *of_inputs, *_NO_OTHER_GRADS


def _backward_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.wants_bias = inputs[4]
    _save(ctx, inputs[:1], inputs[5:])


_attend_op = _library.define_differentiable(
    f"attend({_SHARED_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    lambda *shared: kernels.forward(*_split(shared)),
    lambda *shared: kernels.empty_results(*_split(shared)[:2]),
    _attend_save,
    _attend_backward,
)
_backward_op = _library.define_differentiable(
    "attend_backward(Tensor grad, Tensor out, Tensor stats, Tensor events, bool wants_bias, "
    f"{_SHARED_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    lambda *args: tuple(kernels.empty_grads(args[5:], args[4])),
    _backward_save,
    _second_derivatives,
)
