"""The two halves of `torch.nn.attention.varlen.varlen_attn`, for attention without a mask.

Heads are [nodes, H, C].
"""

import torch
from torch import Tensor

# The offsets of each graph's queries and of its keys, then the most queries and the most keys.
Runs = tuple[Tensor, Tensor, int, int]


def exists() -> bool:
    """Whether this torch has both halves."""
    halves = "_flash_attention_forward", "_flash_attention_backward"
    return all(hasattr(torch.ops.aten, half) for half in halves)


def forward(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log of each softmax's normaliser as [H, queries]."""
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *runs, 0.0, False, False, scale=scale
    )
    return out, log_sums


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    runs: Runs,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the query, the key and the value."""
    no_dropout = 0.0, False, *(out.new_empty(size, dtype=torch.uint64) for size in (2, 0))
    return torch.ops.aten._flash_attention_backward(
        grad, query, key, value, out, log_sums, *runs, *no_dropout, scale=scale
    )
