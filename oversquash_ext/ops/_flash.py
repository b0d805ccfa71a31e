"""Dot attention over all pairs on tensor cores, by torch's variable-length flash attention.

It takes the place of our kernel inside the op `attend`, and so calls the two halves of
`torch.nn.attention.varlen.varlen_attn` one by one.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from oversquash_ext.reference import Settings

# Flash attention pads each graph to tiles of 128 targets. From this mean size, a quarter is work.
FLASH_FROM = 32
_MOST_GRAPHS, _MOST_CHANNELS = 65_535, 128  # A grid's height, and what every card has room for.


@cache
def _has_flash_attention(device: torch.device) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


def serves(value: Tensor, settings: Settings, arrays: Sequence[Any]) -> bool:
    """`arrays` are a `Segments` and its extents. Only shapes decide, as a CUDA graph requires."""
    if not (value.is_cuda and value.element_size() == 2 and settings[:2] == ("dot", "pairs")):
        return False
    graphs, largest = arrays[0].size(0) - 1, arrays[3].size(1)
    return (
        settings.dropout == 0
        and settings.scale > 0  # It finds the highest score before it scales.
        and value.size(2) <= _MOST_CHANNELS
        and largest > 0  # The nodes lie graph after graph.
        and 0 < graphs <= min(_MOST_GRAPHS, value.size(0) // FLASH_FROM)
        and torch.backends.cuda.flash_sdp_enabled()
        and _has_flash_attention(value.device)
    )


def _graphs(arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The offsets and the largest size, of queries and of keys; no dropout; not causal."""
    ptr, largest = arrays[0], arrays[3].size(1)
    return ptr, ptr, largest, largest, 0.0, False


def forward(
    inputs: Sequence[Tensor], scale: float, arrays: Sequence[Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what our kernel would, so that our backward kernel can follow it.

    In `stats`, the log of each normaliser stands for the highest score, beside a normaliser of 1.
    """
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        *inputs, *_graphs(arrays), False, scale=scale
    )
    stats = torch.nn.functional.pad(log_sums.T, (0, log_sums.size(0)), value=1.0)
    return out.contiguous(), stats.contiguous(), out.new_empty(0, dtype=torch.int32)


def backward(
    grad: Tensor,
    inputs: Sequence[Tensor],
    out: Tensor,
    stats: Tensor,
    scale: float,
    arrays: Sequence[Any],
) -> list[Tensor]:
    """Adds with atomics, so its last bits vary from run to run."""
    log_sums = stats[:, : out.size(1)].T.contiguous()
    no_random_state = out.new_empty(2, dtype=torch.uint64), out.new_empty(0, dtype=torch.uint64)
    grads = torch.ops.aten._flash_attention_backward(
        grad, *inputs, out, log_sums, *_graphs(arrays), *no_random_state, scale=scale
    )
    return [part.contiguous() for part in grads]
