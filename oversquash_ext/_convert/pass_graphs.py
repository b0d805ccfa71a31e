"""Builds each graph once for a forward pass, and never keeps one beyond it.

On a GPU the host waits once in a pass. It does so for the first graph's check, so that a bad index
never reaches the model's own code. A model that builds several graphs reads all their checks at the
end of its pass instead, once it is known to.
"""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.dispatch import is_plain
from oversquash_ext._convert.arguments import as_edge_index, is_index
from oversquash_ext._convert.given_graphs import GivenGraphs
from oversquash_ext._layers.layer import complete_graph
from oversquash_ext._library import is_eager
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._cache import GraphCache, Source
from oversquash_ext.graph._crossing import CrossingCheck, checked_batch
from oversquash_ext.graph._csr import MeasuredSegments, Segments, can_check_later
from oversquash_ext.graph._host import HostAdjacency, sort_on_host
from oversquash_ext.graph._sorting import Limit, RangeCheck, SegmentSort
from oversquash_ext.graph._transfers import is_capturing


class PassGraphs:
    """The graphs of one forward pass. Outside a model's call, `is_running` is False."""

    def __init__(self, *, is_running: bool, builds_several: bool = False) -> None:
        self.is_running, self.builds_several = is_running, builds_several
        self.cache, self.given = GraphCache(), GivenGraphs()
        self.checks: list[RangeCheck | CrossingCheck] = []
        # Beside a built Complete the host must not wait, so these are read once they are ready.
        self.late_checks: list[CrossingCheck] = []
        self.has_checked = False
        self._first: tuple[Source, tuple[int, int], HostAdjacency] | None = None

    def finish_checks(self) -> None:
        while self.checks:
            self.checks.pop(0).finish()

    def adjacency(
        self,
        edges: Tensor | Adjacency,
        edge_type: Tensor | None,
        sizes: tuple[int, int],
        reverse: bool,
        user: int,
    ) -> Adjacency:
        if edge_type is None and not reverse and (first := self._first_small(edges, sizes)):
            return first
        given = self.given.graph_of(edges)
        if given is not None and given is not edges:
            built_for = given.num_sources, given.num_targets
            if (built_for[::-1] if reverse else built_for) != sizes:  # The model added nodes.
                edge_type, given = given.edge_type if edge_type is None else edge_type, None
        if given is not None:
            given._join_stream()
            graph = given._reversed() if reverse else given
            if edge_type is None:
                return graph
            return self.cache.get(
                graph, graph.device, lambda: graph._with_types(edge_type), [edge_type], user
            )
        assert isinstance(edges, Tensor)
        sources = [edges] if edge_type is None else [edges, edge_type]
        return self.cache.get(
            (sizes, reverse),
            edges.device,
            lambda: self._sorted(edges, edge_type, sizes, reverse),
            sources,
            user,
        )

    def _first_small(self, edges: Any, sizes: tuple[int, int]) -> HostAdjacency | None:
        """Most passes have one graph. A small one is sorted in less time than the cache takes."""
        if not (is_plain(edges) and self.given.is_empty()):
            return None
        if self._first is not None and self._first[0].tensor() is not None:
            source, built_for, first = self._first
            return first if built_for == sizes and source.matches(edges) else None
        graph = sort_on_host(edges, *sizes)
        self._first = None if graph is None else (Source(edges), sizes, graph)
        return graph

    def _sorted(
        self, edges: Tensor, edge_type: Tensor | None, sizes: tuple[int, int], reverse: bool
    ) -> Adjacency:
        listed = edges.flip(0) if reverse else edges
        if (small := sort_on_host(listed, *sizes)) is not None:
            if edge_type is not None:
                small._set_types(edge_type, None)
            return small
        if not self.is_running or torch.compiler.is_compiling():
            return Adjacency(listed, sizes, edge_type=edge_type)
        graph, check = Adjacency._checked_later(listed, sizes, edge_type)
        if check is not None:
            self.checks.append(check)
            # Each layer sorts an inference tensor again, so all its checks are read at the end.
            if not edges.is_inference():
                self.builds_several |= self.has_checked
                self.has_checked = True
                if not self.builds_several:
                    self.finish_checks()
        return graph

    def start_pairs(self, batch: Any) -> None:
        """Starts to check `batch` on a GPU, so that the result is there when a layer needs it."""
        if is_index(batch, 1) and can_check_later(batch) and not batch.is_inference():
            self._sort_of(batch)

    def pairs(
        self, nodes: int, device: torch.device, batch: Tensor | Complete | None, self_pairs: bool
    ) -> Complete:
        """Returns all pairs among the nodes, which are one graph if there is no `batch`."""
        if not isinstance(batch, Tensor):
            return complete_graph(nodes, device, batch, self_pairs)

        def build() -> Complete:
            if not can_check_later(batch):
                return Complete(batch, self_pairs=self_pairs)
            Complete._check_batch(batch)
            return Complete._of(MeasuredSegments.of(self._sort_of(batch).finish()), self_pairs)

        return self.cache.get(("pairs", self_pairs), batch.device, build, [batch], "pairs")

    def _sort_of(self, batch: Tensor) -> SegmentSort:
        limit = Limit("batch", None, "num_graphs")
        return self.cache.get(
            "sort", batch.device, lambda: SegmentSort(batch, limit, measures=True), [batch], "sort"
        )

    def start_crossing_check(self, batch: Tensor | Complete, edges: Any) -> CrossingCheck | None:
        """Starts to check that no edge joins two graphs, unless the call is traced or captured."""
        graph_of = graph_of_each_node(batch)
        edge_index = _on_device(self.given.graph_of(edges) or edges, batch.device)
        if edge_index is None or not is_eager((graph_of, edge_index)):
            return None
        if graph_of.is_cpu:
            return CrossingCheck(graph_of, edge_index)
        if is_capturing(batch.device):
            return None
        sources = [graph_of, edge_index]
        return self.cache.get(
            "crossing", batch.device, lambda: CrossingCheck(*sources), sources, "crossing"
        )

    def checked_pairs(self, batch: Tensor | Complete, edges: Any, self_pairs: bool) -> Complete:
        """Returns all pairs of the batch, and raises if one of `edges` joins two of its graphs."""
        check = self.start_crossing_check(batch, edges)
        pairs = self.pairs(0, batch.device, batch, self_pairs)
        is_on_cpu = pairs._graphs.ptr.is_cpu
        must_not_wait = isinstance(batch, Complete) and not is_on_cpu
        if check is not None and is_on_cpu:
            check.finish()
        elif check is not None:
            (self.late_checks if must_not_wait else self.checks).append(check)
        elif not must_not_wait and (listed := _on_device(edges, pairs.device)) is not None:
            (ptr, perm, graph_of), pairs = pairs._graphs, pairs._copy()  # The call is traced.
            pairs._targets = Segments(ptr, perm, checked_batch(graph_of, listed))
        return pairs


def _on_device(edges: Any, device: torch.device) -> Tensor | None:
    edge_index = as_edge_index(edges)
    return edge_index if edge_index is not None and edge_index.device == device else None


def graph_of_each_node(batch: Tensor | Complete) -> Tensor:
    if isinstance(batch, Complete):
        batch._join_stream()
        return batch._graphs.segment_of
    Complete._check_batch(batch)
    return batch
