"""Ops that mix the channels of each row, and ops that reduce over all the edges."""

from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.algebra import (
    factors_of,
    is_cat_of_columns,
    is_uniform,
    joined,
    narrowed,
    operand_of,
    plus,
)
from oversquash_ext._convert.lazy_edges.expression import (
    Expr,
    Index,
    NoRule,
    apply,
    is_autocasting,
)
from oversquash_ext._convert.lazy_edges.forms import Ends, lazy_rows
from oversquash_ext._convert.lazy_edges.fusion import evaluate
from oversquash_ext._convert.lazy_edges.modes import without_autocast
from oversquash_ext._convert.lazy_edges.parts import AllPairs
from oversquash_ext._convert.lazy_edges.reductions import Targets, check_fits_floats
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor
from oversquash_ext._convert.rules.common import (
    PerEdge,
    broadcast_operands,
    call_on_rows,
    channel_dim,
    for_each_part,
    is_lazy,
    only_the_first,
    pieces_of,
    row_wise,
    rule,
    shape_of,
)
from oversquash_ext._convert.rules.pointwise import any_pointwise
from oversquash_ext._layers.neighbours import per_row
from oversquash_ext.reference import accumulator

# Where each op has its `dim`, and its default.
_DIM_AT = {
    **dict.fromkeys(
        [
            "amax",
            "amin",
            "prod",
            "logsumexp",
            "nansum",
            "any",
            "all",
            "softmax",
            "log_softmax",
            "softmin",
            "cumsum",
            "cumprod",
            "argmax",
            "argmin",
        ],
        (1, None),
    ),
    **dict.fromkeys(["norm", "vector_norm", "repeat_interleave"], (2, None)),
    **dict.fromkeys(["normalize", "cosine_similarity"], (2, 1)),
    "cross": (2, None),
    "glu": (1, -1),
}


def _dims(args: Sequence[Any], kwargs: dict[str, Any], place: int, default: Any = None) -> Any:
    named = next((kwargs[name] for name in ("dim", "axis") if name in kwargs), default)
    return args[place] if len(args) > place else named


def _channel_dims(dims: Any, tensor: Tensor) -> list[int]:
    listed = list(dims) if isinstance(dims, (tuple, list)) and dims else [dims]
    return [channel_dim(dim, len(shape_of(tensor))) for dim in listed]


def _same_dimensions(tensors: list[Tensor]) -> list[Any]:
    if any(own.dim() != tensors[0].dim() for own in tensors):
        raise NoRule
    return broadcast_operands(tensors)


