"""Allocates attention's results, and calls the kernel that suits the graph.

`inputs` are (query, key, value, weight, bias, seed), with heads already padded. `arrays` are a
`CsrCsc`, or a `Segments` followed by its `extents` (see `MeasuredSegments`).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _native
from oversquash_ext.ops import _flash
from oversquash_ext.ops._rows import aligned_rows, dense_rows
from oversquash_ext.reference import Settings, accumulator

# The mean degree from which sorting beats tiles. Measured on the CPU; a guess for CUDA.
SORT_FROM = {"cpu": 32, "cuda": 512}


def _can_sort(settings: Settings) -> bool:
    score, over, _, slope, dropout, _ = settings
    return score == "gat" and over == "pairs" and dropout == 0 and 0 <= slope <= 1


def empty_results(inputs: Sequence[Any], settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The output, then what backward needs. Their shapes do not depend on the kernel."""
    targets, value, can_sort = inputs[0].size(0), inputs[2], _can_sort(settings)
    heads = value.size(1)
    return (
        value.new_empty(targets, heads, value.size(2)),
        value.new_empty(targets, (4 if can_sort else 2) * heads, dtype=accumulator(value.dtype)),
        value.new_empty(2 * heads * targets if can_sort else 0, dtype=torch.int32),
    )


def empty_grads(inputs: Sequence[Any], wants_bias: bool) -> list[Tensor]:
    """One for each input but the seed, with no elements where there is none."""
    wanted = *inputs[:4], inputs[4] if wants_bias else None
    return [
        inputs[2].new_empty(0)
        if like is None
        else torch.empty_like(like, memory_format=torch.contiguous_format)
        for like in wanted
    ]


def forward(
    inputs: Sequence[Any], settings: Settings, arrays: Sequence[Any]
) -> tuple[Tensor, Tensor, Tensor]:
    if _flash.serves(inputs[2], settings, arrays):
        return _flash.forward([_aligned(x) for x in inputs[:3]], settings.scale, arrays)
    results = out, stats, events = empty_results(inputs, settings)
    if inputs[2].size(0) == 0:
        out.zero_()
        stats.zero_()
    elif _can_sort(settings) and not _sorts(settings, arrays):  # Tiles leave part of these unused.
        stats.zero_()
        events.zero_()
    _run(inputs, settings, arrays, results, ())
    return results


def backward(
    grad: Tensor,
    results: Sequence[Tensor],
    inputs: Sequence[Any],
    settings: Settings,
    arrays: Sequence[Any],
    wants_bias: bool,
) -> list[Tensor]:
    grads, weight = empty_grads(inputs, wants_bias), inputs[3]
    is_repeatable = torch.are_deterministic_algorithms_enabled()
    if not is_repeatable and _flash.serves(inputs[2], settings, arrays):
        grad, *heads = (_aligned(x) for x in (grad.contiguous(), *inputs[:3]))
        return (
            _flash.backward(grad, heads, results[0], results[1], settings.scale, arrays) + grads[3:]
        )
    if grad.size(0) == 0 or inputs[2].size(0) == 0:
        return [part.zero_() for part in grads]
    of_weight = None if weight is None else grads[3].view(1, -1)
    by_edge = grads[4].zero_() if wants_bias else None  # Kernels skip the loops that they replace.
    matrices = _matrix(grad), *(part.flatten(1) for part in grads[:3]), of_weight, by_edge
    _run(inputs, settings, arrays, results, matrices)
    return grads


def _matrix(x: Tensor) -> Tensor:
    return aligned_rows(x.flatten(1)) if x.dim() == 3 else dense_rows(x)


def _aligned(heads: Tensor) -> Tensor:
    return _matrix(heads).view(heads.shape)


def _sorts(settings: Settings, arrays: Sequence[Any]) -> bool:
    return _can_sort(settings) and arrays[3].size(0) >= SORT_FROM[arrays[0].device.type]


def _run(
    inputs: Sequence[Any],
    settings: Settings,
    arrays: Sequence[Any],
    results: Sequence[Tensor],
    grads: tuple[Tensor | None, ...],
) -> None:
    (query, key, value, weight, bias, seed), (out, stats, events) = inputs, results
    weight = None if weight is None else dense_rows(weight.reshape(1, -1))
    bias = None if bias is None else dense_rows(bias)
    shared = (
        (settings.score, value.size(1), settings.scale, settings.slope, settings.dropout),
        (_matrix(query), _matrix(key), _matrix(value), weight, bias, seed),
        (_matrix(out), stats),
        grads,
    )
    if settings.over == "edges":
        _native.binary.attend_edges(*shared, tuple(arrays[:3]), tuple(arrays[3:]), settings.loops)
        return
    ptr, perm, batch = arrays[:3]
    graph = (ptr, perm, None), (None, batch, None)
    if _sorts(settings, arrays):
        sort = partial(_sort_events, events, key, query, batch, ptr.size(0) - 1)
        _native.binary.attend_sorted(*shared, *graph, events, sort)
    else:
        per_head = 4 if _can_sort(settings) else 2
        _native.binary.attend_pairs(*shared, *graph, settings.over == "pairs", per_head)


def _sort_events(
    events: Tensor, source: Tensor, target: Tensor, batch: Tensor, graphs: int
) -> None:
    """For CUDA. See csrc/common/attend_sorted.h."""
    # Adding zero turns -0 into +0, which a radix sort might tell apart.
    order = torch.cat([source.T, -target.T], 1).add_(0.0).argsort(stable=True)
    if graphs > 1:
        order = order.gather(1, batch.repeat(2)[order].argsort(stable=True))
    events.view_as(order).copy_(order)
