from typing import Any

import torch
from torch import Tensor

from oversquash_ext.training import _ranks as ranks


class BatchNorm(torch.nn.BatchNorm1d):
    """BatchNorm over the rows of all ranks, where a row may stand for several nodes.

    torch's SyncBatchNorm takes no weights, and runs on GPUs only.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    # The loop sets it while the ranks hold different parts of one batch.
    spans_ranks = False

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        # torch refuses to train on one row, which a small last batch may be.
        if not self.training or (counts is None and not self.spans_ranks and x.size(0) > 1):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            x = x.to(self.weight.dtype)
            counts = x.new_ones(x.size(0)) if counts is None else counts.to(x)
            return _WeightedNorm.apply(x, self.weight, self.bias, counts, self)


class _WeightedNorm(torch.autograd.Function):
    """BatchNorm of weighted rows, in half the passes and less memory than plain autograd."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, counts: Tensor, norm: BatchNorm
    ) -> Tensor:
        ctx.eps = norm.eps
        ctx.total = total = ranks.total if norm.spans_ranks else lambda values: values
        nodes = total(counts.sum()).clamp(min=1)
        shares = counts / nodes
        mean = total(shares @ x)
        centred = x - mean
        squares = centred * centred
        variance = total(shares @ squares)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (nodes / (nodes - 1).clamp(min=1)), norm.momentum)
        norm.num_batches_tracked += 1
        ctx.save_for_backward(centred, shares, weight, variance)
        return torch.addcmul(bias, centred, weight * (variance + norm.eps).rsqrt(), out=squares)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        centred, shares, weight, variance = ctx.saved_tensors
        inverse = (variance + ctx.eps).rsqrt()
        scale = weight * inverse
        scratch = grad * centred
        grad_weight, grad_bias = scratch.sum(0) * inverse, grad.sum(0)
        # Through the statistics, each row gets its share of the whole batch's gradient.
        through_mean, through_variance = ctx.total(torch.stack([grad_bias, grad_weight * inverse]))
        torch.addcmul(-scale * through_mean, centred, -scale * through_variance, out=scratch)
        grad_x = scratch.mul_(shares.unsqueeze(1)).addcmul_(grad, scale)
        return grad_x, grad_weight, grad_bias, None, None
