"""Runs `FullyAdjacent` on padded input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.padded.padding import Padding
from oversquash_ext._layers.layer import promise_batch_norm_enough_rows


def run_padded(
    run: Callable[..., Any],
    runner: FullyAdjacentForward,
    module: torch.nn.Module,
    x: Tensor,
    mask: Tensor | None,
    self_pairs: bool,
) -> Any:
    """Calls `run(x, graph, padding=None)`, and returns its result in the layout of `x`."""
    if x.dim() != 3:
        raise ValueError(f"x must have shape [N, d] or [B, N, d], not {list(x.shape)}")
    padding = Padding(x, mask)
    rows = padding.pack(x)
    if mask is not None:
        promise_batch_norm_enough_rows(module, rows.size(0))
    return padding.unpack(run(rows, padding.complete(self_pairs)))
