"""The registered ops that serve every score and kind of graph, and the merging of their results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from oversquash_ext import _library, _native, reference
from oversquash_ext._library import Grads, Needs, plain
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.ops import _attend_kernels as kernels
from oversquash_ext.ops._attend_vectors import attend_vectors
from oversquash_ext.ops._rows import as_dtype
from oversquash_ext.ops._second_order import Inputs, Setup, second_order
from oversquash_ext.reference import Settings, accumulator


def attend(
    score: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Adjacency | Complete,
    **options: Any,
) -> Tensor:
    """Computes any attention, and trusts its arguments. The result may be changed in place.

    The `options` are those of `_prepared`. See `reference.Settings` for `score` and `loops`.
    """
    out, *_ = _prepared(_forward_op, score, query, key, value, graph, **options)()
    return _unpadded(out, value)


def attend_with_lse(
    score: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Adjacency | Complete,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Returns what `attend` does, and log Σⱼ exp(scoreᵢⱼ) as [targets, H] in 32 bits or more.

    That lse ignores dropout, and is minus infinity for a target without sources.
    """
    out, lse, *_ = _prepared(_forward_with_lse_op, score, query, key, value, graph, **options)()
    return _unpadded(out, value), lse


def merge_attention(parts: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Joins results of `attend_with_lse` into that of one softmax over all their sources.

    Adding log w to a part's lse multiplies each of its terms by w.
    """
    outs, lses = zip(*parts, strict=True)
    lse = torch.stack(lses).unsqueeze(3)
    highest = lse.detach().amax(0)
    is_empty = highest.isneginf()
    weights = (lse - highest.masked_fill(is_empty, 0)).exp()
    shares = (weights / (weights.sum(0) + is_empty)).unbind()
    merged = outs[0] * shares[0]
    for out, share in zip(outs[1:], shares[1:], strict=True):
        merged = merged.addcmul(out, share)
    return as_dtype(merged, outs[0].dtype)


def _prepared(
    op: Callable[..., tuple[Tensor, ...]],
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
    edge_attr: Tensor | None = None,
    edge_map: Tensor | None = None,
) -> Callable[[], tuple[Tensor, ...]]:
    """Returns the call of `op`, or of what must stand in for it, on cast and padded inputs.

    `edge_attr` has a row for each edge and loop: [H, C], or with `edge_map` [K, H, C] a vector.
    """
    over = "edges" if isinstance(graph, Adjacency) else "pairs" if graph.self_pairs else "others"
    settings = Settings(score, over, float(scale), float(slope), float(dropout), loops)
    dtype, width = accumulator(value.dtype), value.shape[2]
    if score == "gat":
        query, key = as_dtype(query, dtype), as_dtype(key, dtype)
    weight = None if weight is None else as_dtype(weight, dtype)
    bias = None if bias is None else as_dtype(bias, dtype)
    edge_map = None if edge_map is None else as_dtype(edge_map, dtype)
    if edge_attr is not None and edge_attr.is_floating_point():
        edge_attr = as_dtype(edge_attr, value.dtype if edge_map is None else dtype)
    seed = None
    if dropout > 0:
        seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=value.device)

    listed = graph._csr if isinstance(graph, Adjacency) else graph._ends
    if _native.needs_reference(value.device):
        args = query, key, value, weight, bias, seed, settings, listed
        return partial(reference.attention_with_lse, *args, edge_attr, edge_map)

    padding = -width % _native.HEAD_MULTIPLE
    if padding > 0:
        value = pad(value, (0, padding))
        weight = None if weight is None else pad(weight, (0, padding))
        if score != "gat":
            query, key = pad(query, (0, padding)), pad(key, (0, padding))
        if edge_map is not None:
            edge_map = pad(edge_map, (0, padding))
        elif edge_attr is not None:
            edge_attr = pad(edge_attr, (0, padding))
    inputs = query, key, value, weight, bias, seed, settings
    if edge_attr is not None:
        return partial(attend_vectors, *inputs, cast(CsrCsc, listed), edge_attr, edge_map)
    return partial(op, *inputs, listed, None if isinstance(graph, Adjacency) else graph._extents)


def _unpadded(out: Tensor, value: Tensor) -> Tensor:
    return out if out.size(2) == value.size(2) else out[:, :, : value.size(2)].contiguous()


def _gradients(
    grads: Tensor | Grads,
    needs: Needs,
    results: kernels.Results,
    is_changed: Callable[[], bool],
    *args: Any,
) -> Grads:
    grad, grad_lse = (grads, None) if isinstance(grads, Tensor) else grads[:2]
    if grad is None:
        grad = torch.zeros_like(results.out)
    if is_changed():
        results = results._replace(out=_forward_op(*args)[0].detach())
    _, _, _, needs_weight, needs_bias, *_ = needs
    args = *args, grad_lse
    *grad_heads, grad_weight, grad_bias = _backward_op(grad, results, needs_bias, *args)
    return *grad_heads, grad_weight if needs_weight else None, grad_bias if needs_bias else None


def _tangents(
    function: plain.Plain, tangents: Grads, query: Tensor, key: Tensor, value: Tensor, *others: Any
) -> Grads:
    *options, graph, _extents = others
    blocks = reference.blocks(graph, value.size(1) * value.size(2))
    args = query, key, value, *options, graph
    return plain.jvp_by_blocks(function, blocks, tangents[:-1], *args)


def _jvp(tangents: Grads, *args: Any) -> Grads:
    return *_tangents(reference.attention, tangents, *args), None, None


def _jvp_with_lse(tangents: Grads, *args: Any) -> Grads:
    _, stats, _ = kernels.empty_results(*args)
    return *_tangents(reference.attention_with_lse, tangents, *args), stats.zero_(), None


def _plain_backward(grad: Tensor, results: kernels.Results, needs_bias: bool, *args: Any) -> Grads:
    """`attend_backward` by the reference, which finds the `results` again from the inputs."""
    query, key, value, weight, *others, _extents, grad_lse = args
    needs = True, True, True, weight is not None, needs_bias
    inputs = query, key, value, weight, *others
    found = plain.vjp(reference.attention_with_lse, (grad, grad_lse), needs, *inputs)
    return [grad.new_empty(0) if part is None else part for part in found]


def _along(direction: Grads, grad: Tensor, *others: Any) -> tuple[Tensor, Tensor, Inputs]:
    _results, _needs_bias, *inputs, _bias, seed, settings, graph, extents, grad_lse = others
    setup = Setup(seed, settings, 0.0, graph, extents)
    return second_order(grad, grad_lse, Inputs(*inputs), Inputs(*direction[:4]), setup)


def _backward_gradients(grads: Grads, needs: Needs, grad: Tensor, *others: Any) -> Grads:
    *_, extents, grad_lse = others
    if extents is None:  # The graph lists its edges.
        return plain.vjp(_plain_backward, grads, needs, grad, *others)
    d_out, d_lse, found = _along(grads, grad, *others)
    return d_out, None, None, *found[:4], *[None] * 5, None if grad_lse is None else d_lse


def _backward_jvp(tangents: Grads, grad: Tensor, *others: Any) -> Grads:
    *leading, extents, _grad_lse = others
    if extents is None:
        return plain.jvp(_plain_backward, tangents, grad, *others)
    d_grad, _, _, *direction, d_grad_lse = tangents
    d_grad = torch.zeros_like(grad) if d_grad is None else d_grad
    args: tuple[Any, ...] = d_grad, *leading, extents, d_grad_lse
    linear = _backward_op(*args)
    found = _along(direction, grad, *others)[2]
    return tuple(a if b is None else a + b for a, b in zip(linear, found, strict=False))


_forward_op = _library.define_differentiable(
    "attend",
    kernels.forward,
    kernels.empty_results,
    _gradients,
    _jvp,
    save=kernels.save,
    has_aux=True,
)
_forward_with_lse_op = _library.define_differentiable(
    "attend_with_lse",
    kernels.forward_with_lse,
    kernels.empty_results_with_lse,
    _gradients,
    _jvp_with_lse,
    save=kernels.save,
)
_backward_op = _library.define_differentiable(
    "attend_backward", kernels.backward, kernels.empty_grads, _backward_gradients, _backward_jvp
)
