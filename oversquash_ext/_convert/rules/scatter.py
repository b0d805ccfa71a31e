"""Reductions into the nodes, in each of torch's spellings."""

from functools import reduce as fold
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.attention import attention_sum
from oversquash_ext._convert.lazy_edges.expression import (
    Constant,
    Data,
    Expr,
    Gather,
    Index,
    NoRule,
)
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._convert.lazy_edges.parts import AllPairs, Edges, Part
from oversquash_ext._convert.lazy_edges.reductions import Targets, check_fits_floats
from oversquash_ext._convert.lazy_edges.scope import Rule, Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage
from oversquash_ext._convert.rules.common import (
    RULES,
    is_lazy,
    pieces_of,
    rule,
    shape_of,
    split_like,
)
from oversquash_ext._convert.rules.indexing import added_edges
from oversquash_ext._layers.neighbours import per_row
from oversquash_ext.ops._rows import as_dtype

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


@rule("scatter_add scatter_add_")
def scatter_add(scope: Scope, func: Any, out: Any, dim: int, index: Any, src: Any) -> Tensor:
    return scatter_reduce(scope, func, out, dim, index, src, "sum")


@rule("scatter_reduce scatter_reduce_")
def scatter_reduce(
    scope: Scope,
    func: Any,
    out: Any,
    dim: int,
    index: Any,
    src: Any,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    if shape_of(index) != shape_of(src) or index.dtype != torch.int64:
        raise NoRule
    return _reduce_into(scope, func, out, dim, index, src, reduce, include_self)


@rule("index_add index_add_")
def index_add(
    scope: Scope, func: Any, out: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1
) -> Tensor:
    return index_reduce(
        scope, func, out, dim, index, source if alpha == 1 else source * alpha, "sum"
    )


@rule("index_reduce index_reduce_")
def index_reduce(
    scope: Scope,
    func: Any,
    out: Any,
    dim: int,
    index: Any,
    source: Any,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    if shape_of(index) != shape_of(source)[:1]:
        raise NoRule
    return _reduce_into(scope, func, out, dim, index, source, reduce, include_self)


@rule("index_put index_put_")
def index_put(
    scope: Scope, func: Any, out: Any, indices: Any, values: Any, accumulate: bool = False
) -> Tensor:
    if not accumulate or len(indices) != 1:
        raise NoRule
    return index_add(scope, func, out, 0, indices[0], values)


@rule("bincount")
def bincount(
    scope: Scope, func: Any, index: Any, weights: Any = None, minlength: int = 0
) -> Tensor:
    if not scope.has_pairs or not is_lazy(index) or len(shape_of(index)) != 1:
        raise NoRule
    is_of_nodes = all(
        isinstance(own, Index) and minlength >= own.part.sizes[own.end]
        for own in pieces_of(scope, index)
    )
    size = minlength if is_of_nodes else max(minlength, int(index.max()) + 1)
    if weights is not None and not weights.is_floating_point():
        raise NoRule
    counted = torch.ones_like(index, dtype=torch.int64) if weights is None else weights
    out = torch.zeros(size, dtype=counted.dtype, device=scope.device)
    return index_add(scope, Tensor.index_add_, out, 0, index, counted)


def torch_scatter_extreme(
    scope: Scope, func: Any, src: Any, index: Any, dim: int, out: Any, dim_size: int | None
) -> tuple[Tensor, Tensor]:
    """Serves torch_scatter's compiled ops. Which edge attained the result is found only if read."""
    shape = shape_of(src)
    if out is not None or not is_lazy(index) or shape_of(index) not in (shape[:1], shape):
        raise NoRule
    size = int(index.max()) + 1 if dim_size is None else dim_size
    zeros = torch.zeros(size, *shape[1:], dtype=src.dtype, device=scope.device)
    how = f"a{func.__name__[-3:]}"
    found = _reduce_into(scope, Tensor.scatter_reduce, zeros, dim, index, src, how, False)
    kept = src.detach().clone(), index.clone()
    places = Storage(
        lambda: func(
            *(scope.read(own, func) if is_lazy(own) else own for own in kept), dim, None, size
        )[1]
    )
    return found, LazyTensor.of(scope, places, None, zeros.shape, torch.int64)


RULES.update(
    dict.fromkeys(
        ["torch_scatter::scatter_max", "torch_scatter::scatter_min"], Rule(torch_scatter_extreme)
    )
)


def targets_of(scope: Scope, index: Any, size: int) -> Targets:
    """Finds the nodes that an index names, for a result of `size` rows."""
    pieces: Any = pieces_of(scope, index) if is_lazy(index) else []
    ends = {own.end for own in pieces if isinstance(own, Index)}
    if len(ends) != 1:
        raise NoRule
    (end,), parts = ends, []
    nodes = next(own.part.sizes[end] for own in pieces if isinstance(own, Index))
    for piece in pieces:
        if isinstance(piece, Index):
            parts.append(piece.part)
        elif isinstance(piece, Data) and not piece.tail:  # Such as self loops, added by hand.
            parts.append(added_edges(piece.tensor.expand(2, -1), (nodes or 0,) * 2))
        else:
            raise NoRule
    if nodes is None and not parts[0].takes(size, end):
        raise NoRule
    if nodes is not None and size < nodes and int(index.max()) >= size:
        raise NoRule
    return Targets(parts, end, scope.log)


def messages_for(scope: Scope, src: Any, parts: Any) -> list[Expr]:
    # Real rows are reduced at once, so they need no copy.
    given = pieces_of(scope, src) if is_lazy(src) else [Data(Part(len(src), src.device), src)]
    check_fits_floats(given)
    pieces = list(split_like(given, [part.count for part in parts]))
    for place, (piece, part) in enumerate(zip(pieces, parts, strict=True)):
        if isinstance(piece, Index):
            piece = piece.as_gather()
        if isinstance(piece, Data):
            piece = Data(part, piece.tensor)
        elif isinstance(piece, Constant):
            piece = Constant(part, piece.tensor)
        elif piece.part is not part and (
            isinstance(piece.part, Edges) or isinstance(part, AllPairs)
        ):
            raise NoRule
        pieces[place] = piece
    return pieces


def _reduce_into(
    scope: Scope,
    func: Any,
    out: Any,
    dim: int,
    index: Any,
    src: Any,
    reduce: str,
    include_self: bool,
) -> Tensor:
    shape, in_place = shape_of(src), func.__name__.endswith("_")
    if is_lazy(out):  # As many nodes as pairs, by chance.
        out = scope.read(out, func)
    if reduce not in _REDUCTIONS or dim not in (0, -len(shape)) or not shape or out.dim() == 0:
        raise NoRule
    if out.shape[1:] != shape[1:] or out.dtype != src.dtype or out.is_complex() or 0 in shape:
        raise NoRule
    if not (scope.has_pairs or (src.is_floating_point() and (is_lazy(src) or len(shape) > 1))):
        raise NoRule
    reduce = _REDUCTIONS[reduce]
    if reduce == "sum" and include_self and (groups := _groups_of_nodes(scope, index)) is not None:
        return _sum_by_group(scope, func, out, groups, src)
    targets = targets_of(scope, index, len(out))
    messages = messages_for(scope, src, targets.parts)
    if include_self and reduce != "sum" and not out.is_floating_point():
        check_fits_floats([Data(Part(len(out), out.device), out)])
    if targets.is_weighted and reduce in ("sum", "mean") and not out.is_floating_point():
        scope.check_reading_index(targets.parts)
    with without_autocast(scope.device):
        if reduce in ("max", "min"):
            initial = with_rows(out, targets.size).clone() if include_self else None
            parts = [targets.extreme(messages, reduce, initial)]
        else:
            fused = attention_sum(messages, targets)
            parts = targets.sums_by_part(messages) if fused is None else [fused]
        parts = [with_rows(own, len(out)) for own in parts]
        if reduce != "sum" or not include_self:
            result = _joined(out.clone(), fold(torch.add, parts), targets, reduce, include_self)
            return out.copy_(result) if in_place else result
        if parts[0].dtype != out.dtype:
            parts = [as_dtype(fold(torch.add, parts), out.dtype)]
        out = fold(Tensor.add_, parts[1:], out.add_(parts[0]) if in_place else out + parts[0])
    if targets.is_weighted and all(isinstance(own, Constant) for own in messages):
        scope.weighted_counts.append(out)
    return out


def with_rows(rows: Tensor, count: int) -> Tensor:
    if len(rows) >= count:
        return rows if len(rows) == count else rows[:count]
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])


