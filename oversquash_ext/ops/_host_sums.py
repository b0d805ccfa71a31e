"""Sums and means over a `HostAdjacency`, by the kernel of `aggregate`.

These are bare autograd Functions, since on so few edges a registered op would cost more than its
work. A backward pass that is itself differentiated or transformed takes the registered op.
"""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import bare_apply, is_plain, is_unobserved
from oversquash_ext._library import Grads
from oversquash_ext._native import binary
from oversquash_ext.graph._host import HostAdjacency
from oversquash_ext.ops._aggregate_csr import aggregate_csr
from oversquash_ext.ops._rows import dense_rows


def suits_host_sum(x: Tensor, weight: Tensor | None, reduce: object) -> bool:
    if reduce not in ("sum", "mean") or not is_unobserved(x):
        return False
    if weight is None:
        return True
    return is_plain(weight) and weight.is_contiguous() and not weight.requires_grad


def _sum(
    x: Tensor, weight: Tensor | None, graph: HostAdjacency, reduce: str, transposed: bool
) -> Tensor:
    out = x.new_empty(graph.num_sources if transposed else graph.num_targets, x.shape[1])
    binary.sum_edges(out, dense_rows(x), weight, graph.host, reduce == "mean", transposed)
    return out


def _registered_sum(
    x: Tensor, weight: Tensor | None, graph: HostAdjacency, reduce: str, transposed: bool
) -> Tensor:
    return aggregate_csr(x, weight, reduce, transposed, graph._csr, None)


def is_last_derivative(grad: Tensor) -> bool:
    return is_plain(grad) and not torch.is_grad_enabled()


class _HostSum(torch.autograd.Function):
    """The sum or mean of `weight` × `x` over each node's sources, plus `own` × `x`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, graph: HostAdjacency, reduce: str, own: float
    ) -> Tensor:
        ctx.call = graph, reduce, own
        ctx.save_for_backward(weight)
        out = _sum(x, weight, graph, reduce, False)
        return out.add_(x, alpha=own) if own else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        (graph, reduce, own), (weight,) = ctx.call, ctx.saved_tensors
        over = _sum if is_last_derivative(grad) else _registered_sum
        grad_x = over(grad, weight, graph, reduce, True)
        return grad_x.add_(grad, alpha=own) if own else grad_x, None, None, None, None


class _MappedHostSum(torch.autograd.Function):
    """linear(the sum or mean of `x`, `weight`, `bias`) + linear(`x`, `root`).

    One node of the autograd graph, with sums in place, does the work of six.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        root: Tensor,
        graph: HostAdjacency,
        reduce: str,
    ) -> Tensor:
        sums = _sum(x, None, graph, reduce, False)
        ctx.call = graph, reduce
        # As in `linear`, weights that backward will not read may be changed in place before it.
        ctx.save_for_backward(x, sums, *((weight, root) if ctx.needs_input_grad[0] else ()))
        return torch.nn.functional.linear(sums, weight, bias).addmm_(x, root.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        (graph, reduce), (x, sums, *maps) = ctx.call, ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_root, _, _ = ctx.needs_input_grad
        grad_x, by_channel = None, grad.t()
        if needs_x:
            at_targets, root = grad.mm(maps[0]), maps[1]
            if is_last_derivative(grad) and not torch.is_autocast_enabled("cpu"):
                grad_x = _sum(at_targets, None, graph, reduce, True).addmm_(grad, root)
            else:
                sums = _registered_sum(x, None, graph, reduce, False)  # A further one must see x.
                grad_x = _registered_sum(at_targets, None, graph, reduce, True).addmm(grad, root)
        return (
            grad_x,
            by_channel.mm(sums) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            by_channel.mm(x) if needs_root else None,
            None,
            None,
        )


host_sum, mapped_host_sum = bare_apply(_HostSum), bare_apply(_MappedHostSum)
