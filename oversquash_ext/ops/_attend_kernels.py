"""Allocates attention's results, and calls the kernel that suits the graph.

Heads are already padded. All pairs come with their `extents`: see `Extents`.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext import _library, _native
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.ops import _flash
from oversquash_ext.ops._arrays import by_source, by_target
from oversquash_ext.ops._rows import aligned_rows, dense_rows, empty_like
from oversquash_ext.reference import Settings, accumulator

# The mean degree from which sorting beats tiles. Measured on the CPU; a guess for CUDA.
SORT_FROM = {"cpu": 32, "cuda": 512}


class Results(NamedTuple):
    """The output, and what backward needs. Their shapes do not depend on the kernel.

    `stats` holds each target's highest score and normaliser, and `events` the sorted scores' order.
    Where the kernel may sort, `stats` has further rows for the sources.
    """

    out: Tensor
    stats: Tensor
    events: Tensor


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    graph: CsrCsc | PairEnds,
    extents: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the fields of `Results`."""
    if flash := _flash.plan(value, settings, graph, extents):
        return _flash.forward(_aligned(query), _aligned(key), _aligned(value), flash)
    results = _, stats, events = empty_results(query, key, value, weight, bias, seed, settings)
    if value.size(0) == 0 or query.size(0) == 0:
        for part in results:
            part.zero_()
    elif settings.can_sort() and not _sorts(settings, extents):  # Tiles leave part of these unused.
        stats.zero_()
        events.zero_()
    launch(results, (), query, key, value, weight, bias, seed, settings, graph, extents)
    return results


def forward_with_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    graph: CsrCsc | PairEnds,
    extents: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the fields of `Results`, with each target's lse in second place."""
    args = query, key, value, weight, bias, seed, settings, graph, extents
    targets, heads = query.size(0), value.size(1)
    if not _sorts(settings, extents) or 0 in (targets, value.size(0)):
        out, stats, events = forward(*args)
        return out, lse_of(*stats[:targets].split(heads, 1)), stats, events
    max_scores = empty_like(query)
    results = out, stats, events = empty_results(*args)
    launch(results, (), *args, max_scores)
    target_high = stats[:targets].view(heads, targets, 2)[:, :, 0].T  # See `Factors`.
    return out, lse_of(max_scores, target_high), stats, events


def lse_of(row_max: Tensor, inv_sum: Tensor) -> Tensor:
    """See csrc/common/softmax.h."""
    logs = inv_sum.clone(memory_format=torch.contiguous_format).log_()  # Strided, it is slow.
    return logs.neg_().add_(row_max).masked_fill_(inv_sum == 0, -torch.inf)


