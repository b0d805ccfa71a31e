"""Lists pairs of a `Complete` as an int64 edge_index, for the uses that need real edges.

`graphs` holds the sources of each graph, and the graph of each target: see `sources_by_target`.
"""

import math

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext._compat.tracing import unbacked_size
from oversquash_ext.graph._checks import check_count, check_offsets, check_range
from oversquash_ext.graph._csr import Segments
from oversquash_ext.graph._transfers import upload

DEFAULT_MAX_PAIRS = 5_000_000


def _degrees(graphs: Segments, targets: Tensor, self_pairs: bool) -> Tensor:
    return graphs.counts()[graphs.segment_of[targets]].long() - int(not self_pairs)


def _all_nodes(graphs: Segments) -> Tensor:
    return torch.arange(graphs.segment_of.size(0), device=graphs.ptr.device)


def _with_sources(graphs: Segments, target: Tensor, rank: Tensor, self_pairs: bool) -> Tensor:
    """Joins each `target` to the one of its sources that has the given `rank`."""
    place = graphs.ptr[graphs.segment_of[target]] + rank
    if not self_pairs:  # A graph's nodes ascend, so this steps over the target itself.
        place += graphs.perm[place] >= target
    return torch.stack([graphs.perm[place].long(), target])


def pairs_into(
    graphs: Segments, targets: Tensor, self_pairs: bool, total: int | None = None
) -> Tensor:
    """In the order of `targets`, then of the sources. Given their `total`, a GPU is not asked."""
    degrees = _degrees(graphs, targets, self_pairs)
    total = int(degrees.sum()) if total is None else total
    check_count(total, "the number of pairs")
    row = torch.repeat_interleave(degrees, output_size=total)
    rank = torch.arange(total, device=row.device) - (degrees.cumsum(0) - degrees)[row]
    return _with_sources(graphs, targets[row], rank, self_pairs)


def random_pairs(
    graphs: Segments, self_pairs: bool, total: int, fraction: float, seed: int
) -> Tensor:
    degrees = _degrees(graphs, _all_nodes(graphs), self_pairs)
    check_count(round(fraction * total), "the number of pairs")
    numbers = upload(_random_subset(total, fraction, seed), degrees.device)
    ends = degrees.cumsum(0)
    target = torch.searchsorted(ends, numbers, right=True)
    return _with_sources(graphs, target, numbers - (ends - degrees)[target], self_pairs)


def _random_subset(total: int, fraction: float, seed: int) -> Tensor:
    """Draws the gaps between the chosen numbers, so the others take no time or memory."""
    if fraction in (0, 1):
        return torch.arange(total if fraction else 0, device="cpu")
    generator = torch.Generator().manual_seed(seed)
    parts, last = [], -1
    while last < total:
        count = math.ceil(fraction * (total - last)) + 16
        uniform = torch.rand(count, dtype=torch.float64, generator=generator, device="cpu")
        gaps = (torch.log1p(-uniform) / math.log1p(-fraction)).clamp_(max=total).long() + 1
        parts.append(last + gaps.cumsum(0))
        last = int(parts[-1][-1])
    numbers = torch.cat(parts)
    return numbers[numbers < total]


def _all_pairs(
    ptr: Tensor, perm: Tensor, batch: Tensor, self_pairs: bool, limit: int, user: str
) -> Tensor:
    graphs = Segments(ptr, perm, batch)
    check_offsets(ptr.tolist(), perm.size(0))
    check_range(perm, "perm", perm.size(0), "num_nodes")
    check_range(batch, "batch", graphs.size, "num_graphs")
    nodes = _all_nodes(graphs)
    check_pair_count(total := int(_degrees(graphs, nodes, self_pairs).sum()), limit, user)
    return pairs_into(graphs, nodes, self_pairs, total)


def check_pair_count(total: int, limit: int, user: str) -> None:
    if total > limit:
        raise ValueError(
            f"{user} needs every pair as an explicit edge, and {total:,} pairs exceed "
            f"max_pairs={limit:,}. Use smaller batches or a layer with a fast form, or raise "
            "max_pairs if memory allows."
        )


_all_pairs_op = _library.define(
    "all_pairs(Tensor ptr, Tensor perm, Tensor batch, bool self_pairs, SymInt limit, str user)"
    " -> Tensor",
    _all_pairs,
    lambda ptr, *_: ptr.new_empty(2, unbacked_size(), dtype=torch.int64),
    reads_back=True,
)


def all_pairs(graphs: Segments, self_pairs: bool, limit: int, user: str) -> Tensor:
    """Sorted by target. `user` names who needs them, for the error above `limit`."""
    return _all_pairs_op(*graphs, self_pairs, limit, user)
