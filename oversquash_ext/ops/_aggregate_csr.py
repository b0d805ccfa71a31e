"""The registered ops `aggregate` and `edge_dot`, which are each other's gradients.

Both are derivatives of F = Σ_e Σ_c share[e, c] · weight[e] · y[target(e), c] · x[source(e), c].
`aggregate` is ∂F/∂y, `aggregate` transposed is ∂F/∂x, and `edge_dot` is ∂F/∂weight, so gradients
of any order stay among the three. The share is 1 for "sum" and 1 / degree for "mean". For "tied" it
is 1 where an edge attained an earlier maximum or minimum, and 0 elsewhere.
"""

from typing import Any

from torch import Tensor

from oversquash_ext import _library, _native
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.ops._rows import as_dtype, dense_rows, dense_vector
from oversquash_ext.reference import accumulator

# The x, weight and result of an earlier maximum or minimum.
Ties = tuple[Tensor | None, Tensor | None, Tensor | None]
_NO_TIES: Ties = (None, None, None)

_SHARED_SCHEMA = (
    "Tensor? target_ptr, Tensor sources, Tensor? edge_by_target, "
    "Tensor? source_ptr, Tensor targets, Tensor? edge_by_source, "
    "Tensor? tie_x, Tensor? tie_weight, Tensor? tie_best"
)
_NO_SHARED_GRADS = (None,) * 9


def aggregate_csr(
    x: Tensor,
    csr: CsrCsc,
    reduce: str,
    weight: Tensor | None = None,
    *,
    transposed: bool = False,
    ties: Ties = _NO_TIES,
) -> Tensor:
    """Reduces `x` [sources, C] into the targets or, transposed, [targets, C] into the sources."""
    return _aggregate_op(x, weight, reduce, transposed, *csr, *ties)


def _empty_output(x: Tensor, ptr: Tensor | None, index: Tensor) -> Tensor:
    return x.new_empty(index.size(0) if ptr is None else ptr.size(0) - 1, x.size(-1))


def _dense_ties(x: Tensor | None, weight: Tensor | None, best: Tensor | None) -> Ties:
    if x is None or best is None:
        return _NO_TIES
    return dense_rows(x), dense_vector(weight), dense_rows(best)


def _aggregate(
    x: Tensor, weight: Tensor | None, reduce: str, transposed: bool, *shared: Any
) -> Tensor:
    csr = shared[3:6] if transposed else shared[:3]
    out = _empty_output(x, csr[0], csr[1])
    ties = _dense_ties(*shared[6:])
    _native.binary.aggregate(
        out, dense_rows(x), dense_vector(weight), csr, reduce, transposed, shared[0], ties
    )
    return out


def _aggregate_fake(
    x: Tensor, weight: Tensor | None, reduce: str, transposed: bool, *shared: Any
) -> Tensor:
    return _empty_output(x, *(shared[3:5] if transposed else shared[:2]))


def _aggregate_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.reduce, ctx.transposed, *shared = inputs
    is_extreme = ctx.reduce in ("max", "min")
    needs_x = is_extreme or (weight is not None and weight.requires_grad)
    ctx.save_for_backward(x if needs_x else None, weight, output if is_extreme else None, *shared)


def _aggregate_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, best, *shared = ctx.saved_tensors
    csr, ties, reduce, dtype = CsrCsc(*shared[:6]), tuple(shared[6:]), ctx.reduce, grad.dtype
    if best is not None:
        x = x.to(accumulator(dtype))
        ties = _find_ties(x, weight, best, csr, reduce)
        grad = grad / _count_ties(x, csr, ties)
        reduce = "tied"

    grad_x = grad_weight = None
    if ctx.needs_input_grad[0]:
        sums = aggregate_csr(grad, csr, reduce, weight, transposed=not ctx.transposed, ties=ties)
        grad_x = as_dtype(sums, dtype)
    if weight is not None and ctx.needs_input_grad[1]:
        at_targets, at_sources = (x, grad) if ctx.transposed else (grad, x)
        grad_weight = _edge_dot_op(at_targets, at_sources, reduce, *csr, *ties)
    return grad_x, grad_weight, None, None, *_NO_SHARED_GRADS


def _find_ties(x: Tensor, weight: Tensor | None, best: Tensor, csr: CsrCsc, reduce: str) -> Ties:
    x = x.detach()
    if weight is None:
        return x, None, best.detach().to(x.dtype)
    weight = weight.detach()
    if best.dtype != x.dtype:  # Rounded to 16 bits, it no longer equals any product.
        best = aggregate_csr(x, csr, reduce, weight)
    return x, weight, best.detach()


def _count_ties(x: Tensor, csr: CsrCsc, ties: Ties) -> Tensor:
    ones = x.new_ones(1, x.size(1)).expand(x.shape)
    return aggregate_csr(ones, csr, "tied", ties=ties).clamp_min_(1)


def _edge_dot(at_targets: Tensor, at_sources: Tensor, reduce: str, *shared: Any) -> Tensor:
    out = _edge_dot_fake(at_targets, at_sources, reduce, *shared)
    if at_sources.numel() == 0:
        out.zero_()
    ties = _dense_ties(*shared[6:])
    _native.binary.edge_dot(
        out, dense_rows(at_targets), dense_rows(at_sources), shared[:3], reduce, ties
    )
    return out


def _edge_dot_fake(at_targets: Tensor, at_sources: Tensor, reduce: str, *shared: Any) -> Tensor:
    return at_sources.new_empty(shared[1].shape, dtype=accumulator(at_sources.dtype))


def _edge_dot_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    at_targets, at_sources, ctx.reduce, *shared = inputs
    ctx.save_for_backward(at_targets, at_sources, *shared)


def _edge_dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    at_targets, at_sources, *shared = ctx.saved_tensors
    grad_targets = grad_sources = None
    if ctx.needs_input_grad[0]:
        grad_targets = _aggregate_op(at_sources, grad, ctx.reduce, False, *shared)
    if ctx.needs_input_grad[1]:
        grad_sources = _aggregate_op(at_targets, grad, ctx.reduce, True, *shared)
    return grad_targets, grad_sources, None, *_NO_SHARED_GRADS


_aggregate_op = _library.define_differentiable(
    f"aggregate(Tensor x, Tensor? weight, str reduce, bool transposed, {_SHARED_SCHEMA}) -> Tensor",
    _aggregate,
    _aggregate_fake,
    _aggregate_save,
    _aggregate_backward,
    by_channel=("x", "tie_x", "tie_best"),
)
_edge_dot_op = _library.define_differentiable(
    f"edge_dot(Tensor at_targets, Tensor at_sources, str reduce, {_SHARED_SCHEMA}) -> Tensor",
    _edge_dot,
    _edge_dot_fake,
    _edge_dot_save,
    _edge_dot_backward,
)
