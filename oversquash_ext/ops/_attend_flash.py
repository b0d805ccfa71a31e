"""Dot attention over all pairs by torch's variable-length flash attention, on tensor cores.

It reads and writes the same `stats` as our kernels, so either can serve the backward pass.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from oversquash_ext.reference import Settings

# From this mean degree, and this many pairs × heads × channels, it beats our tiles.
FLASH_FROM = {"degree": 64, "work": 2**29}
_WIDEST_HEAD, _MOST_GRAPHS = 128, 65_535


def applies(value: Tensor, settings: Settings, arrays: Sequence[Any]) -> bool:
    return (
        value.element_size() == 2
        and value.is_cuda
        and (settings.score, settings.over, settings.dropout) == ("dot", "pairs", 0)
        and settings.scale > 0
        and value.size(2) <= _WIDEST_HEAD
        and arrays[0].size(0) - 1 <= _MOST_GRAPHS
        and arrays[3].size(0) >= FLASH_FROM["degree"]
        and arrays[3].size(0) * value.numel() >= FLASH_FROM["work"]
        and torch.backends.cuda.flash_sdp_enabled()
        and _runs_on(value.device)
    )


@cache
def _runs_on(device: torch.device) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


def _sequences(arrays: Sequence[Any]) -> tuple[Tensor, tuple[Any, ...]]:
    """The nodes graph by graph, and flash's arguments from `cum_seq_q` to `is_causal`."""
    ptr, members, _, mean_degree = arrays[:4]
    nodes = members.size(0)
    # The squared sizes add up to nodes × mean degree, which bounds them without synchronising.
    longest = min(nodes, math.isqrt(nodes * (mean_degree.size(0) + 1)))
    ptr = ptr.clamp(0, nodes).cummax(0).values  # Unlike our kernels, flash trusts its offsets.
    return members.clamp(0, nodes - 1), (ptr, ptr, longest, longest, 0.0, False)


def forward(
    inputs: Sequence[Any], scale: float, arrays: Sequence[Any], results: Sequence[Tensor]
) -> None:
    order, sequences = _sequences(arrays)
    rows = (part.index_select(0, order) for part in inputs[:3])
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        *rows, *sequences, False, scale=scale
    )
    results[0][order] = out
    results[1][order] = torch.nn.functional.pad(log_sums.T, (0, out.size(1)), value=1.0)


def backward(
    grad: Tensor,
    inputs: Sequence[Any],
    scale: float,
    arrays: Sequence[Any],
    results: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> None:
    order, sequences = _sequences(arrays)
    rows = (part.index_select(0, order) for part in (grad, *inputs[:3], results[0]))
    tops, reciprocals = results[1].index_select(0, order).chunk(2, 1)
    log_sums = (tops - reciprocals.log()).T.contiguous()
    no_dropout = grad.new_empty(2, dtype=torch.uint64), grad.new_empty((), dtype=torch.uint64)
    found = torch.ops.aten._flash_attention_backward(
        *rows, log_sums, *sequences, *no_dropout, scale=scale
    )
    for whole, part in zip(grads[:3], found, strict=True):
        whole[order] = part
