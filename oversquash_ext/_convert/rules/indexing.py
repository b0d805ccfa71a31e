"""Ops on an edge_index, gathers by its rows, and the joins that add edges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._convert.lazy_edges.expression import (
    Data,
    Expr,
    Gather,
    Index,
    NoRule,
    apply,
)
from oversquash_ext._convert.lazy_edges.forms import Ends, lazy_edge_index, lazy_rows
from oversquash_ext._convert.lazy_edges.parts import Edges, Listed, Loops
from oversquash_ext._convert.lazy_edges.scope import Scope, is_edge_list
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.rules.channels import join_channels
from oversquash_ext._convert.rules.common import (
    call_on_rows,
    channel_dim,
    is_lazy,
    only_the_first,
    pieces_of,
    row_wise,
    rule,
    shape_of,
)
from oversquash_ext._convert.rules.masks import masked_ends, masked_rows
from oversquash_ext._convert.rules.samples import moved
from oversquash_ext._convert.rules.views import index_channels, select_channel
from oversquash_ext._layers.added_loops import refuse_loops_across_graphs

_ALL = slice(None)
# A larger table is more likely one of nodes, and a kernel keeps a gradient for each of its rows.
_MOST_TABLE_ROWS = 128


def _ends(value: Any) -> Ends | None:
    return value.form if is_lazy(value) and isinstance(value.form, Ends) else None


def _is_everything(item: Any) -> bool:
    return item is ... or (type(item) is slice and item == _ALL)


def _row(scope: Scope, edge_index: LazyTensor, row: int) -> Tensor:
    if not -2 <= row < 2:
        raise NoRule
    ends, dtype = edge_index.form, edge_index.dtype
    pieces = [Index(part, ends.order[row], dtype) for part in ends.parts]
    return lazy_rows(scope, pieces, edge_index, lambda both: both[row])


@rule("__getitem__", widens=True)
def getitem(scope: Scope, func: Any, tensor: Any, index: Any) -> Tensor:
    items = index if type(index) is tuple else (index,)
    if not items or (is_lazy(tensor) and tensor.form is None):
        raise NoRule
    first, rest = items[0], items[1:]
    if (ends := _ends(tensor)) is not None:
        if type(first) is int and all(map(_is_everything, rest)) and len(rest) < 2:
            return _row(scope, tensor, first)
        if type(first) is list and first == [1, 0] and all(map(_is_everything, rest)):
            return lazy_edge_index(scope, Ends(ends.parts, ends.order[::-1]), tensor.dtype)
        if not (_is_everything(first) and len(rest) == 1):
            raise NoRule
        return masked_ends(scope, ends, rest[0], tensor.dtype)
    if is_lazy(tensor):
        if is_lazy(first) and all(map(_is_everything, rest)):
            return masked_rows(scope, tensor, first)
        return index_channels(scope, tensor, items)
    if (
        rest
        and is_lazy(rest[0])
        and type(first) is slice
        and all(map(_is_everything, (first, *rest[1:])))
    ):
        if not rest[0].storage_of.is_index:
            raise NoRule
        return index_select(scope, func, tensor, 1, rest[0])
    if not is_lazy(first) or first.dtype not in (torch.int64, torch.int32):
        raise NoRule
    if rest and all(
        is_lazy(own) and own.dtype == first.dtype and own.shape == first.shape for own in rest
    ):
        return row_wise(scope, "lookup", lambda table, *rows: table[rows], tensor, *items)
    if not all(own is None or own is ... or type(own) in (int, slice) for own in rest):
        raise NoRule
    return _gather(scope, tensor[(_ALL, *rest)] if rest else tensor, first, Tensor.__getitem__)


@rule("index_select", widens=True)
def index_select(scope: Scope, func: Any, tensor: Any, dim: int, index: Any) -> Tensor:
    if is_lazy(tensor):
        if tensor.form is None or _ends(tensor):
            raise NoRule
        channel_dim(dim, tensor.dim())
        return call_on_rows(scope, "channels", func, (tensor, dim, index), {}, mark=only_the_first)
    if not -tensor.dim() <= dim < tensor.dim() or len(shape_of(index)) != 1:
        raise NoRule
    if (dim := dim % tensor.dim()) == 0:
        return _gather(scope, tensor, index, _take_rows)
    if index.form is None:
        raise NoRule
    return moved(scope, _gather(scope, tensor.movedim(dim, 0).contiguous(), index, _take_rows), dim)


def _take_rows(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows)


@rule("embedding", widens=True)
def embedding(
    scope: Scope,
    func: Any,
    index: Any,
    weight: Tensor,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if (
        func is not functional.embedding
        or is_lazy(weight)
        or max_norm is not None
        or scale_grad_by_freq
        or sparse
    ):
        raise NoRule
    if padding_idx is not None:  # That row gets no gradient.
        is_padding = torch.arange(len(weight), device=weight.device) == padding_idx % len(weight)
        weight = weight.detach().where(is_padding.unsqueeze(1), weight)
    return _gather(scope, weight, index, lambda table, rows: functional.embedding(rows, table))


@rule("gather")
def gather(scope: Scope, func: Any, tensor: Any, dim: int, index: Any) -> Tensor:
    if is_lazy(tensor) or dim not in (0, -tensor.dim()) or shape_of(index)[1:] != tensor.shape[1:]:
        raise NoRule
    pieces: Any = pieces_of(scope, index)
    if not all(isinstance(own, Index) for own in pieces):
        raise NoRule
    return lazy_rows(scope, [_at_end(tensor, own, []) for own in pieces])


def _gather(scope: Scope, table: Tensor, index: LazyTensor, look_up: Any) -> Tensor:
    if (
        table.dim() == 0
        or table.layout != torch.strided
        or table.device != scope.device
        or table.numel() == 0
    ):
        raise NoRule
    is_small = table.dim() == 2 and len(table) <= _MOST_TABLE_ROWS and table.is_floating_point()
    if index.form is None and not (is_small and index.dtype in (torch.int64, torch.int32)):
        raise NoRule

    copies: list[Tensor] = []

    def of_piece(rows: Expr) -> Expr:
        if isinstance(rows, Index) and not rows.tail:
            return _at_end(table, rows, copies)
        fits_kernel = is_small and not rows.tail and isinstance(rows, Data)
        if fits_kernel and scope.device.type == "cpu":  # Then torch deals with a wrong number.
            lowest, highest = rows.tensor.aminmax()  # type: ignore[attr-defined]
            if lowest < 0 or highest >= len(table):
                raise NoRule
        elif look_up is Tensor.__getitem__:  # It counts a negative number from the end.
            fits_kernel = False
        return apply(
            "lookup",
            lambda numbers, own: look_up(own, numbers),
            rows,
            table,
            option=fits_kernel or None,
        )

    return lazy_rows(scope, [of_piece(own) for own in pieces_of(scope, index)])


def _at_end(nodes: Tensor, index: Index, copies: list[Tensor]) -> Gather:
    """The parts that read every node share one copy, which is kept in `copies`."""
    part, end = index.part, index.end
    if type(nodes) not in (Tensor, torch.nn.Parameter) or not part.takes(len(nodes), end):
        if part.sizes[end] is None or len(nodes) < part.sizes[end] or type(nodes) is not Tensor:
            raise NoRule
        nodes = nodes[: part.sizes[end]]
    if part.is_read(end) is not None:
        return Gather(part, part.snapshot(nodes, end), end)
    if not copies:
        copies.append(nodes.clone())
    return Gather(part, copies[0], end)


@rule("select")
def select(scope: Scope, func: Any, tensor: LazyTensor, dim: int, index: int) -> Tensor:
    return (
        _row(scope, tensor, index)
        if _ends(tensor) and dim == 0
        else select_channel(scope, tensor, dim, index)
    )


@rule("unbind")
def unbind(scope: Scope, func: Any, tensor: LazyTensor, dim: int = 0) -> tuple[Tensor, ...]:
    if not (_ends(tensor) and dim == 0):
        channel_dim(dim, tensor.dim())
    return tuple(select(scope, func, tensor, dim, place) for place in range(tensor.size(dim)))


@rule("flip flipud")
def flip(scope: Scope, func: Any, tensor: LazyTensor, dims: Any = 0) -> Tensor:
    listed = list(dims) if isinstance(dims, (tuple, list)) else [dims]
    if (ends := _ends(tensor)) is not None and listed == [0]:
        return lazy_edge_index(scope, Ends(ends.parts, ends.order[::-1]), tensor.dtype)
    listed = [channel_dim(own, tensor.dim()) for own in listed]
    return row_wise(scope, "channels", lambda rows: rows.flip(listed), tensor)


@rule("stack")
def stack(scope: Scope, func: Any, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    if dim != 0:
        return join_channels(scope, tensors, dim, stacks=True)
    rows: Any = [pieces_of(scope, own) for own in tensors if is_lazy(own)]
    if (
        len(rows) != 2
        or len(tensors) != 2
        or not all(isinstance(own, Index) and not own.tail for row in rows for own in row)
    ):
        raise NoRule
    parts, order = [own.part for own in rows[0]], (rows[0][0].end, rows[1][0].end)
    for row, end in zip(rows, order, strict=True):
        if order[0] == order[1] or [(own.part, own.end) for own in row] != [
            (part, end) for part in parts
        ]:
            raise NoRule
    return lazy_edge_index(
        scope, Ends(parts, order), torch.result_type(*(own.new_empty(0) for own in tensors))
    )


@rule("cat concat concatenate hstack")
def cat(
    scope: Scope, func: Any, tensors: Sequence[Any], dim: int = 0, axis: int | None = None
) -> Tensor:
    dims = len(shape_of(tensors[0]))
    dim = min(dims - 1, 1) if func is torch.hstack else dim if axis is None else axis
    if any(map(_ends, tensors)):
        return _joined_ends(scope, tensors, dim)
    if dim not in (0, -dims):
        return join_channels(scope, tensors, dim, stacks=False)
    kinds = {(own.dtype, shape_of(own)[1:]) for own in tensors}
    if not scope.has_pairs or len(kinds) > 1:
        raise NoRule
    pieces = [piece for own in tensors if len(own) for piece in pieces_of(scope, own)]
    return lazy_rows(scope, pieces)


def _joined_ends(scope: Scope, tensors: Sequence[Any], dim: int) -> Tensor:
    known, order = next(own.form for own in tensors if _ends(own))
    if not scope.has_pairs or dim not in (1, -1) or len({own.dtype for own in tensors}) > 1:
        raise NoRule
    parts: list[Edges] = []
    for own in tensors:
        if (ends := _ends(own)) is not None and ends.order == order:
            parts += ends.parts
        elif not is_lazy(own) and is_edge_list(own):
            if scope.pairs is not None and scope.pairs.is_bipartite and own[0].equal(own[1]):
                refuse_loops_across_graphs(scope.pairs, scope.label)
            parts.append(added_edges(own if order == (0, 1) else own.flip(0), known[0].sizes))
        elif is_lazy(own) or own.shape != (2, 0):
            raise NoRule
    return lazy_edge_index(scope, Ends(parts, order), tensors[0].dtype)


def added_edges(edge_index: Tensor, sizes: Sequence[int]) -> Listed:
    if edge_index.is_cpu and edge_index.size(1) == sizes[0] == sizes[1]:
        loops = Loops(sizes[0], edge_index.device)
        if loops.edge_index().equal(edge_index.long()):
            return loops
    for row, size in zip(edge_index, sizes, strict=True):
        if row.is_cpu and not 0 <= row.min() <= row.max() < size:
            raise NoRule
    return Listed(edge_index, sizes)
