"""The registered ops `typed_linear`, `typed_scatter` and `typed_outer`: one matrix a relation.

All three are derivatives of F = Σ_s x[nodes[s]] · weight[relation(s)] · y[s], so gradients of any
order stay among them. `ptr` gives each relation's run of slots s. Within a run `nodes` ascend
strictly; None stands for s itself. The gathered rows are never kept for the backward pass.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _library, _native, reference
from oversquash_ext.graph._checks import check_offsets

# Values gathered at once: on a CPU they stay in the cache until they are multiplied.
CHUNK_VALUES = {"cpu": 2**18, "other": 2**26}


def typed_linear(x: Tensor, weight: Tensor, ptr: Tensor, nodes: Tensor | None) -> Tensor:
    """x[nodes[s]] @ weight[relation(s)] for each slot s."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
    if _native.needs_reference(x.device):
        return reference.typed_linear(x, weight, ptr, nodes)
    return _linear_op(x, weight, ptr, nodes)


def _chunks(
    ptr: Tensor, nodes: Tensor | None, rows: Tensor
) -> Iterator[tuple[int, slice, slice | Tensor]]:
    """A relation, some of its slots, and their places in `rows`."""
    size = max(CHUNK_VALUES["cpu" if rows.is_cpu else "other"] // max(rows.size(1), 1), 1)
    offsets = ptr.tolist()
    check_offsets(offsets, (rows if nodes is None else nodes).size(0))
    for relation, (begin, end) in enumerate(itertools.pairwise(offsets)):
        if begin == end:
            continue
        if nodes is None:
            yield relation, slice(begin, end), slice(begin, end)
        elif end - begin == rows.size(0):
            yield relation, slice(begin, end), slice(None)
        else:
            for start in range(begin, end, size):
                slots = slice(start, min(start + size, end))
                yield relation, slots, nodes[slots]


def _take(x: Tensor, places: slice | Tensor) -> Tensor:
    return x[places] if isinstance(places, slice) else x.index_select(0, places)


def _linear(x: Tensor, weight: Tensor, ptr: Tensor, nodes: Tensor | None) -> Tensor:
    y = _linear_fake(x, weight, ptr, nodes)
    for relation, slots, places in _chunks(ptr, nodes, x):
        torch.mm(_take(x, places), weight[relation], out=y[slots])
    return y


def _linear_fake(x: Tensor, weight: Tensor, ptr: Tensor, nodes: Tensor | None) -> Tensor:
    return x.new_empty((x if nodes is None else nodes).size(0), weight.size(2))


def _scatter(y: Tensor, weight: Tensor, ptr: Tensor, nodes: Tensor | None, rows: int) -> Tensor:
    x = y.new_zeros(rows, weight.size(1))
    for relation, slots, places in _chunks(ptr, nodes, x):
        if isinstance(places, slice):
            x[places].addmm_(y[slots], weight[relation].T)
        else:  # No place repeats, so the result is the same on every run.
            x.index_add_(0, places, y[slots] @ weight[relation].T)
    return x


def _outer(x: Tensor, y: Tensor, ptr: Tensor, nodes: Tensor | None) -> Tensor:
    weight = _outer_fake(x, y, ptr, nodes).zero_().to(reference.accumulator(x.dtype))
    for relation, slots, places in _chunks(ptr, nodes, x):
        weight[relation].add_(_take(x, places).T @ y[slots])
    return weight.to(x.dtype)


def _outer_fake(x: Tensor, y: Tensor, ptr: Tensor, nodes: Tensor | None) -> Tensor:
    return x.new_empty(ptr.size(0) - 1, x.size(1), y.size(1))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _linear_backward(ctx: Any, y: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, *slots), needed = ctx.saved_tensors, ctx.needs_input_grad
    of_x = _scatter_op(y, weight, *slots, x.size(0)) if needed[0] else None
    return of_x, _outer_op(x, y, *slots) if needed[1] else None, None, None


def _scatter_backward(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    (y, weight, *slots), needed = ctx.saved_tensors, ctx.needs_input_grad
    of_y = _linear_op(x, weight, *slots) if needed[0] else None
    return of_y, _outer_op(x, y, *slots) if needed[1] else None, None, None, None


def _outer_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    (x, y, *slots), needed = ctx.saved_tensors, ctx.needs_input_grad
    of_x = _scatter_op(y, weight, *slots, x.size(0)) if needed[0] else None
    return of_x, _linear_op(x, weight, *slots) if needed[1] else None, None, None


_linear_op = _library.define_differentiable(
    "typed_linear(Tensor x, Tensor weight, Tensor ptr, Tensor? nodes) -> Tensor",
    _linear,
    _linear_fake,
    _save,
    _linear_backward,
)
_scatter_op = _library.define_differentiable(
    "typed_scatter(Tensor y, Tensor weight, Tensor ptr, Tensor? nodes, SymInt rows) -> Tensor",
    _scatter,
    lambda y, weight, ptr, nodes, rows: y.new_empty(rows, weight.size(1)),
    _save,
    _scatter_backward,
)
_outer_op = _library.define_differentiable(
    "typed_outer(Tensor x, Tensor y, Tensor ptr, Tensor? nodes) -> Tensor",
    _outer,
    _outer_fake,
    _save,
    _outer_backward,
)
