"""The runs of edges that make up an edge_index: listed ones, and all pairs.

An *end* is a row of the edge_index, 0 or 1. Users' code may gather from and reduce into either.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from oversquash_ext._layers.neighbours import degrees, graph_sizes, per_row
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._cache import built_for_training
from oversquash_ext.graph._csr import Segments, group, group_unchecked
from oversquash_ext.graph._pairs import pairs_into
from oversquash_ext.ops._pool import broadcast
from oversquash_ext.ops._rows import FLOAT_TYPES, as_matrix, shaped_like_rows_of


class Part:
    """A number of rows. Those of the subclasses are edges."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self.device = count, device


class Edges(Part):
    """`sizes` holds the number of nodes at each end, once an op has shown it."""

    sizes: list[Any]

    def __init__(self, count: int, device: torch.device) -> None:
        super().__init__(count, device)
        self._kept: dict[Any, Any] = {}

    def kept(self, key: Any, build: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = built_for_training(build)
        return self._kept[key]

    def edge_index(self) -> Tensor:
        raise NotImplementedError

    def graph(self, end: int) -> Adjacency | Complete:
        """The graph whose targets are the nodes at `end`."""
        raise NotImplementedError

    def segments(self, end: int) -> Segments:
        """The edges, grouped by their node at `end`."""
        raise NotImplementedError

    def degrees(self, end: int) -> Tensor:
        raise NotImplementedError

    def _is_read(self, end: int) -> Tensor | None:
        """Marks the nodes that have an edge at `end`, or gives None if all are known to."""
        raise NotImplementedError

    def is_read(self, end: int) -> Tensor | None:
        return self.kept(("is read", end), lambda: self._is_read(end))

    def takes(self, nodes: int, end: int) -> bool:
        """Whether a tensor of so many rows can stand for the nodes at `end`."""
        return nodes == self.sizes[end]

    def snapshot(self, x: Tensor, end: int) -> Tensor:
        """Copies the rows of the nodes, which may change in place after their gather.

        A row that no edge reads is replaced by one that is read. So work done once for each node
        meets no NaN or infinity that work done for each edge would not.
        """
        if (is_read := self.is_read(end)) is None:
            return x.clone()
        first = self.kept(("first", end), lambda: is_read.byte().argmax().unsqueeze(0))
        return x.where(per_row(is_read, x), x.detach().index_select(0, first))

    def gather(self, x: Tensor, end: int) -> Tensor:
        return gathered(x, self.segments(end))


def gathered(x: Tensor, segments: Segments) -> Tensor:
    if x.dtype not in FLOAT_TYPES:
        return x.index_select(0, segments.segment_of)
    return shaped_like_rows_of(broadcast(as_matrix(x), segments), x)


class Listed(Edges):
    """Edges that are in memory. `find_graph` may know their `Adjacency`, given the sizes."""

    def __init__(
        self,
        edge_index: Tensor,
        sizes: Sequence[int | None] = (None, None),
        find_graph: Callable[[tuple[int, int]], Adjacency | None] | None = None,
    ) -> None:
        super().__init__(edge_index.size(1), edge_index.device)
        self._edge_index, self.find_graph = built_for_training(edge_index.clone), find_graph
        self.sizes = list(sizes)

    def edge_index(self) -> Tensor:
        return self._edge_index

    @property
    def has_sizes(self) -> bool:
        return None not in self.sizes

    def _fits(self, nodes: int, end: int) -> bool:
        """Whether the numbers at `end` are in range. Only for the CPU, where asking is free."""
        row = self._edge_index[end]
        lowest, highest = self.kept(("range", end), lambda: [int(own) for own in row.aminmax()])
        return lowest >= 0 and highest < nodes

    def takes(self, nodes: int, end: int) -> bool:
        # Torch itself then deals with an index that is out of range, or counts from the end.
        if self.sizes[end] is None and (not self._edge_index.is_cpu or self._fits(nodes, end)):
            self.sizes[end] = nodes
        return nodes == self.sizes[end]

    def _sorted(self, sizes: tuple[int, int]) -> Adjacency:
        def build() -> Adjacency:
            found = None if self.find_graph is None else self.find_graph(sizes)
            return found or Adjacency(self._edge_index, sizes)

        return self.kept(sizes, build)

    def graph(self, end: int) -> Adjacency:
        graph = self._sorted((self.sizes[0], self.sizes[1]))
        return graph if end else graph._reversed()

    def segments(self, end: int) -> Segments:
        if self.has_sizes:
            return self.graph(1)._edges_by(end)
        index, size = self._edge_index[end], self.sizes[end]
        return self.kept(("segments", end), lambda: group(index, size, "edge_index", "num_nodes"))

    def degrees(self, end: int) -> Tensor:
        return self.kept(("degrees", end), lambda: self.segments(end).counts())

    def _is_read(self, end: int) -> Tensor | None:
        size, is_cpu = self.sizes[end], self._edge_index.is_cpu
        if self.has_sizes:
            is_read = self.degrees(end) > 0
        elif is_cpu and self._fits(size, 1 - end):  # Most likely, both ends are the same nodes.
            is_read = self._sorted((size, size))._edges_by(end).counts() > 0
        else:
            index = self._edge_index[end].long().clamp(0, size - 1)
            is_read = index.new_zeros(size, dtype=torch.bool).index_fill_(0, index, True)
        return None if is_cpu and is_read.all() else is_read


class Loops(Listed):
    """A self loop for each node, in their order. Each op on them runs at once, as on one end."""

    def __init__(self, nodes: int, device: torch.device) -> None:
        super().__init__(torch.arange(nodes, device=device).expand(2, -1), (nodes, nodes))

    def degrees(self, end: int) -> Tensor:
        return self.kept(
            "degrees", lambda: self._edge_index.new_ones(self.count, dtype=torch.int32)
        )

    def _is_read(self, end: int) -> None:
        return None

    def gather(self, x: Tensor, end: int) -> Tensor:
        return x.clone()


class AllPairs(Edges):
    """The pairs of a `Complete`, whose targets are at `sorted_end`, and sort them.

    `check_count` may refuse to list them. With `weighs_mean`, each counts as 1/n in a sum.
    """

    has_graph = True  # Or else only tiles can reduce over them.

    def __init__(
        self,
        pairs: Complete,
        sorted_end: int,
        check_count: Callable[[int], None],
        weighs_mean: bool = False,
    ) -> None:
        super().__init__(pairs._count_pairs(), pairs.device)
        self.pairs, self.sorted_end, self.check_count = pairs, sorted_end, check_count
        self.sizes = [self.graph(end).num_targets for end in (0, 1)]
        self.weighs_mean = weighs_mean

    def without_loops(self) -> "AllPairs":
        def build() -> AllPairs:
            others = self.sorted_end, self.check_count, self.weighs_mean
            if self.pairs.is_bipartite:
                return OffDiagonal(self.pairs, *others)
            return AllPairs(self.pairs._with_self_pairs(False), *others)

        return self.kept("without loops", build) if self.pairs.self_pairs else self

    def loops(self) -> Listed | None:
        """The pairs that have the same number at both ends."""

        def build() -> Listed:
            if not self.pairs.is_bipartite:
                return Loops(self.sizes[0], self.device)
            return Listed(_is_on_diagonal(self.pairs).nonzero().T.expand(2, -1), self.sizes)

        return self.kept("loops", build) if self.pairs.self_pairs else None

    def edge_index(self) -> Tensor:
        self.check_count(self.count)
        return self.kept("listed", self._listed)

    def _listed(self) -> Tensor:
        pairs = self.pairs
        graphs, targets = pairs._ends.sources_by_target(), pairs.num_targets
        listed = pairs_into(
            graphs,
            torch.arange(targets, device=self.device),
            pairs.self_pairs,
            pairs._count_pairs(),
        )
        return listed if self.sorted_end else listed.flip(0)

    def graph(self, end: int) -> Complete:
        return self.pairs if end == self.sorted_end else self.kept("back", self.pairs._reversed)

    def segments(self, end: int) -> Segments:
        index, size = self.edge_index()[end], self.sizes[end]
        return self.kept(("segments", end), lambda: group_unchecked(index, size))

    def degrees(self, end: int) -> Tensor:
        return self.kept(("degrees", end), lambda: degrees(self.graph(end)))

    def graph_sizes(self, end: int) -> Tensor:
        """The n of each node at `end`: how many sources its graph has."""
        nodes = self.graph(end)._targets
        return self.kept(("graph sizes", end), lambda: graph_sizes(self.pairs, nodes))

    def _is_read(self, end: int) -> Tensor | None:
        graph = self.graph(end)
        if graph.self_pairs and not graph.is_bipartite:
            return None
        sources = graph._host_source_sizes()[graph._host_target_sizes() > 0]
        may_lack_one = not (graph.self_pairs and self.has_graph)
        return None if (sources > int(may_lack_one)).all() else self.degrees(end) > 0


class OffDiagonal(AllPairs):
    """The pairs of two sets but for source i with target i, which PyG takes for self loops."""

    has_graph = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._lacks = _is_on_diagonal(self.pairs).int()
        self.count -= int(self._lacks.sum())

    def without_loops(self) -> AllPairs:
        return self

    def loops(self) -> None:
        return None

    def _listed(self) -> Tensor:
        listed = super()._listed()
        return listed[:, listed[0] != listed[1]]

    def degrees(self, end: int) -> Tensor:
        return super().degrees(end) - pad(self._lacks, (0, self.sizes[end] - len(self._lacks)))


def _is_on_diagonal(pairs: Complete) -> Tensor:
    """Whether source i and target i are a pair, for each i that both sets have."""
    count = min(pairs.num_sources, pairs.num_targets)
    return pairs._sources.segment_of[:count] == pairs._targets.segment_of[:count]