def _joined(
    initial: Tensor, found: Tensor, targets: Targets, reduce: str, include_self: bool
) -> Tensor:
    """A node without edges keeps its initial value."""
    counts = per_row(with_rows(targets.total_weights(), len(initial)), found)
    if reduce == "mean":
        found = found + initial if include_self else found
        found = found / (counts + include_self).where(counts > 0, 1).to(found.dtype)
        found = found if initial.is_floating_point() else found.floor()
    return as_dtype(found, initial.dtype).where(counts > 0, initial)


def _groups_of_nodes(scope: Scope, index: Any) -> Any:
    """Knows an index such as `batch[row]`."""
    pieces: Any = pieces_of(scope, index) if is_lazy(index) else [None]
    return pieces if all(isinstance(own, Gather) for own in pieces) else None


def _sum_by_group(scope: Scope, func: Any, out: Tensor, groups: list[Gather], src: Any) -> Tensor:
    messages = messages_for(scope, src, [own.part for own in groups])
    out = out if func.__name__.endswith("_") else out.clone()
    with without_autocast(scope.device):
        for group, message in zip(groups, messages, strict=True):
            sums = Targets([group.part], group.end, scope.log).sum([message])
            places = per_row(group.tensor, sums) if not group.tail else group.tensor
            if "put" in func.__name__:  # It counts a negative number from the end.
                places = places.where(places >= 0, places + len(out))
            out.scatter_add_(0, places.long().expand_as(sums), as_dtype(sums, out.dtype))
    return out
