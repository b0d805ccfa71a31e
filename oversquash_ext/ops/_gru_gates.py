"""A GRU's gates as one bare autograd Function, for few rows of float32 or float64 on the CPU.

There, torch's cell takes some twenty ops to go backward, and each costs more than its work.
"""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import bare_apply
from oversquash_ext._library import Grads, plain
from oversquash_ext._native import binary
from oversquash_ext.ops._host_sums import is_last_derivative
from oversquash_ext.ops._rows import dense_rows, empty_like


def _steps(driven: Tensor, held: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the next state, the reset and update gates side by side, and the candidate."""
    widths = 2 * state.shape[1], state.shape[1]
    of_driven, of_held = driven.split_with_sizes(widths, 1), held.split_with_sizes(widths, 1)
    gates = (of_driven[0] + of_held[0]).sigmoid_()
    reset, update = gates.chunk(2, 1)
    candidate = torch.addcmul(of_driven[1], reset, of_held[1]).tanh_()
    return torch.addcmul(candidate, update, state - candidate), gates, candidate


class _GruGates(torch.autograd.Function):
    """The next state, given the cell's linear maps of its input and of its state."""

    @staticmethod
    def forward(ctx: Any, driven: Tensor, held: Tensor, state: Tensor) -> Tensor:
        out, *found = _steps(driven, held, state)
        ctx.save_for_backward(driven, held, state, *found)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        driven, held, state, gates, candidate = ctx.saved_tensors
        if not is_last_derivative(grad):
            inputs = driven, held, state
            return plain.vjp(lambda *x: _steps(*x)[0], grad, ctx.needs_input_grad, *inputs)
        grads = empty_like(held), empty_like(held), empty_like(state)
        binary.gru_gates_backward(
            *grads, dense_rows(grad), held, dense_rows(state), gates, candidate
        )
        return grads


gru_gates = bare_apply(_GruGates)
