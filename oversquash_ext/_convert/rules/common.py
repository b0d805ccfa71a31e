"""Registers rules, and applies an op to each part of its per-edge operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._compat.tensors import builtin_functions
from oversquash_ext._convert.lazy_edges.expression import (
    Constant,
    Data,
    Expr,
    NoRule,
    apply,
    cast,
    detached,
)
from oversquash_ext._convert.lazy_edges.forms import lazy_rows, rebind
from oversquash_ext._convert.lazy_edges.parts import Edges, Part
from oversquash_ext._convert.lazy_edges.scope import Rule, Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, replaced

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Any, Rule] = {}
_NAMESPACES = (torch, builtin_functions, Tensor, functional, torch.linalg, torch.special)


def rule(names: str, *, in_place: bool = False, **traits: bool) -> Callable[[Function], Function]:
    """Registers a rule for each of torch's functions and methods of these names.

    With `in_place`, it serves `name_` and `inplace=True` too.
    """

    def register(run: Function) -> Function:
        for name in names.split():
            spaces = [space for space in _NAMESPACES if callable(getattr(space, name, None))]
            assert spaces, name
            for space in spaces:
                func = getattr(space, name)
                RULES[func] = Rule(_with_inplace_option(run) if in_place else run, **traits)
                if in_place and hasattr(space, f"{name}_"):
                    RULES[getattr(space, f"{name}_")] = Rule(_in_place(run, func))
        return run

    return register


def _with_inplace_option(run: Callable[..., Any]) -> Callable[..., Any]:
    def either(scope: Scope, func: Any, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        return (_in_place(run, func) if inplace else run)(scope, func, *args, **kwargs)

    return either


def _in_place(run: Callable[..., Any], func: Any) -> Callable[..., Any]:
    def change(scope: Scope, _: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tensor, LazyTensor) or not isinstance(tensor.form, list):
            raise NoRule
        storage, first = tensor.storage_of, tensor.form[0]
        keeps_history = first.leaves and not torch.is_grad_enabled()
        members = storage.live_members()
        if (
            storage.is_index
            or keeps_history
            or (members[1:] and not all(own.is_whole for own in members))
        ):
            raise NoRule
        out = run(scope, func, tensor, *args, **kwargs)
        if out is tensor:
            return tensor
        result = out.form[0]
        if result.tail != first.tail or not torch.can_cast(result.dtype, first.dtype):
            raise NoRule
        rebind(tensor, [cast(own, first.dtype) for own in out.form])
        return tensor

    return change


class PerEdge(NamedTuple):
    """Marks a real operand as having a row for each edge."""

    tensor: Tensor


def is_lazy(value: Any) -> bool:
    return type(value) is LazyTensor


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """`tensor.shape`, without the round through `__torch_function__`."""
    if type(tensor) is LazyTensor and isinstance(form := tensor.form, list):
        return sum(own.part.count for own in form), *form[0].tail
    return tensor.shape


def pieces_of(scope: Scope, operand: Any) -> list[Expr]:
    if isinstance(operand, LazyTensor):
        if operand.form is None:
            return [scope.copy_of(operand.materialize())]
        if not isinstance(operand.form, list):
            raise NoRule
        return operand.form if torch.is_grad_enabled() else list(map(detached, operand.form))
    tensor = operand.tensor if isinstance(operand, PerEdge) else operand
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise NoRule
    if tensor.stride(0) == 0 and not tensor.requires_grad:
        return [Constant(Part(tensor.size(0), tensor.device), tensor[:1].clone())]
    return [scope.copy_of(tensor)]


def split_like(pieces: Sequence[Expr], counts: Sequence[int]) -> Sequence[Expr]:
    """Cuts the pieces where the parts of another tensor end."""
    if [own.part.count for own in pieces] == list(counts):
        return pieces
    out, left = list[Expr](), list(counts)
    for piece in pieces:
        start = 0
        while start < piece.part.count:
            if not left or start + (count := left.pop(0)) > piece.part.count:
                raise NoRule
            part = Part(count, piece.part.device)
            if count == piece.part.count:
                out.append(piece)
            elif isinstance(piece, Constant):
                out.append(Constant(part, piece.tensor))
            elif isinstance(piece, Data) and not isinstance(piece.part, Edges):
                out.append(Data(part, piece.tensor[start : start + count]))
            else:
                raise NoRule
            start += count
    if left:
        raise NoRule
    return out


def for_each_part(scope: Scope, build: Callable[..., Expr], operands: Sequence[Any]) -> list[Expr]:
    """Calls `build` on the operands, with one part's expression for each per-edge one."""
    by_place = {
        place: pieces_of(scope, own)
        for place, own in enumerate(operands)
        if isinstance(own, (LazyTensor, PerEdge))
    }
    counts = [own.part.count for own in max(by_place.values(), key=len)]
    columns = {place: split_like(pieces, counts) for place, pieces in by_place.items()}
    return [
        build(
            *(
                columns[place][part] if place in columns else own
                for place, own in enumerate(operands)
            )
        )
        for part in range(len(counts))
    ]


