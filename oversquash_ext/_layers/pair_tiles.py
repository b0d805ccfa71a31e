"""Cuts all pairs into tiles of a bounded size. Nodes are numbered in the order of their graphs."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.graph._csr import Segments
from oversquash_ext.graph._pairs import pairs_into

# Values in one tensor of a tile: within the cache on a CPU, and enough to fill a GPU.
TILE_VALUES = {"cpu": 2**20, "other": 2**25}


class Span(NamedTuple):
    """The nodes of one tile, and the number of its pairs."""

    sources: range
    targets: range
    pairs: int


class PairTiles:
    """Runs of small graphs, and slices of a large graph's targets, for rows of `width` values.

    Each target is in one of the `spans`, and their distinct `sources` hold each source once.
    """

    def __init__(self, pairs: Complete, width: int) -> None:
        values = TILE_VALUES["cpu" if pairs.device.type == "cpu" else "other"]
        sources, targets = pairs._sources, pairs._targets
        self.spans = list(_spans(pairs, max(values // max(width, 1), 1)))
        self._self_pairs = pairs.self_pairs
        in_order = torch.arange(pairs.num_sources, dtype=torch.int32, device=pairs.device)
        batch = targets.segment_of.index_select(0, targets.perm)
        self._graphs = Segments(sources.ptr, in_order, batch)

    def edge_index(self, span: Span) -> Tensor:
        """Lists a tile's pairs, counting from its first source and its first target."""
        first, device = span.targets.start, self._graphs.ptr.device
        targets = torch.arange(first, span.targets.stop, device=device)
        listed = pairs_into(self._graphs, targets, self._self_pairs, span.pairs)
        listed[0] -= span.sources.start
        listed[1] -= first
        return listed


def _spans(pairs: Complete, budget: int) -> Iterator[Span]:
    run = Span(range(0), range(0), 0)
    sizes = pairs._host_source_sizes().tolist(), pairs._host_target_sizes().tolist()
    for sources, targets in zip(*sizes, strict=True):
        degree = sources - (not pairs.self_pairs)
        count = degree * targets
        if run.pairs + count > budget and (run.sources or run.targets):
            yield run
            run = _after(run)
        run = Span(_longer(run.sources, sources), _longer(run.targets, targets), run.pairs + count)
        if count > budget:
            rows = max(budget // degree, 1)
            for first in range(0, targets, rows):
                own = run.targets[first : first + rows]
                yield Span(run.sources, own, len(own) * degree)
            run = _after(run)
    if run.sources or run.targets:
        yield run


def _longer(nodes: range, count: int) -> range:
    return range(nodes.start, nodes.stop + count)


def _after(span: Span) -> Span:
    return Span(span.sources[len(span.sources) :], span.targets[len(span.targets) :], 0)
