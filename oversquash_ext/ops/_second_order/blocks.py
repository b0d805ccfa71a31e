"""Cuts all pairs into dense blocks: some targets of one graph, or several padded graphs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext.graph._two_sets import Extents, PairEnds, is_of_two_sets

# The values in one of a block's arrays: what suits a core's cache, and what keeps a GPU busy.
BLOCK_VALUES = {"cpu": 2**18, "cuda": 2**23}
# Graphs with this share of a block's pairs are still padded to it.
_LEAST_FILL = 0.75**2

# The most sources and the most targets of any graph from a rank on.
_Bounds = Callable[[int], Sequence[int]]


class Block(NamedTuple):
    """The pairs into some `targets` of each of some `graphs`, which have at most so many `sources`.

    Graphs are numbered from the largest down. `is_full` says that none is padded.
    """

    graphs: slice
    sources: int
    targets: slice
    is_full: bool


def plan(ends: PairEnds, extents: Tensor, per_pair: int, per_node: int) -> list[Block]:
    """Covers all pairs, given the values that a pair and a node take. There is always a block."""
    budget, graphs = BLOCK_VALUES[extents.device.type], ends.targets.size
    sizes = _sizes(ends, extents) if reads_sizes(ends) else None
    bounds = _bounds(ends, extents) if sizes is None else _bounds_of_sizes(sizes)

    def first_below(pairs: float, start: int) -> int:
        return bisect_left(range(graphs), True, start, key=lambda i: math.prod(bounds(i)) < pairs)

    blocks, first, end = [], 0, first_below(1, 0)
    while first < end:
        sources, targets = bounds(first)
        values = max(sources * targets * per_pair, max(sources, targets) * per_node)
        count = max(budget // values, 1)
        # A small block costs more in calls than in padding.
        similar = max(first_below(sources * targets * _LEAST_FILL, first), first + count // 8)
        last, is_full = min(first + count, similar, end), graphs == 1
        if sizes is not None:
            least, most = (found.tolist() for found in sizes[:, first:last].aminmax(dim=1))
            (sources, targets), is_full = most, least == most
        # Each block of a large graph reads all its sources, so it must hold several times as much.
        step = max(budget // (sources * per_pair), 4 * per_node // per_pair, 1)
        for part in range(parts := math.ceil(targets / step)):
            some = slice(targets * part // parts, targets * (part + 1) // parts)
            blocks.append(Block(slice(first, last), sources, some, is_full))
        first = last
    return blocks or [Block(slice(0, 0), 1, slice(0, 1), True)]


def reads_sizes(ends: PairEnds) -> bool:
    """Reading them would synchronise a GPU."""
    return ends.target_offsets.is_cpu


def _sizes(ends: PairEnds, extents: Tensor) -> Tensor:
    """The sources and the targets of each graph, as [2, graphs], from the largest graph down."""
    for ptr, perm, _ in (ends.sources, ends.targets):
        if (ptr[:1] != 0).any() or (ptr.diff() < 0).any() or ptr[-1] != perm.size(0):
            raise ValueError("the graph's offsets must climb from 0 to the number of nodes")
    spans = spans_by_size(ends, extents)
    return torch.stack([spans[0][1], spans[-1][1]])


def _bounds_of_sizes(sizes: Tensor) -> _Bounds:
    most = sizes.flip(1).cummax(1).values.flip(1)
    return lambda rank: most[:, rank].tolist()


def _scales(extents: Tensor) -> tuple[int, int]:
    """A graph's size is the larger of its sources and its targets, each times its scale."""
    known = Extents.of(extents)
    return max(known.mean_targets, 1), max(known.mean_sources, 1)


def _bounds(ends: PairEnds, extents: Tensor) -> _Bounds:
    """The k largest graphs together have at most all nodes, and at most all squared sizes."""
    known, scales = Extents.of(extents), _scales(extents)
    counts = ends.source_perm.size(0), ends.target_perm.size(0)
    limits = known.most_sources or counts[0], known.most_targets or counts[1]
    means, total, squares = (known.mean_sources, known.mean_targets), 0, 0
    for end in range(1 + is_of_two_sets(extents)):
        total += scales[end] * counts[end]
        squares += scales[end] ** 2 * (counts[end] * means[end] + counts[end] // 2)  # Rounded.

    def bounds(rank: int) -> list[int]:
        size = min(total // (rank + 1), math.isqrt(squares // (rank + 1)))
        return [min(size // scale, limit) for scale, limit in zip(scales, limits, strict=True)]

    return bounds


def spans_by_size(ends: PairEnds, extents: Tensor) -> list[Tensor]:
    """The start and the size of each graph, as [2, graphs], from the largest graph down.

    There is one for the sources and one for the targets, or one for both.
    """
    if not is_of_two_sets(extents):
        sizes, order = ends.targets.counts().sort(descending=True, stable=True)
        return [torch.stack([ends.target_offsets.index_select(0, order), sizes]).long()]
    ptr = torch.stack([ends.source_offsets, ends.target_offsets]).long()
    sizes = ptr.diff()
    sizes = sizes * (sizes > 0).all(0)
    by_source, by_target = _scales(extents)
    size = torch.maximum(sizes[0] * by_source, sizes[1] * by_target)
    order = size.argsort(descending=True, stable=True)
    starts, sizes = ptr.index_select(1, order), sizes.index_select(1, order)
    # A graph without pairs is padded with the first nodes of the largest, which are a real pair.
    return list(torch.stack([starts.where(sizes > 0, starts[:, :1] + 1), sizes], 1))


def nodes_of(
    block: Block, spans: list[Tensor], ends: PairEnds, self_pairs: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns [graphs, targets], [graphs, sources], and which of [graphs, 1, both] are no pairs.

    Padding repeats a graph's last node, so that one graph's NaN reaches no other.
    """

    def padded(span: Tensor, perm: Tensor, slot: Tensor) -> tuple[Tensor, Tensor | None]:
        start, size = span[:, block.graphs, None]
        places = (start + torch.minimum(slot, size - 1)).clamp(0, max(perm.size(0) - 1, 0))
        nodes = perm.index_select(0, places.flatten()).view_as(places).long()
        return nodes, None if block.is_full else slot >= size

    slot = torch.arange(max(block.sources, block.targets.stop), device=ends.source_perm.device)
    sources, no_source = padded(spans[0], ends.source_perm, slot[: block.sources])
    if len(spans) == 1:
        targets, no_target = (x if x is None else x[:, block.targets] for x in (sources, no_source))
    else:
        targets, no_target = padded(spans[1], ends.target_perm, slot[block.targets])
    absent = None if self_pairs else slot[block.targets, None] == slot
    if no_source is not None and no_target is not None:
        padding = no_source[:, None, None] | no_target[:, None, :, None]
        absent = padding if absent is None else padding | absent
    assert targets is not None
    return targets, sources, absent