def backward(
    grad: Tensor,
    results: Results,
    needs_bias: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    graph: CsrCsc | PairEnds,
    extents: Tensor | None,
    grad_lse: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of the query, key, value, weight and bias. An absent one is empty."""
    args = query, key, value, weight, bias, seed, settings, graph, extents
    return run_backward(grad, results, needs_bias, *args, grad_lse)


def run_backward(
    grad: Tensor,
    results: Results,
    needs_bias: bool,
    *args: Any,
    vectors: tuple[Tensor | None, ...] = (),
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`backward`, with the arrays of any edge vectors and of their gradients."""
    query, key, value, weight, bias, seed, settings, graph, extents, grad_lse = args
    grads = empty_grads(grad, results, needs_bias, query, key, value, weight, bias)
    grad_query, grad_key, grad_value, grad_weight, grad_bias = grads
    flash = _flash.plan(value, settings, graph, extents)
    if flash and grad_lse is None and not torch.are_deterministic_algorithms_enabled():
        heads = _aligned(grad.contiguous()), _aligned(query), _aligned(key), _aligned(value)
        return *_flash.backward(*heads, results.out, results.stats, flash), grad_weight, grad_bias
    if grad.size(0) == 0 or value.size(0) == 0:
        for part in grads:
            part.zero_()
        return grads
    matrices = (
        _matrix(grad),
        *(grad_query.flatten(1), grad_key.flatten(1), grad_value.flatten(1)),
        None if weight is None else grad_weight.view(1, -1),
        grad_bias.zero_() if needs_bias else None,  # Kernels skip the loops that they replace.
        None if grad_lse is None else dense_rows(grad_lse),
    )
    inputs = query, key, value, weight, bias, seed, settings, graph, extents
    launch(results, matrices, *inputs, None, vectors)
    return grads


def save(results: tuple[Tensor, ...], *args: object) -> tuple[object, ...]:
    """Returns the `Results`, a test of whether the caller has changed them, and the arguments."""
    out, *_, stats, events = results
    kept, is_changed = _library.keep(out)
    return Results(kept, stats.detach(), events), is_changed, *args


def empty_results(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    targets, (sources, heads, width), can_sort = query.shape[0], value.shape, settings.can_sort()
    rows = targets + sources if can_sort else targets
    return (
        value.new_empty(targets, heads, width),
        value.new_empty(rows, 2 * heads, dtype=accumulator(value.dtype)),
        value.new_empty(heads * rows if can_sort else 0, dtype=torch.int32),
    )


def empty_results_with_lse(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, stats, events = empty_results(*args)
    return out, stats.new_empty(out.shape[:2]), stats, events


def empty_grads(
    grad: Tensor,
    results: Results,
    needs_bias: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    grad_weight = value.new_empty(0) if weight is None else empty_like(weight)
    grad_bias = empty_like(bias) if bias is not None and needs_bias else value.new_empty(0)
    return empty_like(query), empty_like(key), empty_like(value), grad_weight, grad_bias


def launch(
    results: tuple[Tensor, Tensor, Tensor],
    grads: tuple[Tensor | None, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    graph: CsrCsc | PairEnds,
    extents: Tensor | None,
    max_scores: Tensor | None = None,
    vectors: tuple[Tensor | None, ...] = (),
) -> None:
    """Runs the forward pass, or given `grads` the backward pass."""
    out, stats, events = results
    weight = None if weight is None else dense_rows(weight.reshape(1, -1))
    bias = None if bias is None else dense_rows(bias)
    shared = (
        (settings.score, value.size(1), settings.scale, settings.slope, settings.dropout),
        (_matrix(query), _matrix(key), _matrix(value), weight, bias, seed),
        (_matrix(out), stats),
        grads,
    )
    if isinstance(graph, CsrCsc):
        rows = by_target(graph), by_source(graph)
        _native.binary.attend_edges(*shared, *rows, settings.loops, vectors)
    elif _sorts(settings, extents):
        sort = partial(_sort_events, events, key, query, graph)
        _native.binary.attend_sorted(*shared, graph, events, sort, max_scores)
    else:
        _native.binary.attend_pairs(*shared, graph, settings.over == "pairs")


def _matrix(x: Tensor) -> Tensor:
    return aligned_rows(x.flatten(1)) if x.dim() == 3 else dense_rows(x)


def _aligned(heads: Tensor) -> Tensor:
    return _matrix(heads).view(heads.shape)


def _sorts(settings: Settings, extents: Tensor | None) -> bool:
    if extents is None or not settings.can_sort():
        return False
    return extents.size(0) >= SORT_FROM[extents.device.type]


def _sort_events(events: Tensor, source: Tensor, target: Tensor, graph: PairEnds) -> None:
    """Sorts the scores of each graph and head, for CUDA. See csrc/common/attend_sorted.h."""
    # Adding zero turns -0 into +0, which a radix sort might tell apart.
    order = torch.cat([source.T, -target.T], 1).add_(0.0).argsort(stable=True)
    if graph.targets.size > 1:
        batch = torch.cat([graph.source_batch, graph.target_batch])
        order = order.gather(1, batch[order].argsort(stable=True))
    events.view_as(order).copy_(order)
