"""The registered ops `typed_linear`, `typed_scatter` and `typed_outer`: one matrix a relation.

They loop over the relations on the host. `ptr` gives each relation's run of slots s. Within a run
`nodes` ascend strictly; None stands for s itself. See `_slot_products.py`.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from oversquash_ext import _native, reference
from oversquash_ext.graph._checks import check_offsets
from oversquash_ext.ops._rows import as_dtype
from oversquash_ext.ops._slot_products import autocast, define_products

# Values gathered at once: they stay in the cache until they are multiplied.
CHUNK_VALUES = 2**18


def typed_linear(x: Tensor, weight: Tensor, ptr: Tensor, nodes: Tensor | None) -> Tensor:
    """x[nodes[s]] @ weight[relation(s)] for each slot s."""
    x, weight = autocast(x, weight)
    if _native.needs_reference(x.device):
        return reference.typed_linear(x, weight, ptr, nodes)
    return _linear_op(x, weight, ptr, nodes)


def _chunks(
    ptr: Tensor, nodes: Tensor | None, rows: Tensor
) -> Iterator[tuple[int, slice, slice | Tensor]]:
    """Yields a relation, some of its slots, and their places in `rows`."""
    size = max(CHUNK_VALUES // max(rows.shape[1], 1), 1)
    offsets = ptr.tolist()
    check_offsets(offsets, (rows if nodes is None else nodes).shape[0])
    for relation, (begin, end) in enumerate(itertools.pairwise(offsets)):
        if begin == end:
            continue
        if nodes is None:
            yield relation, slice(begin, end), slice(begin, end)
        elif end - begin == rows.shape[0]:
            yield relation, slice(begin, end), slice(None)
        else:
            for start in range(begin, end, size):
                slots = slice(start, min(start + size, end))
                yield relation, slots, nodes[slots]


def _take(x: Tensor, places: slice | Tensor) -> Tensor:
    return x[places] if isinstance(places, slice) else x.index_select(0, places)


def _linear(x: Tensor, weight: Tensor, ptr: Tensor, nodes: Tensor | None) -> Tensor:
    y = x.new_empty((x if nodes is None else nodes).shape[0], weight.shape[2])
    for relation, slots, places in _chunks(ptr, nodes, x):
        torch.mm(_take(x, places), weight[relation], out=y[slots])
    return y


def _scatter(y: Tensor, weight: Tensor, ptr: Tensor, nodes: Tensor | None, rows: int) -> Tensor:
    x = y.new_zeros(rows, weight.shape[1])
    for relation, slots, places in _chunks(ptr, nodes, x):
        if isinstance(places, slice):
            x[places].addmm_(y[slots], weight[relation].T)
        else:  # No place repeats, so the result is the same on every run.
            x.index_add_(0, places, y[slots] @ weight[relation].T)
    return x


def _outer(x: Tensor, y: Tensor, ptr: Tensor, nodes: Tensor | None) -> Tensor:
    shape = ptr.shape[0] - 1, x.shape[1], y.shape[1]
    weight = x.new_zeros(shape, dtype=reference.accumulator(x.dtype))
    for relation, slots, places in _chunks(ptr, nodes, x):
        weight[relation].add_(_take(x, places).T @ y[slots])
    return as_dtype(weight, x.dtype)


_linear_op = define_products("typed", _linear, _scatter, _outer)
