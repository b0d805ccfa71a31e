"""A whole layer in one CPU kernel. As separate ops, it spends its time moving rows about."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _native
from oversquash_ext.experiments.tree._config import TreeConfig, preset
from oversquash_ext.experiments.tree._hop import Hop
from oversquash_ext.ops._rows import dense_rows


def suits(config: TreeConfig) -> bool:
    """Whether the layers have the paper's width and parts, which are all that the kernel knows."""
    paper = preset("paper", config.type, config.depth)
    parts = "dim", "activation", "residual", "layer_norm"
    return all(getattr(config, part) == getattr(paper, part) for part in parts)


class Layers:
    """Runs layers of one type in turn. csrc/common/tree_layer.h describes the arguments."""

    def __init__(self, type: str) -> None:
        self.type = type
        self._spare: list[Tensor] = []

    def __call__(
        self,
        h: Tensor,
        parameters: Sequence[Sequence[Tensor]],
        hops: Sequence[Hop],
        counts: Sequence[Tensor | None],
    ) -> tuple[Tensor, Tensor]:
        """Runs a layer for each list of `parameters`. Also returns each one's statistics."""
        plans = [
            (hop.triples, count, hop.lower.rows, self.type)
            for hop, count, _ in zip(hops, counts, parameters, strict=False)
        ]
        return _Layers.apply(self, plans, h, *(tensor for own in parameters for tensor in own))

    def lend(self, borrower: object, like: Tensor, sizes: list[int]) -> list[Tensor]:
        """Returns matrices with these numbers of rows, which are reused once `borrower` is gone.

        Freed memory would go back to the system, and faulting it in again is slow.
        """
        rows, memory = sum(sizes), self._spare.pop() if self._spare else None
        if memory is None or memory.dtype != like.dtype or len(memory) < rows:
            memory = like.new_empty(rows, like.size(1))
        weakref.finalize(borrower, self._spare.append, memory)
        return [*memory[:rows].split_with_sizes(sizes)]


class _Layers(torch.autograd.Function):
    """One node for all layers, since Python would otherwise take longer than the kernel."""

    @staticmethod
    def forward(
        ctx: Any, layers: Layers, plans: list[Any], h: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        count, width = len(plans), h.size(1)
        joined = torch.cat([parameter.ravel() for parameter in parameters]).view(count, -1, width)
        statistics = h.new_empty(count, 4, width)
        rows = [triples.numel() // 3 for triples, *_ in plans]
        hidden_rows = [2 * size if layers.type == "gin" else 0 for size in rows]
        # Beside the states between the layers, two of their gradients are needed at a time.
        memory = layers.lend(ctx, h, hidden_rows + rows[:-1] + [max(rows)] * 2)
        hidden, ctx.spare = memory[:count], memory[-2:]
        states = [h, *memory[count:-2], h.new_empty(rows[-1], width)]
        ctx.arguments = [*zip(hidden, statistics, states, joined, plans, strict=False)]
        for out, (*tensors, plan) in zip(states[1:], ctx.arguments, strict=True):
            _native.binary.tree_layer(out, *tensors, *plan)
        ctx.shapes, ctx.joined = [parameter.shape for parameter in parameters], joined
        ctx.mark_non_differentiable(statistics := statistics.clone())
        return states[-1], statistics

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad, grad_joined = dense_rows(grad), torch.empty_like(ctx.joined)
        for layer, (*tensors, plan) in reversed([*enumerate(ctx.arguments)]):
            after, state = grad, tensors[2]
            grad = ctx.spare[layer % 2][: state.size(0)] if layer else torch.empty_like(state)
            _native.binary.tree_layer_backward(grad, grad_joined[layer], after, *tensors, *plan)
        parts = grad_joined.view(-1).split_with_sizes([shape.numel() for shape in ctx.shapes])
        return None, None, grad, *map(Tensor.view, parts, ctx.shapes)