@rule(" ".join(_DIM_AT))
def along_channels(scope: Scope, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    name = func.__name__.removeprefix("linalg_").removeprefix("special_")
    place, default = (2, -1) if func is torch.linalg.cross else _DIM_AT[name]
    if not args:
        raise NoRule
    dims = _dims(args, kwargs, place, default)
    if name in ("amax", "amin") and dims in (0, None):
        return over_edges(scope, func, *args, **kwargs)
    _channel_dims(dims, args[0])
    mark = only_the_first if name == "repeat_interleave" else _same_dimensions
    return call_on_rows(scope, "channels", func, args, kwargs, mark=mark)


@rule("sum mean")
def sum_or_mean(scope: Scope, func: Any, tensor: LazyTensor, *args: Any, **kwargs: Any) -> Tensor:
    dims = _dims(args, kwargs, 0)
    if dims in (0, None):
        return over_edges(scope, func, tensor, *args, **kwargs)
    is_last = _channel_dims(dims, tensor) == [tensor.dim() - 1] and "dtype" not in kwargs
    if func.__name__ != "sum" or not is_last or not tensor.is_floating_point():
        return call_on_rows(scope, "channels", func, (tensor, *args), kwargs)
    pieces = pieces_of(scope, tensor)
    return lazy_rows(
        scope, [_summed(own, lambda rows: func(rows, *args, **kwargs)) for own in pieces]
    )


def _summed(expr: Expr, total: Callable[[Tensor], Tensor]) -> Expr:
    """Sums the last dimension. A score such as (cat([xᵢ, xⱼ]) * att).sum(-1) splits by its ends."""
    varying = [own for own in factors_of(expr) if not is_uniform(operand_of(own))]
    if len(varying) != 1 or not is_cat_of_columns(varying[0]) or is_autocasting(expr.part.device):
        return apply("sum", total, expr)
    sizes, dim = [own.tail[-1] for own in varying[0].operands], len(expr.tail)
    columns = map(partial(narrowed, expr, dim), accumulate(sizes, initial=0), sizes)
    return fold(plus, [_summed(own, total) for own in columns])


@rule("var std")
def spread(scope: Scope, func: Any, tensor: LazyTensor, dim: Any, **kwargs: Any) -> Tensor:
    dims = _channel_dims(dim, tensor)

    def function(rows: Tensor) -> Tensor:  # Torch warns of no rows.
        return (
            func(rows, dims, **kwargs)
            if len(rows)
            else rows.sum(dims, kwargs.get("keepdim", False))
        )

    return row_wise(scope, "channels", function, tensor)


@rule("max min")
def max_or_min(scope: Scope, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        return any_pointwise(scope, func, tensor, *args, **kwargs)
    if not (args or kwargs):
        return over_edges(scope, func, tensor)
    _channel_dims(_dims(args, kwargs, 0), tensor)
    both = [
        row_wise(scope, "channels", lambda rows, at=place: func(rows, *args, **kwargs)[at], tensor)
        for place in (0, 1)
    ]
    return getattr(torch.return_types, func.__name__)(both)


def over_edges(
    scope: Scope, func: Any, tensor: LazyTensor, dim: Any = None, keepdim: bool = False
) -> Tensor:
    if not scope.has_pairs:
        raise NoRule
    name, ends = func.__name__.removeprefix("a"), tensor.form
    if isinstance(ends, Ends) and name in ("max", "min") and dim is None:
        pieces: Any = [Index(part, end, tensor.dtype) for part in ends.parts for end in (0, 1)]
    else:
        pieces = pieces_of(scope, tensor)
    if name == "mean" and not tensor.is_floating_point():
        raise NoRule
    out = reduce_all(scope, pieces, name if name in ("max", "min") else "sum")
    if dim is None:
        out = getattr(out, "sum" if name in ("sum", "mean") else name)()
    if name == "mean":
        out = out / (tensor.numel() if dim is None else len(tensor))
    is_count = name == "sum" and not tensor.is_floating_point()
    out = out.to(torch.int64 if is_count else tensor.dtype)
    return out if not keepdim else out.unsqueeze(0) if dim == 0 else out.view([1] * tensor.dim())


def reduce_all(scope: Scope, pieces: Sequence[Expr], reduce: str) -> Tensor:
    """Reduces all rows to one, in a wide type."""
    check_fits_floats(pieces)
    outs = []
    with without_autocast(scope.device):
        for piece in pieces:
            expr = piece.as_gather() if isinstance(piece, Index) else piece
            if isinstance(expr.part, AllPairs):
                targets = Targets([expr.part], 1, scope.log)
                rows = (
                    targets.sum([expr], False)
                    if reduce == "sum"
                    else targets.extreme([expr], reduce)
                )
                if reduce != "sum" and (is_read := expr.part.is_read(1)) is not None:
                    rows = rows.where(
                        per_row(is_read, rows), -torch.inf if reduce == "max" else torch.inf
                    )
            else:
                rows = evaluate(expr)
                rows = rows.to(
                    accumulator(rows.dtype) if rows.is_floating_point() else torch.float64
                )
            outs.append(rows.sum(0) if reduce == "sum" else getattr(rows, f"a{reduce}")(0))
    return getattr(torch.stack(outs), "sum" if reduce == "sum" else f"a{reduce}")(0)


@rule("layer_norm rms_norm")
def normalise(
    scope: Scope, func: Any, tensor: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Tensor:
    if len(normalized_shape) >= tensor.dim():
        raise NoRule
    return call_on_rows(
        scope, "channels", func, (tensor, normalized_shape, *args), kwargs, mark=only_the_first
    )


@rule("group_norm prelu")
def with_channel_weights(scope: Scope, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    return call_on_rows(scope, "channels", func, args, kwargs, mark=only_the_first)


@rule("pad")
def pad(
    scope: Scope, func: Any, tensor: LazyTensor, pad: Any, mode: str = "constant", value: Any = None
) -> Tensor:
    if len(pad) >= 2 * tensor.dim() or mode != "constant":
        raise NoRule
    return row_wise(scope, "channels", lambda rows: func(rows, pad, mode, value), tensor)


@rule("one_hot")
def one_hot(scope: Scope, func: Any, tensor: LazyTensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1:
        raise NoRule
    return row_wise(scope, "channels", lambda rows: func(rows, num_classes), tensor)


def join_channels(scope: Scope, tensors: Sequence[Tensor], dim: int, stacks: bool) -> Tensor:
    shapes = [shape_of(own) for own in tensors]
    if any(len(own) != len(shapes[0]) or own[:1] != shapes[0][:1] for own in shapes):
        raise NoRule
    dim = channel_dim(dim, len(shapes[0]) + stacks)
    if stacks:
        tensors = [own.unsqueeze(dim) for own in tensors]
    operands = [own if is_lazy(own) else PerEdge(own) for own in tensors]
    return lazy_rows(scope, for_each_part(scope, lambda *columns: joined(columns, dim), operands))
