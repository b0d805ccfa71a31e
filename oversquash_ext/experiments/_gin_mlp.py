from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from oversquash_ext import _native
from oversquash_ext._compat.dispatch import bare_apply
from oversquash_ext.ops._rows import dense_rows, dense_vector
from oversquash_ext.training._batch_norm import BatchNorm


class GinMlp(Module):
    """Linear, BatchNorm and ReLU, twice. `counts` is how many nodes each row stands for."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.lin1, self.norm1 = Linear(inputs, width), BatchNorm(width)
        self.lin2, self.norm2 = Linear(width, width), BatchNorm(width)

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        is_plain_cpu = x.is_cpu and not torch.is_autocast_enabled("cpu") and x.size(0) > 0
        for lin, norm in ((self.lin1, self.norm1), (self.lin2, self.norm2)):
            if self.training and is_plain_cpu and not norm.spans_ranks:
                x = _fused_stage(x, lin.weight, lin.bias, norm.weight, norm.bias, counts, norm)
            else:
                x = norm(lin(x), counts).relu_()
        return x


class _FusedStage(torch.autograd.Function):
    """Linear, BatchNorm and ReLU fused, for the CPU, where small ops cost more than the product."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        matrix: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor,
        counts: Tensor | None,
        norm: BatchNorm,
    ) -> Tensor:
        # The Linear's bias cancels against the batch's mean, and moves the running mean alone.
        mapped, counts = torch.nn.functional.linear(x, matrix), dense_vector(counts)
        out, statistics = torch.empty_like(mapped), mapped.new_empty(2, mapped.size(1))
        running = (norm.running_mean, norm.running_var, norm.momentum, norm.eps)
        _native.binary.norm_relu(out, statistics, mapped, counts, offset, weight, bias, *running)
        norm.num_batches_tracked.add_(1)
        ctx.save_for_backward(x, matrix, out, statistics, mapped, counts, weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, matrix, *saved = ctx.saved_tensors
        out, weight = saved[0], saved[-1]
        grads = torch.empty_like(out), torch.empty_like(weight), torch.empty_like(weight)
        _native.binary.norm_relu_backward(*grads, dense_rows(grad), *saved)
        grad_mapped, grad_weight, grad_bias = grads
        grad_x = grad_mapped.mm(matrix) if ctx.needs_input_grad[0] else None
        grad_matrix, grad_offset = grad_mapped.t().mm(x), torch.zeros_like(weight)
        return grad_x, grad_matrix, grad_offset, grad_weight, grad_bias, None, None


_fused_stage = bare_apply(_FusedStage)
