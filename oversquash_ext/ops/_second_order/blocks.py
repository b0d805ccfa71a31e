"""Cuts all pairs into dense blocks: some targets of one graph, or several padded graphs."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext.graph._csr import Segments

# The values in one of a block's arrays: what suits a core's cache, and what keeps a GPU busy.
BLOCK_VALUES = {"cpu": 2**18, "cuda": 2**23}
# Graphs of this share of a block's size are still padded to it.
_LEAST_FILL = 0.75


class Block(NamedTuple):
    """The pairs into some `targets` of each of some `graphs`, which have at most `size` nodes.

    Graphs are numbered from the largest down. `is_full` says that all are known to have that size.
    """

    graphs: slice
    size: int
    targets: slice
    is_full: bool


def plan(graph: Segments, extents: Tensor, per_pair: int, per_node: int) -> list[Block]:
    """Covers all pairs, given the values that a pair and a node take. There is always a block."""
    budget, is_exact = BLOCK_VALUES[extents.device.type], reads_sizes(graph)
    size_of = _sizes(graph) if is_exact else _bounds(graph, extents)

    def first_below(size: float, start: int) -> int:
        return bisect_left(range(graph.size), True, start, key=lambda rank: size_of(rank) < size)

    blocks, first, end = [], 0, first_below(1, 0)
    while first < end:
        size = size_of(first)
        count = max(budget // (size * max(size * per_pair, per_node)), 1)
        # A small block costs more in calls than in padding.
        similar = max(first_below(size * _LEAST_FILL, first), first + count // 8)
        last = min(first + count, similar, end)
        # Each block of a large graph reads all its nodes, so it must hold several times as much.
        parts = math.ceil(size / max(budget // (size * per_pair), 4 * per_node // per_pair, 1))
        is_full = graph.size == 1 or (is_exact and size_of(last - 1) == size)
        for part in range(parts):
            targets = slice(size * part // parts, size * (part + 1) // parts)
            blocks.append(Block(slice(first, last), size, targets, is_full))
        first = last
    return blocks or [Block(slice(0, 0), 1, slice(0, 1), True)]


def reads_sizes(graph: Segments) -> bool:
    """Reading them would synchronise a GPU."""
    return graph.ptr.is_cpu


def _sizes(graph: Segments) -> Callable[[int], int]:
    sizes = graph.counts().sort(descending=True).values
    if (graph.ptr[:1] != 0).any() or (sizes < 0).any() or sizes.sum() != graph.perm.size(0):
        raise ValueError("the graph's offsets must climb from 0 to the number of nodes")
    return lambda rank: int(sizes[rank])


def _bounds(graph: Segments, extents: Tensor) -> Callable[[int], int]:
    """The k largest graphs together have at most all nodes, and at most all pairs."""
    nodes, (mean, largest, _) = graph.perm.size(0), extents.shape
    pairs = nodes * mean + nodes // 2  # The mean is rounded.
    return lambda rank: min(nodes // (rank + 1), math.isqrt(pairs // (rank + 1)), largest or nodes)


def spans_by_size(graph: Segments) -> Tensor:
    """The start and the size of each graph, as [2, graphs], from the largest graph down."""
    sizes, order = graph.counts().sort(descending=True, stable=True)
    return torch.stack([graph.ptr.index_select(0, order), sizes]).long()


def nodes_of(
    block: Block, spans: Tensor, perm: Tensor, self_pairs: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the nodes as [graphs, size], and which of [graphs, 1, targets, size] are no pairs.

    Padding repeats a graph's last node, so that one graph's NaN reaches no other.
    """
    start, size = spans[:, block.graphs, None]
    slot = torch.arange(block.size, device=perm.device)
    places = (start + torch.minimum(slot, size - 1)).clamp(min=0)
    nodes = perm.index_select(0, places.flatten()).view_as(places).long()
    absent = None if self_pairs else slot[block.targets, None] == slot
    if not block.is_full:
        is_padding = (slot >= size)[:, None, None]
        padding = is_padding | is_padding.mT[:, :, block.targets]
        absent = padding if absent is None else padding | absent
    return nodes, absent
