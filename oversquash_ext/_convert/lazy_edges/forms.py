"""Makes lazy tensors of expressions and of edge lists, and gives their real values."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges import methods
from oversquash_ext._convert.lazy_edges.algebra import reshaped
from oversquash_ext._convert.lazy_edges.expression import (
    Apply,
    Constant,
    Gather,
    Index,
    NoRule,
    compute,
    leaf_rows,
)
from oversquash_ext._convert.lazy_edges.fusion import evaluate
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._convert.lazy_edges.parts import AllPairs, Edges, Part
from oversquash_ext._convert.lazy_edges.reductions import Pieces
from oversquash_ext._convert.lazy_edges.softmax import Weights
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage

# Evaluation is recursive, and takes several frames for each op.
_DEEPEST = 80


class Ends(NamedTuple):
    """The form of an edge_index: which end of the parts each of its two rows holds."""

    parts: Sequence[Edges]
    order: tuple[int, int] = (0, 1)


def lazy_edge_index(
    scope: Any, ends: Ends, dtype: torch.dtype, real: Tensor | None = None
) -> LazyTensor:
    def listed() -> Tensor:
        scope.check_reading_index(ends.parts)
        joined = torch.cat([part.edge_index().to(dtype) for part in ends.parts], 1)
        return joined if ends.order == (0, 1) else joined[list(ends.order)]

    storage, count = Storage(listed, is_index=True), sum(part.count for part in ends.parts)
    if real is not None:
        storage.set(real)
    scope.counts.update([count, *(part.count for part in ends.parts if isinstance(part, AllPairs))])
    return LazyTensor.of(scope, storage, ends, (2, count), dtype)


def lazy_rows(
    scope: Any,
    pieces: Pieces,
    base: LazyTensor | None = None,
    view: Callable[[Tensor], Tensor] | None = None,
) -> LazyTensor:
    """Stands for the rows of `pieces`. With a `base`, they are the alias `view(base)`."""
    first, count = pieces[0], sum(own.part.count for own in pieces)
    if any(own.depth > _DEEPEST for own in pieces):
        raise NoRule
    if base is None or view is None:
        storage = Storage(partial(_real_rows, scope, pieces), isinstance(first, Index))
        for own in pieces:
            own.owners += 1
    else:
        storage, view = base.storage_of, chained(base.as_view, view)
    tensor = LazyTensor.of(scope, storage, list(pieces), (count, *first.tail), first.dtype, view)
    _tie(tensor, pieces)
    return tensor


def rebind(tensor: LazyTensor, pieces: Pieces) -> None:
    """Gives a tensor new rows, as an op in place does. Its live views must only be reshapes."""
    storage, members = (
        Storage(partial(_real_rows, tensor.scope, pieces)),
        tensor.storage_of.live_members(),
    )
    storage.shape = tensor.shape
    for member in members:
        shape = member.shape
        for own in member.form:
            own.holder = None
        member.storage_of, member.is_whole = storage, True
        member.form = [reshaped(own, shape[1:]) for own in pieces]
        member.as_view = None if member is tensor else partial(Tensor.reshape, shape=shape)
        storage.members.append(weakref.ref(member))
        _tie(member, member.form)


def chained(first: Callable[[Tensor], Tensor] | None, then: Callable[[Tensor], Tensor]) -> Any:
    if torch.is_grad_enabled():
        return then if first is None else lambda base: then(first(base))
    return lambda base: then(base if first is None else first(base)).detach()


def _tie(tensor: LazyTensor, pieces: Pieces) -> None:
    leaves: dict[int, Tensor] = {}
    for own in pieces:
        own.holder = weakref.ref(tensor)
        leaves.update(own.leaves)
    tensor.link(partial(_from_leaves, pieces, list(leaves)), list(leaves.values()))


def _real_rows(scope: Any, pieces: Pieces) -> Tensor:
    for own in pieces:
        if isinstance(own, Index):
            scope.check_reading_index([own.part])
        elif isinstance(own.part, AllPairs) or (
            not own.has_data and scope.counts_pairs(own.part.count)
        ):
            scope.check_count(own.part.count)
        elif own.width > methods.SCALARS and scope.is_open:
            scope.note_computed()
    if len(pieces) > 1:
        return torch.cat([evaluate(own) for own in pieces])
    (only,) = pieces
    rows = evaluate(only)
    if isinstance(only, Gather):
        return rows
    is_shared = not isinstance(only, Apply) or only.uses or only.owners > 1 or only.op in _VIEWS
    return rows.clone(memory_format=torch.contiguous_format) if is_shared else rows.contiguous()


# Their results may share memory with what other expressions read.
_VIEWS = ("reshape", "narrow", "view", "detach", "softmax")


def _from_leaves(pieces: Pieces, keys: list[int], *leaves: Tensor) -> Tensor:
    """Computes the rows from other tensors in place of their leaves."""
    rows_of = partial(_rows_from, dict(zip(keys, leaves, strict=True)))
    with without_autocast(pieces[0].part.device):
        return torch.cat([compute(own, rows_of) for own in pieces])


def _rows_from(by_key: dict[int, Tensor], expr: Any) -> Tensor | None:
    if isinstance(expr, Weights):
        whole = partial(compute, rows_of=partial(_rows_from, by_key))
        return expr.softmax.of_rows(whole)[expr.place]
    return leaf_rows(expr, lambda tensor: by_key.get(id(tensor), tensor))


def constant_rows(scope: Any, row: Tensor, count: int) -> LazyTensor:
    return lazy_rows(scope, [Constant(Part(count, row.device), row)])


def leaves_of(value: Any) -> list[Tensor]:
    """Lists the tensors through which `value` gets a gradient, without computing it."""
    if isinstance(value, LazyTensor) and isinstance(value.form, list):
        return [leaf for own in value.form for leaf in own.leaves.values()]
    return [value] if isinstance(value, Tensor) else []
