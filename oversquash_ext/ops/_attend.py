"""The registered ops `attend` and `attend_backward`, which serve every score and kind of graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from oversquash_ext import _library, _native, reference
from oversquash_ext._library import Grads, Needs, plain
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.ops import _attend_kernels as kernels
from oversquash_ext.ops._rows import as_dtype
from oversquash_ext.reference import Settings, accumulator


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
    """Computes any attention, and trusts its arguments. The result may be changed in place.

    See `reference.Settings` for `score` and `loops`.
    """
    over = "edges" if isinstance(graph, Adjacency) else "pairs" if graph.self_pairs else "others"
    settings = Settings(score, over, float(scale), float(slope), float(dropout), loops)
    dtype, width = accumulator(value.dtype), value.shape[2]
    if score == "gat":
        query, key = as_dtype(query, dtype), as_dtype(key, dtype)
    weight = None if weight is None else as_dtype(weight, dtype)
    bias = None if bias is None else as_dtype(bias, dtype)
    seed = None
    if dropout > 0:
        seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=value.device)

    listed = graph._csr if isinstance(graph, Adjacency) else graph._graphs
    if _native.needs_reference(value.device):
        return reference.attention(query, key, value, weight, bias, seed, settings, listed)

    padding = -width % _native.HEAD_MULTIPLE
    if padding > 0:
        value = pad(value, (0, padding))
        weight = None if weight is None else pad(weight, (0, padding))
        if score != "gat":
            query, key = pad(query, (0, padding)), pad(key, (0, padding))
    extents = None if isinstance(graph, Adjacency) else graph._extents
    out, _, _ = _forward_op(query, key, value, weight, bias, seed, settings, listed, extents)
    return out[:, :, :width].contiguous() if padding > 0 else out


def _save(results: tuple[Tensor, Tensor, Tensor], *args: object) -> tuple[object, ...]:
    out, stats, events = results
    kept, is_changed = _library.keep(out)
    return kernels.Results(kept, stats, events), is_changed, *args


def _gradients(
    grad: Tensor, needs: Needs, results: kernels.Results, is_changed: Callable[[], bool], *args: Any
) -> Grads:
    if is_changed():
        results = results._replace(out=_forward_op(*args)[0].detach())
    _, _, _, needs_weight, needs_bias, *_ = needs
    *grad_heads, grad_weight, grad_bias = _backward_op(grad, results, needs_bias, *args)
    return *grad_heads, grad_weight if needs_weight else None, grad_bias if needs_bias else None


def _jvp(tangents: Grads, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Grads:
    *options, graph, _extents = others
    blocks = reference.blocks(graph, value.size(1) * value.size(2))
    args = query, key, value, *options, graph
    return *plain.jvp_by_blocks(reference.attention, blocks, tangents[:-1], *args), None, None


def _plain_backward(grad: Tensor, results: kernels.Results, needs_bias: bool, *args: Any) -> Grads:
    """`attend_backward` by the reference, which finds the `results` again from the inputs."""
    query, key, value, weight, *others, _extents = args
    needs = True, True, True, weight is not None, needs_bias
    return plain.gradients(reference.attention, grad, needs, query, key, value, weight, *others)


_forward_op = _library.define_differentiable(
    "attend", kernels.forward, kernels.empty_results, _gradients, _jvp, save=_save, has_aux=True
)
_backward_op = _library.define_differentiable(
    "attend_backward",
    kernels.backward,
    kernels.empty_grads,
    partial(plain.vjp, _plain_backward),
    partial(plain.jvp, _plain_backward),
)
