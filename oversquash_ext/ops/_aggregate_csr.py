"""The registered ops `aggregate` and `edge_dot`, which are each other's derivatives.

Both are derivatives of F = Σ_e Σ_c share[e, c] · weight[e] · y[target(e), c] · x[source(e), c].
`aggregate` is ∂F/∂y, `aggregate` transposed is ∂F/∂x, and `edge_dot` is ∂F/∂weight, so derivatives
of any order stay among the three. The share is 1 for "sum" and 1 / degree for "mean". For "tied" it
is 1 where an edge attained an earlier maximum or minimum, and 0 elsewhere.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from oversquash_ext import _library, _native
from oversquash_ext._library import Grads, Needs, bilinear_jvp
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.ops._arrays import by_source, by_target
from oversquash_ext.ops._rows import as_dtype, dense_rows, dense_vector
from oversquash_ext.reference import accumulator


class Ties(NamedTuple):
    """The inputs and the result of an earlier maximum or minimum."""

    x: Tensor
    weight: Tensor | None
    best: Tensor


def _aggregate(
    x: Tensor, weight: Tensor | None, reduce: str, transposed: bool, csr: CsrCsc, ties: Ties | None
) -> Tensor:
    """Reduces `x` [sources, C] into the targets or, transposed, [targets, C] into the sources."""
    out = _empty_rows(x, weight, reduce, transposed, csr)
    rows = by_source(csr) if transposed else by_target(csr)
    x, weight = dense_rows(x), dense_vector(weight)
    _native.binary.aggregate(out, x, weight, rows, reduce, transposed, csr.target_ptr, _dense(ties))
    return out


def _empty_rows(
    x: Tensor, weight: Tensor | None, reduce: str, transposed: bool, csr: CsrCsc, *_: object
) -> Tensor:
    ptr, index = (csr.source_ptr, csr.targets) if transposed else (csr.target_ptr, csr.sources)
    return x.new_empty(index.size(0) if ptr is None else ptr.size(0) - 1, x.size(-1))


def _dense(ties: Ties | None) -> tuple[Tensor | None, ...]:
    if ties is None:
        return None, None, None
    return dense_rows(ties.x), dense_vector(ties.weight), dense_rows(ties.best)


def _aggregate_save(
    out: Tensor, x: Tensor, weight: Tensor | None, reduce: str, *others: object
) -> tuple[object, ...]:
    if reduce in ("max", "min"):
        return x, weight, reduce, *others, *_library.keep(out)
    return x if weight is not None and weight.requires_grad else None, weight, reduce, *others


def _aggregate_backward(
    grad: Tensor,
    needs: Needs,
    x: Tensor,
    weight: Tensor | None,
    reduce: str,
    transposed: bool,
    csr: CsrCsc,
    ties: Ties | None,
    out: Tensor | None = None,
    is_changed: Callable[[], bool] = lambda: False,
) -> Grads:
    (needs_x, needs_weight, *_), dtype = needs, grad.dtype
    if out is not None:
        x = as_dtype(x, accumulator(dtype))
        ties, counts = _find_ties(x, weight, reduce, csr, None if is_changed() else out)
        grad, reduce = grad / counts, "tied"
    grad_x = grad_weight = None
    if needs_x:
        grad_x = as_dtype(aggregate_csr(grad, weight, reduce, not transposed, csr, ties), dtype)
    if needs_weight:
        at_targets, at_sources = (x, grad) if transposed else (grad, x)
        grad_weight = _edge_dot_op(at_targets, at_sources, reduce, csr, ties)
    return grad_x, grad_weight


def _aggregate_jvp(
    tangents: Grads,
    x: Tensor,
    weight: Tensor | None,
    reduce: str,
    transposed: bool,
    csr: CsrCsc,
    ties: Ties | None,
) -> Tensor:
    if reduce not in ("max", "min"):
        return bilinear_jvp(aggregate_csr, tangents, x, weight, reduce, transposed, csr, ties)
    wide = x.to(accumulator(x.dtype))
    tangents = [None if part is None else part.to(wide.dtype) for part in tangents]
    ties, counts = _find_ties(wide, weight, reduce, csr, None)
    sums = bilinear_jvp(aggregate_csr, tangents, wide, weight, "tied", False, csr, ties)
    return (sums / counts).to(x.dtype)


def _find_ties(
    x: Tensor, weight: Tensor | None, reduce: str, csr: CsrCsc, best: Tensor | None
) -> tuple[Ties, Tensor]:
    """Also counts the edges that attain each extreme. `x` has its accumulator's type."""
    x, weight = x.detach(), None if weight is None else weight.detach()
    # Rounded to 16 bits, an extreme no longer equals any product.
    if best is None or (weight is not None and best.dtype != x.dtype):
        best = aggregate_csr(x, weight, reduce, False, csr, None)
    ties, ones = Ties(x, weight, as_dtype(best, x.dtype)), x.new_ones(1, x.size(1)).expand(x.shape)
    return ties, aggregate_csr(ones, None, "tied", False, csr, ties).clamp_min_(1)


def _edge_dot(
    at_targets: Tensor, at_sources: Tensor, reduce: str, csr: CsrCsc, ties: Ties | None
) -> Tensor:
    """For each edge, the dot product of the rows at its two ends, times its share."""
    out = _empty_edges(at_targets, at_sources, reduce, csr)
    if at_sources.numel() == 0:
        out.zero_()
    at_targets, at_sources = dense_rows(at_targets), dense_rows(at_sources)
    _native.binary.edge_dot(out, at_targets, at_sources, by_target(csr), reduce, _dense(ties))
    return out


def _empty_edges(
    at_targets: Tensor, at_sources: Tensor, reduce: str, csr: CsrCsc, *_: object
) -> Tensor:
    return at_sources.new_empty(csr.sources.shape, dtype=accumulator(at_sources.dtype))


def _edge_dot_backward(
    grad: Tensor,
    needs: Needs,
    at_targets: Tensor,
    at_sources: Tensor,
    reduce: str,
    csr: CsrCsc,
    ties: Ties | None,
) -> Grads:
    needs_targets, needs_sources, *_ = needs
    return (
        aggregate_csr(at_sources, grad, reduce, False, csr, ties) if needs_targets else None,
        aggregate_csr(at_targets, grad, reduce, True, csr, ties) if needs_sources else None,
    )


aggregate_csr = _library.define_differentiable(
    "aggregate",
    _aggregate,
    _empty_rows,
    _aggregate_backward,
    _aggregate_jvp,
    save=_aggregate_save,
    by_channel=("x", "ties_x", "ties_best"),
)
_edge_dot_op: Callable[..., Tensor] = _library.define_differentiable(
    "edge_dot",
    _edge_dot,
    _empty_edges,
    _edge_dot_backward,
    lambda *args: bilinear_jvp(_edge_dot_op, *args),
)
