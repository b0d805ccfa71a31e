"""Expressions for the rows of one `Part`, each row depending on its own edge alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.lazy_edges.parts import AllPairs, Edges, Loops, Part


class NoRule(Exception):
    """The op has no symbolic form for these arguments, so it gets real tensors."""


class Expr:
    """`tail` is the shape of a row, and `leaves` holds the inputs that need a gradient, by id."""

    op = ""
    operands: Sequence[Any] = ()
    depth = 0
    uses = 0  # by other expressions
    owners = 0  # lazy tensors that are it, and no views of each other
    has_data = is_strided = False
    holder: Callable[[], Any] | None = None  # a weak reference, live while the user's code has it

    def __init__(self, part: Any, like: Tensor) -> None:
        self.part, self.tail, self.dtype = part, like.shape[1:], like.dtype
        self.width = self.widest = math.prod(self.tail)
        self.is_strided = like.dim() > 2 and not like.is_contiguous()
        self.leaves = {id(like): like} if like.requires_grad else {}

    def known(self) -> Tensor | None:
        """Returns all the rows, if they are in memory."""
        return None


class Constant(Expr):
    """The same row, of shape [1, ...], for every edge."""

    def __init__(self, part: Part, tensor: Tensor) -> None:
        super().__init__(part, tensor)
        self.tensor = tensor


class Gather(Expr):
    """The row of each edge's node at `end`."""

    def __init__(self, part: Edges, tensor: Tensor, end: int) -> None:
        super().__init__(part, tensor)
        self.tensor, self.end = tensor, end


class Index(Expr):
    """The number of each edge's node at `end`, repeated to fill `tail`."""

    def __init__(self, part: Edges, end: int, dtype: torch.dtype, tail: Sequence[int] = ()) -> None:
        self.part, self.end, self.dtype, self.tail = part, end, dtype, torch.Size(tail)
        self.width = self.widest = math.prod(tail)
        self.leaves = {}

    def spread(self, numbers: Tensor) -> Tensor:
        return numbers.to(self.dtype).view(-1, *[1] * len(self.tail)).expand(-1, *self.tail)

    def as_gather(self) -> Gather:
        if (size := self.part.sizes[self.end]) is None:
            raise NoRule
        numbers = self.part.snapshot(torch.arange(size, device=self.part.device), self.end)
        return Gather(self.part, self.spread(numbers), self.end)


class Data(Expr):
    """Rows that are in memory, and that nobody else can change."""

    has_data = True

    def __init__(self, part: Part, tensor: Tensor) -> None:
        super().__init__(part, tensor)
        self.tensor = tensor

    def known(self) -> Tensor:
        return self.tensor


class Apply(Expr):
    """`function(*operands)`. Operands that are no expressions are the same for every edge.

    Lowering knows it by `op`, and by what `option` says of that op.
    """

    def __init__(
        self, op: str, function: Callable[..., Any], operands: Sequence[Any], option: Any = None
    ) -> None:
        inner = [own for own in operands if isinstance(own, Expr)]
        part = common_part(inner)
        self.op, self.function, self.operands, self.option = op, function, operands, option
        self.depth = 1 + max(own.depth for own in inner)
        self.has_data = any(own.has_data for own in inner)
        if self.has_data and isinstance(part, AllPairs):
            raise NoRule
        kind = part.device.type
        self.autocast = torch.get_autocast_dtype(kind) if is_autocasting(part.device) else None
        try:  # No rows: that checks the arguments and gives the type, and launches nothing.
            empty = function(*[_no_rows(own, part.device) for own in operands])
        except (RuntimeError, IndexError, ValueError) as error:
            raise NoRule from error
        super().__init__(part, empty)
        self.leaves = {}
        self.is_strided = len(self.tail) > 1 and (
            op == "view" or any(own.is_strided for own in inner)
        )
        has_gradient = op != "detach" and (empty.is_floating_point() or empty.is_complex())
        for own in operands:
            if isinstance(own, Expr):
                own.uses += 1
                self.widest = max(self.widest, own.widest)
                if has_gradient:
                    self.leaves.update(own.leaves)
            elif has_gradient and isinstance(own, Tensor) and own.requires_grad:
                self.leaves[id(own)] = own
        self.value: Tensor | None = None

    def call(self, *operands: Any) -> Tensor:
        """Runs the op as it would have run when it was recorded. Autocast must be off."""
        if self.autocast is None:
            return self.function(*operands)
        with torch.autocast(self.part.device.type, self.autocast, cache_enabled=False):
            return self.function(*operands)

    def known(self) -> Tensor | None:
        return self.value


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _no_rows(operand: Any, device: torch.device) -> Any:
    if not isinstance(operand, Expr):
        return operand
    return torch.empty((0, *operand.tail), dtype=operand.dtype, device=device)


