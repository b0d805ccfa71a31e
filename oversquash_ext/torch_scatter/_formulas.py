"""Each function's result for items [E, ...], in steps that any tracer or derivative can follow."""

import math
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import is_exporting_onnx
from oversquash_ext.graph._csr import Segments
from oversquash_ext.ops._by_group import first_extremes, widened
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._rows import FLOAT_TYPES, as_dtype, as_matrix, shaped_like_rows_of
from oversquash_ext.ops._scatter import products, reduce_rows
from oversquash_ext.torch_scatter._request import LIMITS, Request


class Grouping:
    """The steps that need to know which group each item is in."""

    def __init__(self, segments: Segments) -> None:
        self.segments = segments

    def counts(self) -> Tensor:
        return self.segments.counts()

    def sum(self, x: Tensor) -> Tensor:
        if x.dtype in FLOAT_TYPES:
            return shaped_like_rows_of(pool(as_matrix(x), self.segments, "sum"), x)
        if x.is_complex():
            return torch.view_as_complex(self.sum(torch.view_as_real(x.resolve_conj())))
        return reduce_rows(x, self.segments, "sum", None)

    def product(self, x: Tensor) -> Tensor:
        # torch's own is not repeatable on a GPU, and lacks derivatives. But it fixes no size.
        if x.is_floating_point() and not is_exporting_onnx():
            return shaped_like_rows_of(products(as_matrix(x), self.segments), x)
        return reduce_rows(x, self.segments, "mul", None)

    def spread(self, x: Tensor) -> Tensor:
        """Gives each item its group's row."""
        if x.dtype in FLOAT_TYPES:
            return shaped_like_rows_of(broadcast(as_matrix(x), self.segments), x)
        return x.index_select(0, self.segments.segment_of)

    def highest(self, x: Tensor) -> Tensor:
        """Has no gradient, and is -inf for an empty group."""
        return first_extremes(x.detach(), *self.segments, "max", math.inf, True)[0].where(
            _column(self.counts(), x) > 0, -math.inf
        )

    def extreme(self, x: Tensor, request: Request, limit: float) -> tuple[Tensor, Tensor, Any]:
        """The value, whether some item has it, and the first such item."""
        is_csr, count = request.family == "csr", x.size(0)
        best, items = first_extremes(x.detach(), *self.segments, request.kind, limit, is_csr)
        has_winner = items < count
        if x.is_floating_point() and not is_exporting_onnx():  # The gather is for the gradient.
            chosen = x.gather(0, items.clamp(max=count - 1)) if count else x.sum(0)
            best = chosen.where(has_winner, best)
        return best, has_winner, items


def by_formula(
    request: Request, x: Tensor, groups: Grouping, initial: Tensor | None
) -> tuple[Tensor, Any]:
    """Returns the result, and for an extreme the items that attain it. `initial` is `out`."""
    if request.kind in ("max", "min"):
        return _extreme(request, x, groups, initial)
    if request.kind == "gather":
        return groups.spread(x), None
    start = None if initial is None else widened(initial)
    out = as_dtype(_FORMULAS[request.kind](request, widened(x), groups, start), x.dtype)
    return out.nan_to_num(neginf=0.0) if request.kind == "logsumexp" else out, None


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


def _extreme(request: Request, x: Tensor, groups: Grouping, initial: Any) -> tuple[Tensor, Any]:
    is_bounded = initial is None and x.is_floating_point()
    limit = LIMITS[x.dtype, request.family == "csr"] if is_bounded else math.inf
    best, has_winner, items = groups.extreme(x, request, limit)
    if initial is None:
        return best, items
    wins = has_winner & (best > initial if request.kind == "max" else best < initial)
    return best.where(wins, initial), None if items is None else items.where(wins, x.size(0))


def _sum(request: Request, x: Tensor, groups: Grouping, initial: Tensor | None) -> Tensor:
    return groups.sum(x) if initial is None else initial + groups.sum(x)


def _divisors(groups: Grouping, like: Tensor) -> Tensor:
    counts = _column(groups.counts(), like)
    return counts.where(counts > 0, 1)


def _mean(request: Request, x: Tensor, groups: Grouping, initial: Tensor | None) -> Tensor:
    if x.is_floating_point() or x.is_complex():
        return _sum(request, x, groups, initial) / _divisors(groups, x)
    # The mean of small integers fits where their sum does not.
    total, rounding = _sum(request, x.long(), groups, initial), request.integer_rounding
    return total.div(_divisors(groups, x), rounding_mode=rounding)


def _product(request: Request, x: Tensor, groups: Grouping, initial: Tensor | None) -> Tensor:
    if initial is not None:
        return initial * groups.product(x)
    if is_exporting_onnx():  # The graph must also serve an empty x.
        return groups.product(x) * (groups.counts().sum() > 0)
    return groups.product(x) if x.numel() else groups.sum(x)  # torch_scatter gives zeros.


def _centred(x: Tensor, groups: Grouping) -> Tensor:
    top = groups.highest(x)
    return x - groups.spread(top.where(top > -math.inf, 0))


def _softmax(request: Request, x: Tensor, groups: Grouping, initial: None) -> Tensor:
    terms = _centred(x, groups).exp()
    return terms / groups.spread(groups.sum(terms))


def _log_softmax(request: Request, x: Tensor, groups: Grouping, initial: None) -> Tensor:
    centred = _centred(x, groups)
    return centred - groups.spread((groups.sum(centred.exp()) + request.option).log())


def _logsumexp(request: Request, x: Tensor, groups: Grouping, initial: Tensor | None) -> Tensor:
    x = x.masked_fill(x.isnan(), -math.inf)
    top = groups.highest(x)
    is_finite = top.isfinite()
    shift = top.where(is_finite, 0)
    total = groups.sum((x.masked_fill(x == math.inf, -math.inf) - groups.spread(shift)).exp())
    if initial is not None:
        total = total + (initial - shift).exp()
    # A group without a finite maximum gives that maximum, and no gradient.
    return ((total.where(is_finite, 1) + request.option).log() + shift).where(is_finite, top)


def _squares(request: Request, x: Tensor, groups: Grouping, initial: Tensor | None) -> Tensor:
    distances = x - groups.spread(_mean(request, x, groups, None))
    return _sum(request, distances * distances, groups, initial)


def std_divisors(counts: Tensor, is_unbiased: float, like: Tensor) -> Tensor:
    return _column((counts - int(is_unbiased)).clamp_(min=1).to(like.dtype) + 1e-6, like)


def _std(request: Request, x: Tensor, groups: Grouping, initial: Tensor | None) -> Tensor:
    """Its gradient is zero where a group has no spread, as that of `torch.std` is."""
    squares = _squares(request, x, groups, initial)
    variance = squares / std_divisors(groups.counts(), request.option, squares)
    is_flat = variance == 0
    return variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)


_FORMULAS: dict[str, Any] = {
    "sum": _sum,
    "mean": _mean,
    "mul": _product,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "squares": _squares,
    "std": _std,
}
