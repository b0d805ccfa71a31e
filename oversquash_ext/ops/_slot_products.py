"""Registers three products of slots with their relations' matrices, as each other's derivatives.

All are derivatives of F = Σ_s x[nodes[s]] · weight[relation(s)] · y[s]: `linear` for y, `scatter`
for x and `outer` for the weight. So derivatives of any order stay among them, and the gathered
rows are never kept for the backward pass.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext._library import Grads, Needs, bilinear_jvp
from oversquash_ext.graph._csr import Segments

Product = Callable[..., Tensor]
# The slots' relations or nodes: an array for the typed ops, and groups for the tiled ones.
Index = Tensor | Segments | None


def autocast(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Casts the factors as autocast does those of a matrix product."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        return x.to(dtype), weight.to(dtype)
    return x, weight


def define_products(prefix: str, linear: Product, scatter: Product, outer: Product) -> Product:
    """Registers the three kernels, and returns the op for `linear`.

    Each takes two factors, then the slots' `relations` and `nodes`. `scatter` also takes the number
    of rows of x.
    """

    def linear_backward(y: Tensor, needs: Needs, x: Tensor, weight: Tensor, *slots: Index) -> Grads:
        grad_x = scatter_op(y, weight, *slots, x.size(0)) if needs[0] else None
        return grad_x, outer_op(x, y, *slots) if needs[1] else None

    def scatter_backward(
        x: Tensor, needs: Needs, y: Tensor, weight: Tensor, relations: Index, nodes: Index, _: int
    ) -> Grads:
        grad_y = linear_op(x, weight, relations, nodes) if needs[0] else None
        return grad_y, outer_op(x, y, relations, nodes) if needs[1] else None

    def outer_backward(weight: Tensor, needs: Needs, x: Tensor, y: Tensor, *slots: Index) -> Grads:
        grad_x = scatter_op(y, weight, *slots, x.size(0)) if needs[0] else None
        return grad_x, linear_op(x, weight, *slots) if needs[1] else None

    def define(
        name: str, kernel: Product, fake: Product, backward: Callable[..., Grads]
    ) -> Product:
        op: Product = _library.define_differentiable(
            f"{prefix}_{name}", kernel, fake, backward, lambda *args: bilinear_jvp(op, *args)
        )
        return op

    linear_op = define("linear", linear, _empty_y, linear_backward)
    scatter_op = define("scatter", scatter, _empty_x, scatter_backward)
    outer_op = define("outer", outer, _empty_weight, outer_backward)
    return linear_op


def _empty_y(x: Tensor, weight: Tensor, relations: Index, nodes: Index) -> Tensor:
    slots = nodes.segment_of if isinstance(nodes, Segments) else x if nodes is None else nodes
    return x.new_empty(slots.size(0), weight.size(2))


def _empty_x(y: Tensor, weight: Tensor, relations: Index, nodes: Index, rows: int) -> Tensor:
    return y.new_empty(rows, weight.size(1))


def _empty_weight(x: Tensor, y: Tensor, relations: Tensor | Segments, nodes: Index) -> Tensor:
    count = relations.size if isinstance(relations, Segments) else relations.size(0) - 1
    return x.new_empty(count, x.size(1), y.size(1))
