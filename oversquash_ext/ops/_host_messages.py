"""Two kinds of message over a `HostAdjacency`, each as one bare autograd Function.

They hold a row for each edge. On so few, that takes less time than a call of `aggregate_messages`.
Their rows are float32 or float64, and their sources are their targets. A backward pass that is
itself differentiated or transformed takes the registered ops.
"""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import bare_apply
from oversquash_ext._library import Grads
from oversquash_ext._native import binary
from oversquash_ext.graph import Adjacency
from oversquash_ext.graph._host import HostAdjacency
from oversquash_ext.ops._host_sums import is_last_derivative
from oversquash_ext.ops._pool import broadcast, pool
from oversquash_ext.ops._rows import dense_rows, empty_like


def plain_relu_sum(x: Tensor, features: Tensor, graph: Adjacency) -> Tensor:
    return pool((broadcast(x, graph._edges_by(0)) + features).relu(), graph._edges_by(1), "sum")


def plain_gated_sum(key: Tensor, query: Tensor, value: Tensor, graph: Adjacency) -> Tensor:
    return pool(torch.mul(*_gates_and_values(key, query, value, graph)), graph._edges_by(1), "sum")


def _gates_and_values(
    key: Tensor, query: Tensor, value: Tensor, graph: Adjacency
) -> tuple[Tensor, Tensor]:
    sources, targets = map(graph._edges_by, (0, 1))
    scores = broadcast(key, targets) + broadcast(query, sources)
    return scores.sigmoid(), broadcast(value, sources)


class _ReluSum(torch.autograd.Function):
    """Σⱼ relu(xⱼ + `features`) + `own` × xᵢ."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, features: Tensor, graph: HostAdjacency, own: float) -> Tensor:
        out, messages = empty_like(x), empty_like(features)
        binary.relu_sum(graph.host, out, messages, dense_rows(x), dense_rows(features))
        ctx.call = graph, own
        ctx.save_for_backward(messages)
        return out.add_(x, alpha=own) if own else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        (graph, own), (messages,) = ctx.call, ctx.saved_tensors
        if is_last_derivative(grad):
            grad_x, at_edges = empty_like(grad), empty_like(messages)
            binary.relu_sum_backward(graph.host, grad_x, at_edges, dense_rows(grad), messages)
        else:
            at_edges = broadcast(grad, graph._edges_by(1)).masked_fill(messages <= 0, 0)
            grad_x = pool(at_edges, graph._edges_by(0), "sum")
        return grad_x.add_(grad, alpha=own) if own else grad_x, at_edges, None, None


class _GatedSum(torch.autograd.Function):
    """Σⱼ sigmoid(keyᵢ + queryⱼ) ⊙ valueⱼ."""

    @staticmethod
    def forward(
        ctx: Any, key: Tensor, query: Tensor, value: Tensor, graph: HostAdjacency
    ) -> Tensor:
        out, gates = empty_like(key), key.new_empty(graph.num_edges, key.shape[1])
        binary.add_ends(graph.host, gates, dense_rows(key), dense_rows(query))
        binary.product_sum(graph.host, out, gates.sigmoid_(), dense_rows(value))
        ctx.graph = graph
        ctx.save_for_backward(key, query, value, gates)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        graph, (key, query, value, gates) = ctx.graph, ctx.saved_tensors
        if is_last_derivative(grad):
            grads = empty_like(key), empty_like(query), empty_like(value)
            binary.gated_sum_backward(
                graph.host, *grads, dense_rows(grad), gates, dense_rows(value)
            )
            return *grads, None
        sources, targets = map(graph._edges_by, (0, 1))
        gates, values = _gates_and_values(key, query, value, graph)
        gated = broadcast(grad, targets) * gates
        of_scores = gated * values * (1 - gates)
        at_ends = (of_scores, targets), (of_scores, sources), (gated, sources)
        return *(pool(*own, "sum") for own in at_ends), None


host_relu_sum, host_gated_sum = bare_apply(_ReluSum), bare_apply(_GatedSum)