def row_wise(
    scope: Scope, op: str, function: Callable[..., Any], *operands: Any, option: Any = None
) -> LazyTensor:
    pieces = for_each_part(scope, lambda *own: apply(op, function, *own, option=option), operands)
    return lazy_rows(scope, pieces)


def broadcast_operands(values: Sequence[Any]) -> list[Any]:
    """Marks the real tensors that broadcasting would spread along the edges."""
    shapes = [shape_of(own) if isinstance(own, Tensor) else () for own in values]
    dims = max(map(len, shapes))
    counts = {shape[0] for own, shape in zip(values, shapes, strict=True) if is_lazy(own)}
    marked = []
    for own, shape in zip(values, shapes, strict=True):
        has_rows = len(shape) == dims and shape[0] != 1
        if (is_lazy(own) and len(shape) < dims) or (has_rows and {shape[0]} != counts):
            raise NoRule
        marked.append(PerEdge(own) if has_rows and not is_lazy(own) else own)
    return marked


def call_on_rows(
    scope: Scope,
    op: str,
    func: Any,
    args: Any,
    kwargs: Any,
    option: Any = None,
    mark: Any = broadcast_operands,
) -> LazyTensor:
    """Records `func(*args, **kwargs)`. `mark` tells which tensors have a row for each edge."""
    values = [*args, *kwargs.values()]
    places = [place for place, own in enumerate(values) if isinstance(own, Tensor)]
    tensors, names, positional = [values[place] for place in places], list(kwargs), len(args)
    fixed = [None if isinstance(own, Tensor) else own for own in values]

    def function(*given: Tensor) -> Any:
        filled = list(fixed)
        for place, own in zip(places, given, strict=True):
            filled[place] = own
        return func(*filled[:positional], **dict(zip(names, filled[positional:], strict=True)))

    if not any(map(is_lazy, tensors)):
        raise NoRule
    return row_wise(scope, op, function, *mark(tensors), option=option)


def only_the_first(tensors: list[Tensor]) -> list[Tensor]:
    """For an op whose other tensors are weights."""
    if not is_lazy(tensors[0]) or any(map(is_lazy, tensors[1:])):
        raise NoRule
    return tensors


def channel_dim(dim: Any, dims: int) -> int:
    """Counts `dim` from the front. It must not be that of the edges."""
    if type(dim) is not int or not -dims <= dim < dims or dim % dims == 0:
        raise NoRule
    return dim % dims


def stand_in(value: Any) -> Any:
    """Replaces each lazy tensor by one of its shape, type and device that takes no memory."""
    return replaced(
        value,
        lambda own: torch.empty((), dtype=own.dtype, device=own.scope.device).expand(shape_of(own)),
    )


def is_dense(tensor: LazyTensor, shape: Sequence[int] | None = None) -> bool:
    """Whether the real tensor would be contiguous, or else have a view of that shape."""
    if isinstance(tensor.form, list) and tensor.as_view is None and tensor.form[0].is_strided:
        return False
    whole = tensor.storage_of.real
    if whole is None and tensor.is_whole:
        return True
    whole = torch.empty(tensor.storage_of.shape, device="meta") if whole is None else whole
    own = whole if tensor.as_view is None else tensor.as_view(whole)
    try:
        return own.is_contiguous() if shape is None else own.view(shape) is not None
    except RuntimeError:
        return False
