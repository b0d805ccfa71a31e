"""GAT's scores: each head of the values [N, H C] times attention vectors [1, H, C]."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import may_carry_tangents
from oversquash_ext._compat.tracing import is_transformed
from oversquash_ext.reference import accumulator


def scores(h: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """Returns [N, H] for each of `vectors`, by one matrix product."""
    dtype = accumulator(h.dtype)
    with torch.autocast(h.device.type, enabled=False):
        return (h.to(dtype) @ _as_matrix(vectors, dtype).T).split(vectors[0].size(1), 1)


def value_and_scores(h: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """Returns `h`, then its `scores`. That `h` must go to `attend` and nowhere else."""
    if (
        h.dtype != accumulator(h.dtype)
        or torch.is_autocast_enabled(h.device.type)
        or torch.compiler.is_compiling()
        or is_transformed()
        or may_carry_tangents()
    ):
        return h, *scores(h, *vectors)
    value, joined = _ValueAndScores.apply(h, _as_matrix(vectors, h.dtype))
    return value, *joined.split(vectors[0].size(1), 1)


def _as_matrix(vectors: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    own_head = torch.eye(vectors[0].size(1), dtype=dtype, device=vectors[0].device).unsqueeze(2)
    return (torch.stack(vectors) * own_head).flatten(2).flatten(0, 1)


class _ValueAndScores(torch.autograd.Function):
    """Adds the scores' gradient into the one that `attend` made for the values.

    Plain autograd would fill a second [N, H C] tensor, and then add the two.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(h, matrix)
        return h.view_as(h), h @ matrix.T

    @staticmethod
    def backward(ctx: Any, grad_value: Tensor, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        h, matrix = ctx.saved_tensors
        add = grad_value.addmm if torch.is_grad_enabled() else grad_value.addmm_
        return (
            add(grad_scores, matrix) if ctx.needs_input_grad[0] else None,
            grad_scores.T @ h if ctx.needs_input_grad[1] else None,
        )