def common_part(exprs: Sequence[Expr]) -> Any:
    part = exprs[0].part
    for own in exprs[1:]:
        if own.part is not part and isinstance(own.part, Edges):
            if isinstance(part, Edges):
                raise NoRule
            part = own.part
    return part


def apply(op: str, function: Callable[..., Any], *operands: Any, option: Any = None) -> Expr:
    """Records a row-wise op. One that needs a single end, or neither, runs at once on its rows."""
    given = [own.as_gather() if isinstance(own, Index) else own for own in operands]
    inner = [own for own in given if isinstance(own, Expr)]
    varying = [own for own in inner if not isinstance(own, Constant)]
    part, first = common_part(inner), varying[0] if varying else None
    if first is None:
        return Constant(part, function(*[_rows(own, 1) for own in given]))
    if isinstance(part, Loops) and not any(isinstance(own, Apply) for own in varying):
        return Gather(part, function(*[_rows(own, part.count) for own in given]), 1)
    if isinstance(first, Gather) and all(
        isinstance(own, Gather) and own.end == first.end for own in varying
    ):
        nodes = first.tensor.size(0)
        return Gather(part, function(*[_rows(own, nodes) for own in given]), first.end)
    if op not in ("linear", "lookup") and all(isinstance(own, Data) for own in varying):
        return Data(part, function(*[_rows(own, part.count) for own in given]))
    if op != "detach" and not torch.is_grad_enabled():
        given = [detached(own) if isinstance(own, Expr) else own for own in given]
    # The op runs later, and by then an optimiser may have changed the weights.
    return Apply(
        op, function, [own.clone() if isinstance(own, Tensor) else own for own in given], option
    )


def cast(expr: Expr, dtype: torch.dtype) -> Expr:
    """Only a cast that loses nothing is known to lowering, which may move it or leave it out."""
    if expr.dtype == dtype:
        return expr
    is_widening = dtype.is_floating_point and torch.promote_types(expr.dtype, dtype) == dtype
    op = "cast" if is_widening and expr.dtype.is_floating_point else "pointwise"
    return apply(op, lambda rows: rows.to(dtype), expr)


def itself(rows: Tensor) -> Tensor:
    return rows


def detached(expr: Expr) -> Expr:
    return apply("detach", Tensor.detach, expr) if expr.leaves else expr


def _rows(operand: Any, count: int) -> Any:
    if isinstance(operand, Constant):
        return operand.tensor if count == 1 else operand.tensor.expand(count, *operand.tail)
    return operand.tensor if isinstance(operand, (Gather, Data)) else operand


def compute(
    expr: Expr,
    rows_of: Callable[[Any], Tensor | None],
    done: Callable[[Apply, Tensor], None] | None = None,
) -> Tensor:
    """Evaluates `expr`. `rows_of` gives each leaf and tensor, and may answer for an `Apply`."""
    return _computed(expr, rows_of, done, {})


def _computed(expr: Any, rows_of: Any, done: Any, shared: dict[int, Tensor]) -> Any:
    if not isinstance(expr, Expr):
        return rows_of(expr) if isinstance(expr, Tensor) else expr
    if id(expr) in shared:
        return shared[id(expr)]
    if (value := rows_of(expr)) is None:
        assert isinstance(expr, Apply)
        value = expr.call(*[_computed(own, rows_of, done, shared) for own in expr.operands])
    if done is not None and isinstance(expr, Apply):
        done(expr, value)
    if expr.uses > 1:
        shared[id(expr)] = value
    return value


def leaf_rows(expr: Any, tensor_of: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Lists all rows of a leaf, reading `tensor_of(its tensor)`."""
    if isinstance(expr, Tensor):
        return tensor_of(expr)
    if isinstance(expr, Gather):
        return expr.part.gather(tensor_of(expr.tensor), expr.end)
    if isinstance(expr, Constant):
        return tensor_of(expr.tensor).expand(expr.part.count, *expr.tail)
    if isinstance(expr, Index):
        return expr.spread(expr.part.edge_index()[expr.end])
    return tensor_of(expr.tensor) if isinstance(expr, Data) else None
