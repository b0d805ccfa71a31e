"""The registered ops for attention over edges that each add a vector to their source's key.

They are `attend_with_lse` and its backward pass, with `edge_attr` and `edge_map` as more inputs.
See `EdgeVectors` in csrc/common/kernels.h.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _library, reference
from oversquash_ext._library import Grads, Needs, plain
from oversquash_ext.graph._checks import check_range
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.ops import _attend_kernels as kernels
from oversquash_ext.ops._rows import aligned_rows, empty_like
from oversquash_ext.reference import Settings

_SevenGrads = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    graph: CsrCsc,
    edge_attr: Tensor,
    edge_map: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    args = query, key, value, weight, bias, seed, settings, graph, None
    results = out, stats, events = kernels.empty_results(*args)
    if value.size(0) == 0:
        out.zero_()
        stats.zero_()
    kernels.launch(results, (), *args, vectors=_arrays(edge_attr, edge_map))
    return out, kernels.lse_of(*stats.chunk(2, 1)), stats, events


def _backward(
    grad: Tensor,
    grad_lse: Tensor | None,
    results: kernels.Results,
    needs_bias: bool,
    needs_attr: bool,
    needs_map: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    graph: CsrCsc,
    edge_attr: Tensor,
    edge_map: Tensor | None,
) -> _SevenGrads:
    args = query, key, value, weight, bias, seed, settings, graph
    grad_attr, grad_map = _empty_own(needs_attr, needs_map, value, edge_attr, edge_map)
    if settings.loops > 0:  # Kernels skip the loops that they replace.
        grad_attr.zero_()
    if edge_attr.size(0) == 0:
        grad_map.zero_()
    vectors = (
        *_arrays(edge_attr, edge_map),
        grad_attr.flatten(1) if needs_attr else None,
        grad_map.flatten(1) if needs_map else None,
    )
    grads = kernels.run_backward(grad, results, needs_bias, *args, None, grad_lse, vectors=vectors)
    return *grads, grad_attr, grad_map


def _arrays(edge_attr: Tensor, edge_map: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if edge_map is None:
        return aligned_rows(edge_attr.flatten(1)), None
    if not edge_attr.is_floating_point():
        rows = edge_map.size(0)
        if edge_attr.is_cpu:  # A GPU would have to wait. Its kernel gives NaN instead.
            check_range(edge_attr, "edge_attr", rows, "the number of rows in edge_map")
        edge_attr = edge_attr.clamp(-1, rows).int()
    return edge_attr.contiguous(), aligned_rows(edge_map.flatten(1).contiguous())


def _empty_own(
    needs_attr: bool, needs_map: bool, value: Tensor, edge_attr: Tensor, edge_map: Tensor | None
) -> tuple[Tensor, Tensor]:
    return (
        empty_like(edge_attr) if needs_attr else value.new_empty(0),
        empty_like(edge_map) if needs_map and edge_map is not None else value.new_empty(0),
    )


def _empty_grads(grad: Tensor, grad_lse: Tensor | None, results: Any, *others: Any) -> _SevenGrads:
    needs_bias, needs_attr, needs_map, *args = others
    own = _empty_own(needs_attr, needs_map, args[2], *args[-2:])
    return *kernels.empty_grads(grad, results, needs_bias, *args), *own


def _gradients(
    grads: Grads, needs: Needs, results: kernels.Results, is_changed: Callable[[], bool], *args: Any
) -> Grads:
    grad, grad_lse, *_ = grads
    if grad is None:
        grad = torch.zeros_like(results.out)
    if is_changed():
        results = results._replace(out=attend_vectors(*args)[0].detach())
    found = _backward_op(grad, grad_lse, results, needs[4], needs[8], needs[9], *args)
    every = *found[:5], None, None, None, *found[5:]
    return [part if is_needed else None for part, is_needed in zip(every, needs, strict=True)]


def _jvp(tangents: Grads, *args: Any) -> Grads:
    _, stats, _ = kernels.empty_results(*args)
    found = plain.jvp_by_blocks(reference.attention_with_lse, [None], tangents, *args)
    return *found, stats.zero_(), None


def _plain_backward(grad: Tensor, grad_lse: Tensor | None, results: Any, *others: Any) -> Grads:
    needs_bias, needs_attr, needs_map, *args = others
    needs = *[True] * 3, args[3] is not None, needs_bias, *[False] * 3, needs_attr, needs_map
    found = plain.vjp(reference.attention_with_lse, (grad, grad_lse), needs, *args)
    return [grad.new_empty(0) if part is None else part for part in (*found[:5], *found[8:])]


attend_vectors = _library.define_differentiable(
    "attend_vectors", _forward, kernels.empty_results_with_lse, _gradients, _jvp, save=kernels.save
)
_backward_op = _library.define_differentiable(
    "attend_vectors_backward",
    _backward,
    _empty_grads,
    partial(plain.vjp, _plain_backward),
    partial(plain.jvp, _plain_backward),
)
