"""Runs `FullyAdjacent` on padded input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oversquash_ext._compat.tracing import assert_on_device, is_mapped
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.padded.padding import Padding, aligned, misfit, on_first
from oversquash_ext._convert.padded.runner import OnMatrix
from oversquash_ext._layers.layer import promise_batch_norm_enough_rows
from oversquash_ext.graph._masks import as_bool_mask

_LOOKS_PADDED = (
    "x ends in rows of zeros or NaN, as padded graphs do, and they would count as nodes. Pass "
    "mask=, or single_graph=True to FullyAdjacent if every row is a node."
)


def run_padded(
    run: Callable[..., Any],
    runner: FullyAdjacentForward,
    module: Any,
    x: Tensor,
    mask: Tensor | None,
    self_pairs: bool,
) -> Any:
    """Calls `run(x, graph, padding=None)`, and returns its result in the layout of `x`."""
    if x.dim() == 2 and mask is not None:  # One graph, as `vmap` hands it over.
        out = run_padded(run, runner, module, x.unsqueeze(0), mask.unsqueeze(0), self_pairs)
        return on_first(partial(torch.squeeze, dim=0), out)
    real = None
    if mask is not None and (real := aligned(as_bool_mask(mask), x.shape[:-1])) is None:
        raise misfit(mask, x.shape[:-1])
    if mask is None and runner.is_dense and not module.single_graph:
        _check_not_padded(x.detach())
    padding = Padding(x.shape[:-1], x.device, real)
    pairs = padding.complete(self_pairs)
    if isinstance(runner, OnMatrix) and runner.is_users and runner.rank != 2:
        padding.given_mask = mask
        out = run(padding.zeroed(x), pairs, padding)
        return on_first(
            lambda own: padding.zeroed(own) if own.shape[: x.dim() - 1] == padding.shape else own,
            out,
        )
    rows = padding.pack(x)
    if padding.is_mapped:
        _check_no_statistics(module.conv)
    elif mask is not None:
        promise_batch_norm_enough_rows(module, rows.size(0))
    return on_first(padding.unpack, run(rows, pairs))


def _check_not_padded(x: Tensor) -> None:
    """Raises if there are blank rows, and all of them come after their graph's other rows."""
    if is_mapped(x):
        return
    is_blank = ~(x.abs() > 0).any(-1)
    before, after = is_blank[..., :-1], is_blank[..., 1:]
    looks_padded = (~before & after).any() & ~(before & ~after).any()
    if torch.compiler.is_compiling():
        assert_on_device(~looks_padded, _LOOKS_PADDED)
    elif looks_padded:
        raise ValueError(_LOOKS_PADDED)


def _check_no_statistics(layer: nn.Module) -> None:
    for name, part in layer.named_modules():
        is_frozen = not part.training and any(
            getattr(own, "running_mean", None) is not None for own in part.modules()
        )
        is_by_row = isinstance(part, (nn.LayerNorm, nn.RMSNorm))
        if "Norm" in type(part).__name__ and not (is_frozen or is_by_row):
            raise ValueError(
                f"Under vmap over masks the padding stays among the rows, and '{name}' may count "
                "it in its statistics. Join the samples into one padded batch instead."
            )
