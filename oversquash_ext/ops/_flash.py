"""Dot attention over all pairs on tensor cores, by torch's variable-length flash attention.

It takes the place of our kernel inside the op `attend`.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext._compat import flash
from oversquash_ext.graph._csr import CsrCsc
from oversquash_ext.graph._two_sets import Extents, PairEnds
from oversquash_ext.reference import Settings

# Flash attention pads each graph to tiles of 128 targets. From this mean size, a quarter is work.
FLASH_FROM = 32
_MOST_GRAPHS, _MOST_CHANNELS = 65_535, 128  # A grid's height, and what every card has room for.


@cache
def _has_flash_attention(device: torch.device) -> bool:
    is_built = flash.exists() and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


class Plan(NamedTuple):
    """The fields of `flash.Runs`, and the factor of the scores."""

    target_offsets: Tensor
    source_offsets: Tensor
    most_targets: int
    most_sources: int
    scale: float


def plan(
    value: Tensor, settings: Settings, graph: CsrCsc | PairEnds, extents: Tensor | None
) -> Plan | None:
    """Plans the call, if flash attention serves it. Only shapes decide, as CUDA graphs require."""
    if not (value.is_cuda and isinstance(graph, PairEnds) and extents is not None):
        return None
    known = Extents.of(extents)
    nodes = min(graph.target_perm.size(0), value.size(0))
    serves = (
        (settings.score, settings.over, settings.dropout) == ("dot", "pairs", 0)
        and settings.scale > 0  # It finds the highest score before it scales.
        and value.element_size() == 2
        and value.size(2) <= _MOST_CHANNELS
        and known.most_targets > 0  # The nodes lie graph after graph, and no target lacks sources.
        and 0 < graph.targets.size <= min(_MOST_GRAPHS, nodes // FLASH_FROM)
        and torch.backends.cuda.flash_sdp_enabled()
        and _has_flash_attention(value.device)
    )
    runs = graph.target_offsets, graph.source_offsets, known.most_targets, known.most_sources
    return Plan(*runs, settings.scale) if serves else None


def forward(query: Tensor, key: Tensor, value: Tensor, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what our kernel would, so that our backward kernel can follow it.

    In `stats`, the log of each normaliser stands for the highest score, beside a normaliser of 1.
    """
    out, log_sums = flash.forward(query, key, value, plan[:4], plan.scale)
    stats = torch.nn.functional.pad(log_sums.T, (0, log_sums.size(0)), value=1.0)
    return out.contiguous(), stats.contiguous(), out.new_empty(0, dtype=torch.int32)


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, stats: Tensor, plan: Plan
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the three gradients. It adds with atomics, so its last bits vary from run to run."""
    log_sums = stats[:, : out.size(1)].T.contiguous()
    grad_query, grad_key, grad_value = flash.backward(
        grad, query, key, value, out, log_sums, plan[:4], plan.scale
    )
    return grad_query.contiguous(), grad_key.contiguous(), grad_value.contiguous()
