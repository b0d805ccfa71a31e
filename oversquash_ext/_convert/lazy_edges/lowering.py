"""Reduces an expression over one part's edges, by the cheapest of our ops that is exact."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from functools import reduce as fold
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oversquash_ext._convert.lazy_edges import methods
from oversquash_ext._convert.lazy_edges.algebra import (
    Divisor,
    factors_of,
    is_uniform,
    narrowed,
    op_of,
    operand_of,
    plus,
    product,
    reshaped,
    terms_of,
    undetached,
    uniform_value,
    unshaped,
)
from oversquash_ext._convert.lazy_edges.expression import Expr, Gather, cast
from oversquash_ext._convert.lazy_edges.fusion import (
    evaluate,
    fits_kernel,
    gains_by_kernel,
    message_term,
)
from oversquash_ext._convert.lazy_edges.parts import AllPairs, Loops, gathered
from oversquash_ext._convert.lazy_edges.tiles import reduce_in_tiles
from oversquash_ext._layers.neighbours import Reduce, reduce_sources
from oversquash_ext.ops import aggregate, aggregate_messages, film_sum
from oversquash_ext.ops._aggregate_complete import count_ties
from oversquash_ext.ops._film_sum import ACTIVATIONS
from oversquash_ext.ops._gated_sum import gated_sum
from oversquash_ext.ops._rows import as_dtype, as_matrix
from oversquash_ext.reference import accumulator

_MONOTONIC = ("relu", "leaky_relu", "elu", "tanh", "sigmoid", "softplus")
# An outer product, as of a direction and a feature, is summed one component at a time.
_MOST_COMPONENTS = 9


class Lowering:
    """Reduces into the nodes at `end`, in `dtype`'s accumulator, and notes each method in `log`.

    A result only broadcasts to its shape. An extreme of no edges is any finite value.
    """

    def __init__(self, part: Any, end: int, dtype: torch.dtype, log: set[methods.Method]) -> None:
        self.part, self.end, self.log = part, end, log
        self.dtype = accumulator(dtype) if dtype.is_floating_point else torch.float64
        self.is_pairs = isinstance(part, AllPairs)
        self.needs_tiles = self.is_pairs and not part.has_graph

    def sum(self, factors: Sequence[Any], dims: int) -> Tensor:
        """Sums a product, whose rows have `dims` dimensions."""
        uniform, own, far, others = self.sort(factors)
        # In 16 bits, a reciprocal or a product of some of the factors could overflow.
        varying = [self._product([one]) if isinstance(one, Divisor) else one for one in others]
        varying += [self._product(far)] if far else []
        outer = [*own, *uniform]
        scales = [self._at_nodes(one) for one in outer if not isinstance(one, Divisor)]
        divisors = [self._at_nodes(one.operand) for one in outer if isinstance(one, Divisor)]
        is_sole_edge = isinstance(self.part, Loops) and any(isinstance(one, Gather) for one in own)
        if varying or not is_sole_edge:
            scales.append(self._sum_of_varying(varying, dims))
        # Narrow factors meet first, so that the wide ones are read once.
        by_size = sorted(scales, key=lambda one: getattr(one, "nbytes", 0))
        return fold(operator.truediv, divisors, fold(operator.mul, by_size))

    def _product(self, factors: list[Any]) -> Expr:
        def widened(factor: Any) -> Any:
            wide = cast(operand_of(factor), self.dtype)
            return Divisor(wide) if isinstance(factor, Divisor) else wide

        return product(list(map(widened, factors)))

    def sort(self, factors: Sequence[Any]) -> tuple[list[Any], ...]:
        """Returns the constant factors, those of the target, those of the source, and the rest."""
        kinds: tuple[list[Any], ...] = [], [], [], []
        for factor in factors:
            operand = operand_of(factor)
            end = 1 + self._is_far(operand) if isinstance(operand, Gather) else 3
            kinds[0 if is_uniform(operand) else end].append(factor)
        return kinds

    def _is_same_for_each_edge(self, operand: Any) -> bool:
        return is_uniform(operand) or (isinstance(operand, Gather) and not self._is_far(operand))

    def _is_far(self, gather: Gather) -> bool:
        return gather.end != self.end and not isinstance(self.part, Loops)

    def _at_nodes(self, operand: Any) -> Any:
        value = operand.tensor if isinstance(operand, Gather) else uniform_value(operand)
        return as_dtype(value, self.dtype) if isinstance(value, Tensor) else value

    def _sum_of_varying(self, factors: list[Any], dims: int) -> Tensor:
        if not factors:
            return self.part.degrees(self.end).to(self.dtype).view(-1, *[1] * dims)
        if len(factors) == 1 and isinstance(factors[0], Gather):
            return self._aggregate(factors[0], "sum")
        *weights, widest = sorted(factors, key=operator.attrgetter("width"))
        # Over all pairs, each further sum would compute the weights again.
        is_cheap = all(isinstance(own, Gather) for own in weights) or not self.is_pairs
        if is_cheap and all(own.width == 1 for own in weights):
            weight = [product(weights)] if weights else []
            if (out := self._distributed(undetached(widest), weight)) is not None:
                return out
        fused = self._on_pairs(factors) if self.is_pairs else self._on_edges(factors, "sum")
        return self.row_by_row(product(factors), "sum") if fused is None else fused

    def _distributed(self, expr: Any, weight: list[Expr]) -> Tensor | None:
        """Moves a linear op behind the sum. `weight` may hold a number for each edge."""

        def total(*inner: Any) -> Tensor:
            dims = len(inner[0].tail) if inner and isinstance(inner[0], Expr) else len(expr.tail)
            given = [*inner, *(reshaped(own, (1,) * dims) for own in weight)]
            return self.sum([factor for own in given for factor in factors_of(own)], dims)

        op = op_of(expr)
        if op == "detach" and not any(own.leaves for own in weight):
            with torch.no_grad():
                return total(expr.operands[0])
        if op == "linear":
            rows, matrix, bias = expr.operands
            out = functional.linear(self._whole(total(rows), rows), as_dtype(matrix, self.dtype))
            return out if bias is None else out.addcmul(total(), as_dtype(bias, self.dtype))
        if op == "reshape":
            return self._whole(total(*expr.operands), *expr.operands).reshape(-1, *expr.tail)
        if op == "cast":
            return total(*expr.operands)
        if op == "cat":
            return torch.cat([self._whole(total(own), own) for own in expr.operands], expr.option)
        terms = terms_of(expr)
        return None if terms[0] is expr else fold(torch.add, map(total, terms))

    def _whole(self, out: Tensor, expr: Expr) -> Tensor:
        shape = self.part.sizes[self.end], *expr.tail
        return out if out.shape == shape else out.expand(shape)

    def _aggregate(self, far: Gather, reduce: str, weight: Tensor | None = None) -> Tensor:
        if self.needs_tiles:
            return self.row_by_row(far, reduce)
        self.log.add(methods.POOL if self.is_pairs else methods.AGGREGATE)
        return aggregate(self._at_nodes(far), self.part.graph(self.end), reduce, weight)

    def _on_edges(self, factors: list[Any], reduce: str) -> Tensor | None:
        tail = tuple(map(max, zip(*(own.tail for own in factors), strict=True)))
        full = [own for own in factors if own.tail == tail]
        weights = [own for own in factors if own.tail != tail]
        if not full:
            return self._outer_product(factors, tail) if reduce == "sum" else None
        weight = product(weights) if weights else None
        if weight is not None and not _is_by_head(weight.tail, tail):
            return self._outer_product(factors, tail) if reduce == "sum" else None
        is_far = isinstance(full[0], Gather) and self._is_far(full[0])
        if is_far and len(full) == 1 and weight is not None and weight.width == 1:
            return self._aggregate(full[0], reduce, self._rows(weight).reshape(-1))
        if not fits_kernel(self.part, tail, self.dtype):
            return None
        if len(full) == 1 and weight is None and not gains_by_kernel(full[0]):
            return None
        full.sort(key=gains_by_kernel, reverse=True)
        given = full if len(full) <= 2 else [full[0], product(full[1:])]
        value, *gate = (message_term(own, self.part, self.end, tail, self.dtype) for own in given)
        self.log.add(methods.FUSED_MESSAGES)
        out = aggregate_messages(
            value,
            self.part.graph(self.end),
            reduce,
            gate=gate[0] if gate else None,
            edge_weight=None if weight is None else as_matrix(self._rows(weight)),
        )
        return out.view(-1, *tail) if len(tail) > 1 else out

    def _outer_product(self, factors: list[Any], tail: tuple[int, ...]) -> Tensor | None:
        if len(tail) != 2 or not 1 < min(tail) <= _MOST_COMPONENTS:
            return None
        dim = 1 + tail.index(min(tail))
        parts = [
            self._sum_of_varying([_component(own, dim, place) for own in factors], 1)
            for place in range(min(tail))
        ]
        return torch.stack([own.expand(-1, max(tail)) for own in parts], dim)

    def _on_pairs(self, factors: list[Any]) -> Tensor | None:
        *_, far, inner = self.sort(factors)
        activated = unshaped(inner[0])
        if self.needs_tiles or len(inner) > 1 or op_of(activated) != "activation":
            return None
        (name, slope), tail = activated.option, inner[0].tail
        ends = self.both_ends(activated.operands[0])
        if ends is None or name not in ACTIVATIONS:
            return None
        (target, source), pairs = map(as_matrix, ends), self.part.graph(self.end)
        if not far:
            out = film_sum(source, None, target, pairs, name, slope)
        elif name == "sigmoid" and far[0].tail == tail:
            out = gated_sum(target, source, as_matrix(self._at_nodes(far[0])), pairs)
        else:
            return None
        self.log.add(methods.FUSED_PAIRS)
        return out.view(-1, *tail) if len(tail) != 1 else out

    def both_ends(self, expr: Expr) -> tuple[Tensor, Tensor] | None:
        """Writes `expr` as a row of the target plus a row of the source, if it is that."""
        terms = terms_of(expr)
        own = [term for term in terms if self._is_same_for_each_edge(term)]
        far = [term for term in terms if isinstance(term, Gather) and term.end != self.end]
        has_both = far and any(isinstance(one, Gather) for one in own)
        if not has_both or len(own) + len(far) < len(terms):
            return None
        target, source = (fold(operator.add, map(self._at_nodes, one)) for one in (own, far))
        return self._whole(target, expr), source.expand(-1, *expr.tail)

    def extreme(self, expr: Any, reduce: str, counts_ties: bool = False) -> Tensor:
        """Returns the maximum or minimum, or else how many edges attain it."""
        op = op_of(expr := undetached(expr))
        inner = partial(self.extreme, reduce=reduce, counts_ties=counts_ties)
        if self._is_same_for_each_edge(expr):
            return self._sum_of_varying([], len(expr.tail)) if counts_ties else self._at_nodes(expr)
        if isinstance(expr, Gather) and not counts_ties:
            return self._aggregate(expr, reduce)
        if isinstance(expr, Gather) and self.is_pairs and not self.needs_tiles:
            rows = as_matrix(self._at_nodes(expr))
            return count_ties(rows, reduce, self.part.graph(self.end)).view(-1, *expr.tail)
        if op == "detach":
            with torch.no_grad():
                return inner(expr.operands[0])
        if op == "activation" and expr.option[0] in _MONOTONIC and expr.option[1] >= 0:
            return inner(*expr.operands) if counts_ties else expr.function(inner(*expr.operands))
        if op in ("reshape", "cat"):
            return expr.function(*(self._whole(inner(own), own) for own in expr.operands))
        terms = terms_of(expr)
        shifts = [self._at_nodes(own) for own in terms if self._is_same_for_each_edge(own)]
        # A score is computed anyway, for its softmax.
        is_cheap = self.is_pairs or fits_kernel(self.part, expr.tail, self.dtype)
        if shifts and (is_cheap or len(terms) == len(shifts) + 1):
            rest = fold(plus, [own for own in terms if not self._is_same_for_each_edge(own)])
            return inner(rest) if counts_ties else fold(operator.add, shifts, inner(rest))
        if counts_ties:
            return self.row_by_row(expr, partial(_count_tied_rows, reduce))
        factors = factors_of(expr)
        is_plain = not self.is_pairs and all(isinstance(own, Expr) for own in factors)
        fused = self._on_edges(factors, reduce) if is_plain else None
        return self.row_by_row(expr, reduce) if fused is None else fused

    def _rows(self, expr: Expr) -> Tensor:
        return as_dtype(evaluate(expr), self.dtype)

    def row_by_row(self, expr: Expr, reduce: Reduce) -> Tensor:
        if self.is_pairs and expr.known() is None:
            self.log.add(methods.TILES)
            return reduce_in_tiles(expr, self.part, self.end, reduce, self.dtype)
        self.log.add(methods.MESSAGES if expr.width > methods.SCALARS else methods.AGGREGATE)
        return reduce_sources(self._rows(expr), self.part.segments(self.end), reduce)


def _count_tied_rows(reduce: str, rows: Tensor, segments: Any) -> Tensor:
    is_tied = rows == gathered(reduce_sources(rows, segments, reduce), segments)
    return reduce_sources(is_tied.to(rows.dtype), segments, "sum")


def _is_by_head(weight: Sequence[int], tail: Sequence[int]) -> bool:
    """Whether each weight spans adjacent channels."""
    dims = max((place + 1 for place, size in enumerate(weight) if size > 1), default=0)
    return math.prod(weight) == math.prod(tail[:dims])


def _component(expr: Expr, dim: int, place: int) -> Expr:
    rest = (expr.tail[2 - dim],)
    return reshaped(expr if expr.tail[dim - 1] == 1 else narrowed(expr, dim, place, 1), rest)
