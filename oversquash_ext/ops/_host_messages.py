"""Two kinds of message over a `HostAdjacency`, each as one bare autograd Function.

They hold a row for each edge. On so few, that takes less time than a call of `aggregate_messages`.
"""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import bare_apply
from oversquash_ext._library import Grads
from oversquash_ext.graph._host import HostAdjacency
from oversquash_ext.ops._host_sums import Sum, bare_sum, sum_for_backward

_relu_backward = torch.ops.aten.threshold_backward.default
_sigmoid_backward = torch.ops.aten.sigmoid_backward.default


class _ReluSum(torch.autograd.Function):
    """The sum or mean of relu(xⱼ + `features`), plus `own` × xᵢ."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, features: Tensor, graph: HostAdjacency, reduce: str, own: float
    ) -> Tensor:
        from_sources, _, to_targets = graph.incidence
        messages = bare_sum(x, None, from_sources, "sum", False).add_(features).relu_()
        ctx.call = from_sources, to_targets, reduce, own
        ctx.save_for_backward(messages)
        out = bare_sum(messages, None, to_targets, reduce, False)
        return out.add_(x, alpha=own) if own else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        (from_sources, to_targets, reduce, own), (messages,) = ctx.call, ctx.saved_tensors
        over = sum_for_backward(grad)
        at_edges = _relu_backward(over(grad, None, to_targets, reduce, True), messages, 0)
        grad_x = over(at_edges, None, from_sources, "sum", True)
        return grad_x.add_(grad, alpha=own) if own else grad_x, at_edges, None, None, None


def _gates_and_values(
    over: Sum, key: Tensor, query: Tensor, value: Tensor, graph: HostAdjacency
) -> tuple[Tensor, Tensor]:
    from_sources, from_targets, _ = graph.incidence
    keys = over(key, None, from_targets, "sum", False)
    gates = keys.add_(over(query, None, from_sources, "sum", False)).sigmoid_()
    return gates, over(value, None, from_sources, "sum", False)


class _GatedSum(torch.autograd.Function):
    """The sum or mean of sigmoid(keyᵢ + queryⱼ) ⊙ valueⱼ."""

    @staticmethod
    def forward(
        ctx: Any, key: Tensor, query: Tensor, value: Tensor, graph: HostAdjacency, reduce: str
    ) -> Tensor:
        gates, values = _gates_and_values(bare_sum, key, query, value, graph)
        ctx.call = graph, reduce
        ctx.save_for_backward(key, query, value, gates, values)
        return bare_sum(gates * values, None, graph.incidence[2], reduce, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        (graph, reduce), (key, query, value, gates, values) = ctx.call, ctx.saved_tensors
        (from_sources, from_targets, to_targets), over = graph.incidence, sum_for_backward(grad)
        if over is not bare_sum:  # A further derivative must see where they come from.
            gates, values = _gates_and_values(over, key, query, value, graph)
        at_edges = over(grad, None, to_targets, reduce, True)
        of_scores = _sigmoid_backward(at_edges * values, gates)
        return (
            over(of_scores, None, from_targets, "sum", True),
            over(of_scores, None, from_sources, "sum", True),
            over(at_edges * gates, None, from_sources, "sum", True),
            None,
            None,
        )


host_relu_sum, host_gated_sum = bare_apply(_ReluSum), bare_apply(_GatedSum)
