"""Each function in a kernel or two, for plain floating tensors in eager code.

These are bare autograd Functions, since on 100 rows a registered op would cost more than its work.
A backward pass that is itself differentiated or transformed follows the formulas.
"""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import bare_apply, is_plain
from oversquash_ext.ops._by_group import (
    Groups,
    as_segments,
    spread,
    sum_groups,
    summarize,
    widened,
)
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._rows import as_dtype, as_matrix, shaped_like_rows_of
from oversquash_ext.torch_scatter._formulas import Grouping, by_formula, std_divisors
from oversquash_ext.torch_scatter._request import LIMITS, Request


def fused(family: str, kind: str, option: float, x: Tensor, groups: Groups) -> tuple[Tensor, Any]:
    """Returns what `by_formula` does."""
    if kind in ("sum", "mean", "gather"):
        run = _sums if x.requires_grad else sum_groups
        return run(x, groups, kind == "mean", kind == "gather"), None
    if kind in ("max", "min"):
        return _extremes(x, groups, kind, family == "csr")
    return _smooth(x, groups, Request(family, kind, option)), None


def _suits_kernels(grad: Tensor) -> bool:
    return not torch.is_grad_enabled() and is_plain(grad)


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups, is_mean: bool, transposed: bool) -> Tensor:
        ctx.call = groups, is_mean, transposed
        return sum_groups(x, groups, is_mean, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        groups, is_mean, transposed = ctx.call
        if _suits_kernels(grad):
            return sum_groups(grad, groups, is_mean, not transposed), None, None, None
        segments, rows = as_segments(groups), as_matrix(grad)
        if is_mean:
            rows = rows / segments.counts().clamp(min=1).unsqueeze(1)
        rows = pool(rows, segments, "sum") if transposed else broadcast(rows, segments)
        return shaped_like_rows_of(rows, grad), None, None, None


class _Extremes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, groups: Groups, kind: str, is_csr: bool
    ) -> tuple[Tensor, Tensor]:
        best, items = summarize(x, groups, kind, LIMITS[x.dtype, is_csr], is_csr)
        ctx.groups, ctx.count = groups, x.size(0)
        ctx.save_for_backward(items)
        ctx.set_materialize_grads(False)
        return as_dtype(best, x.dtype), items

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, None, None, None]:
        (items,) = ctx.saved_tensors
        if grad is None:
            return None, None, None, None
        if _suits_kernels(grad):
            return spread("to_winner", ctx.groups, widened(grad), items), None, None, None
        padded = grad.new_zeros(ctx.count + 1, *grad.shape[1:]).scatter(0, items, grad)
        return padded[:-1], None, None, None


class _Smooth(torch.autograd.Function):
    """Saves its input and two values for each group, so the result may change in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups, request: Request) -> Tensor:
        out, *kept = _STEPS[request.kind][0](widened(x), groups, request.option)
        ctx.call = groups, request
        ctx.save_for_backward(x, *kept)
        out = as_dtype(out, x.dtype)
        return out.nan_to_num_(neginf=0.0) if request.kind == "logsumexp" else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (groups, request), (x, *kept) = ctx.call, ctx.saved_tensors
        if _suits_kernels(grad):
            return _STEPS[request.kind][1](widened(grad), widened(x), groups, *kept), None, None
        with torch.enable_grad():
            out, _ = by_formula(request, x, Grouping(as_segments(groups)), None)
        return (
            torch.autograd.grad(out, x, grad, create_graph=torch.is_grad_enabled())[0],
            None,
            None,
        )


_sums, _extremes, _smooth = map(bare_apply, (_Sums, _Extremes, _Smooth))


def _softmax(x: Tensor, groups: Groups, _: float) -> tuple[Tensor, ...]:
    top, total = summarize(x, groups, "softmax")
    scale = total.reciprocal_()
    return spread("exp_plus", groups, top, scale, x), top, scale


def _softmax_grad(grad: Tensor, x: Tensor, groups: Groups, top: Tensor, scale: Tensor) -> Tensor:
    weighted = spread("exp_times", groups, top, scale, x, grad)
    return _log_softmax_grad(weighted, x, groups, top, scale)


def _log_softmax(x: Tensor, groups: Groups, eps: float) -> tuple[Tensor, ...]:
    top, total = summarize(x, groups, "softmax")
    return spread("shifted", groups, top, total.add_(eps).log(), x), top, total.reciprocal_()


def _log_softmax_grad(
    grad: Tensor, x: Tensor, groups: Groups, top: Tensor, scale: Tensor
) -> Tensor:
    shares = sum_groups(grad, groups, False, False).mul_(scale).neg_()
    return spread("exp_plus", groups, top, shares, x, grad)


def _logsumexp(x: Tensor, groups: Groups, eps: float) -> tuple[Tensor, ...]:
    top, total = summarize(x, groups, "logsumexp")
    return total.add_(eps).log().add_(top), top, total


def _logsumexp_grad(grad: Tensor, x: Tensor, groups: Groups, top: Tensor, total: Tensor) -> Tensor:
    return spread("exp_of_numbers", groups, top, grad / total, x)


def _std(x: Tensor, groups: Groups, is_unbiased: float) -> tuple[Tensor, ...]:
    mean, squares = summarize(x, groups, "moments")
    counts = sum_groups(x.new_ones(x.size(0)), groups, False, False)
    divisors = std_divisors(counts, is_unbiased, x)
    std = squares.div_(divisors).sqrt_()
    return std, mean, (std * divisors).reciprocal_().nan_to_num_(torch.nan, posinf=0.0)


def _std_grad(grad: Tensor, x: Tensor, groups: Groups, mean: Tensor, scale: Tensor) -> Tensor:
    return spread("scaled", groups, mean, grad * scale, x)


def _product(x: Tensor, groups: Groups, _: float) -> tuple[Tensor, ...]:
    product, zeros = summarize(x, groups, "factors")
    out = torch.eq(zeros, 0, out=torch.empty_like(zeros)).mul_(product)
    return out if x.numel() else out.zero_(), product, zeros


def _product_grad(
    grad: Tensor, x: Tensor, groups: Groups, product: Tensor, zeros: Tensor
) -> Tensor:
    return spread("other_factors", groups, grad * product, zeros, x)


_STEPS: dict[str, tuple[Any, Any]] = {
    "softmax": (_softmax, _softmax_grad),
    "log_softmax": (_log_softmax, _log_softmax_grad),
    "logsumexp": (_logsumexp, _logsumexp_grad),
    "std": (_std, _std_grad),
    "mul": (_product, _product_grad),
}
