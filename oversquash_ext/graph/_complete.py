import numbers
from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import is_exporting_onnx
from oversquash_ext.graph._adjacency import Adjacency
from oversquash_ext.graph._cache import built_for_training
from oversquash_ext.graph._checks import (
    as_count,
    check_count,
    check_dense,
    check_elements,
    check_index_type,
    check_range,
    check_same_device,
)
from oversquash_ext.graph._csr import (
    MeasuredSegments,
    Segments,
    batch_from_sizes,
    can_check_later,
    check_sizes,
    extents_of,
    group_and_measure,
    group_unchecked,
)
from oversquash_ext.graph._masks import as_bool_mask
from oversquash_ext.graph._pairs import all_pairs, check_pair_count, pairs_into, random_pairs
from oversquash_ext.graph._sorting import Sorted, measured
from oversquash_ext.graph._transfers import Readback
from oversquash_ext.graph._two_sets import Extents, PairEnds, group_two_sets
from oversquash_ext.graph._value import GraphValue, Move


class Complete(GraphValue):
    """A batch of graphs in which every node neighbours every node of its own graph.

    It takes memory linear in the nodes: the n² edges are never built. For pairs from one set of
    nodes to another, see `between`.

    Args:
        batch: int32 or int64, [N], the graph of each node. It need not be sorted.
        num_graphs: by default the largest entry of `batch` plus one. Graphs may be empty.
        self_pairs: whether each node is also its own neighbour.

    Examples:
        >>> x, batch = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 0, 1])
        >>> ox.ops.aggregate(x, ox.Complete(batch))
        tensor([3., 3., 4.])
        >>> ox.ops.aggregate(x, ox.Complete(batch, self_pairs=False))
        tensor([2., 1., 0.])
    """

    _FIELDS = ("_targets", "_other_set", "_extents", "_host_ptrs", "_self_pairs")
    _other_set: Segments | None  # The sources, unless they are the targets.
    _host_ptrs: tuple[Tensor, ...]  # of the sources, then of the targets, or of the one set

    def __init__(
        self, batch: Tensor, num_graphs: int | None = None, *, self_pairs: bool = True
    ) -> None:
        self._check_batch(batch)
        count = None if num_graphs is None else as_count(num_graphs, "num_graphs")
        found = built_for_training(lambda: group_and_measure(batch, count, "batch", "num_graphs"))
        self._set(found, bool(self_pairs))
        self._published()

    @classmethod
    def between(
        cls, source_batch: Tensor, target_batch: Tensor, num_graphs: int | None = None
    ) -> "Complete":
        """Joins every source to every target of the same graph: cross-attention without padding.

        Every op that takes a `Complete` takes this one, with a row for each source in keys and
        values, and a row for each target in queries and the result. A graph may lack targets, or
        sources, in which case its targets get zeros. No source is taken to be a target, so no pair
        is left out. For a time of n² read sources × targets; in n log n, n is their sum.

        Args:
            source_batch: int32 or int64, [sources], the graph of each source, in any order.
            target_batch: int32 or int64, [targets], the graph of each target, in any order.
            num_graphs: by default the largest entry of either batch plus one.

        Returns:
            The pairs. Their `num_nodes` and `batch` raise a `ValueError`, as there are two of each.

        Examples:
            >>> proteins, ligands = torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1, 2])
            >>> cross = ox.Complete.between(proteins, ligands)
            >>> ox.ops.aggregate(torch.tensor([1.0, 2.0, 4.0]), cross)
            tensor([3., 4., 4., 0.])
        """
        cls._check_batch(source_batch, "source_batch")
        cls._check_batch(target_batch, "target_batch")
        check_same_device(source_batch, "source_batch", target_batch.device, "target_batch")
        count = None if num_graphs is None else as_count(num_graphs, "num_graphs")
        found = built_for_training(lambda: group_two_sets(source_batch, target_batch, count))
        graph = object.__new__(cls)
        graph._other_set, graph._targets = Segments(*found[:3]), Segments(*found[3:6])
        graph._extents, graph._host_ptrs, graph._self_pairs = found[6], found[7:], True
        return graph._published()

    @staticmethod
    def _check_batch(batch: Tensor, name: str = "batch") -> None:
        check_index_type(batch, name)
        if batch.dim() != 1:
            looks_like_edges = batch.dim() == 2 and batch.size(0) == 2
            raise ValueError(
                f"{name} must have shape [N], the graph of each node, not {list(batch.shape)}"
                + (". This looks like an edge_index." if looks_like_edges else "")
            )

    def _set(self, found: MeasuredSegments, self_pairs: bool) -> None:
        self._targets, self._extents, self._host_ptrs = *found[:2], found[2:]
        self._other_set, self._self_pairs = None, self_pairs

    @classmethod
    def _of(cls, found: MeasuredSegments, self_pairs: bool) -> Self:
        graph = object.__new__(cls)
        graph._set(found, self_pairs)
        return graph

    @classmethod
    def _unchecked(cls, batch: Tensor, host_sizes: Tensor, self_pairs: bool = True) -> Self:
        """For a sorted `batch` that we made from `host_sizes`. It does not synchronise a GPU."""
        if batch.is_cpu:
            return cls(batch, host_sizes.size(0), self_pairs=self_pairs)
        found = Sorted(*group_unchecked(batch, host_sizes.size(0)), is_sorted=True)
        host_ptr = torch.nn.functional.pad(host_sizes.cumsum(0, dtype=torch.int32), (1, 0))
        return cls._of(MeasuredSegments.of(measured(found, host_ptr)), self_pairs)

    @classmethod
    def _of_equal_sizes(cls, count: int, size: int, device: torch.device, self_pairs: bool) -> Self:
        """`count` graphs of `size` nodes, one after another. It does not synchronise a GPU."""
        check_elements((count, size), "the batch")
        dtype = torch.int64 if is_exporting_onnx() else torch.int32  # See reference/_onnx.
        ptr, host_ptr = (
            torch.arange(count + 1, dtype=dtype, device=own) * size for own in (device, "cpu")
        )
        nodes = torch.arange(count * size, dtype=dtype, device=device)
        graphs = Segments(ptr, nodes, nodes // torch.sym_max(size, 1))
        return cls._of(MeasuredSegments(graphs, extents_of(ptr, size, size), host_ptr), self_pairs)

    @classmethod
    def from_sizes(cls, sizes: Tensor | Sequence[int], *, self_pairs: bool = True) -> "Complete":
        """Builds graphs whose nodes lie one after another.

        Args:
            sizes: [graphs], the number of nodes in each.
            self_pairs: whether each node is also its own neighbour.

        Returns:
            The graphs, on the device of `sizes`.

        Examples:
            >>> ox.Complete.from_sizes([2, 0, 1]).batch
            tensor([0, 0, 2])
        """
        if not isinstance(sizes, Tensor):
            counts = [as_count(size, "each size") for size in sizes]
            if not torch.compiler.is_compiling():
                check_count(max([0, *counts]), "each size")
            sizes = torch.tensor(counts, dtype=torch.int64)
        check_index_type(sizes, "sizes")
        if sizes.dim() != 1:
            raise ValueError(f"sizes must have one dimension, not shape {list(sizes.shape)}")
        if can_check_later(sizes):
            check_count(sizes.size(0), "the number of sizes")
            host_sizes = Readback(sizes).wait()
            batch = torch.repeat_interleave(sizes.long(), output_size=check_sizes(host_sizes))
            build = partial(cls._unchecked, batch, host_sizes, bool(self_pairs))
            return built_for_training(build)._published()
        return cls(batch_from_sizes(sizes), sizes.size(0), self_pairs=self_pairs)

    @classmethod
    def from_mask(cls, mask: Tensor, *, self_pairs: bool = True) -> "Complete":
        """Builds the graphs of a padded batch.

        Args:
            mask: [..., N] or [..., N, 1], of any dtype: 1 for a real node, and 0 for padding.
            self_pairs: whether each node is also its own neighbour.

        Returns:
            The graphs, whose nodes are numbered as the rows of `x[mask]`.

        Examples:
            >>> ox.Complete.from_mask(torch.tensor([[1, 1, 0], [0, 0, 1]])).batch
            tensor([0, 0, 1])
        """
        mask = as_bool_mask(mask)
        if mask.dim() < 2:
            raise ValueError(f"mask must have shape [B, N], not {list(mask.shape)}")
        check_elements(mask.shape, "mask")
        mask = mask.squeeze(-1) if mask.dim() > 2 and mask.size(-1) == 1 else mask
        return cls.from_sizes(mask.sum(-1).flatten(), self_pairs=self_pairs)

    @property
    def self_pairs(self) -> bool:
        """Whether no pair is left out. Always true between two sets."""
        return self._self_pairs

    @property
    def is_bipartite(self) -> bool:
        """Whether `between` made it."""
        return self._other_set is not None

    @property
    def num_sources(self) -> int:
        """The number of nodes at which pairs start."""
        return self._sources.segment_of.size(0)

    @property
    def num_targets(self) -> int:
        """The number of nodes at which pairs end."""
        return self._targets.segment_of.size(0)

    @property
    def num_nodes(self) -> int:
        """The number of nodes in all graphs together."""
        self._require_one_set("num_nodes", "Use num_sources or num_targets.")
        return self.num_targets

    @property
    def num_graphs(self) -> int:
        """The number of graphs, with the empty ones."""
        return self._targets.size

    @property
    def batch(self) -> Tensor:
        """An int64 copy of the graph of each node."""
        self._require_one_set("batch", "Use source_batch or target_batch.")
        return self.target_batch

    @property
    def source_batch(self) -> Tensor:
        """An int64 copy of the graph of each source."""
        self._join_stream()
        return self._sources.segment_of.long()

    @property
    def target_batch(self) -> Tensor:
        """An int64 copy of the graph of each target."""
        self._join_stream()
        return self._targets.segment_of.long()

    @property
    def device(self) -> torch.device:
        """Where the graph's arrays lie."""
        return self._targets.ptr.device

    @property
    def _sources(self) -> Segments:
        return self._targets if self._other_set is None else self._other_set

    @property
    def _ends(self) -> PairEnds:
        return PairEnds(*self._sources, *self._targets)

    @property
    def _graphs(self) -> Segments:
        """The one set of nodes."""
        self._require_one_set("This layer or function")
        return self._targets

    @property
    def _host_ptr(self) -> Tensor:
        self._require_one_set("This layer or function")
        return self._host_ptrs[0]

    def _require_one_set(self, user: str, advice: str = "Use Complete(batch).") -> None:
        if self._other_set is not None:
            raise ValueError(
                f"{user} needs one set of nodes, but Complete.between joins two. {advice}"
            )

    def into(self, targets: Tensor) -> Adjacency:
        """Lists only the pairs that end in chosen nodes, such as each graph's root.

        Args:
            targets: node numbers, of which a repeated one counts once, or a bool [targets].

        Returns:
            Those pairs as edges, among the same nodes.

        Examples:
            >>> ox.Complete.from_sizes([2, 3]).into(torch.tensor([2])).edge_index.tolist()
            [[2, 3, 4], [2, 2, 2]]
        """
        check_dense(targets, "targets")
        check_same_device(targets, "targets", self.device, "the graph")
        if targets.dim() != 1:
            raise ValueError(f"targets must have one dimension, not shape {list(targets.shape)}")
        if targets.dtype == torch.bool:
            if targets.size(0) != self.num_targets:
                raise ValueError(
                    f"bool targets must have shape [{self.num_targets}], not {list(targets.shape)}"
                )
            targets = targets.nonzero().squeeze(1)
        check_index_type(targets, "targets")
        bound = "num_targets" if self.is_bipartite else "num_nodes"
        check_range(targets, "targets", self.num_targets, bound)
        self._join_stream()
        graphs = self._ends.sources_by_target()
        return self._listed(pairs_into(graphs, targets.long().unique(), self._self_pairs))

    def sample(self, fraction: float, *, seed: int) -> Adjacency:
        """Keeps a random share of the pairs, without listing the others.

        Args:
            fraction: the probability with which each ordered pair is kept.
            seed: gives the same pairs on every device. torch's own random state is left alone.

        Returns:
            The kept pairs as edges, among the same nodes.

        Examples:
            >>> kept = ox.Complete.from_sizes([1000]).sample(0.01, seed=0)
            >>> round(kept.num_edges, -3)  # of a million pairs
            10000
        """
        if not isinstance(fraction, numbers.Real):
            raise TypeError(f"fraction must be a number, not {type(fraction).__name__}")
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must lie between 0 and 1, not {fraction}")
        seed = as_count(seed, "seed")
        self._join_stream()
        graphs, total = self._ends.sources_by_target(), self._count_pairs()
        return self._listed(random_pairs(graphs, self._self_pairs, total, float(fraction), seed))

    def _listed(self, pairs: Tensor) -> Adjacency:
        build = partial(Adjacency._unchecked, pairs, self.num_sources, self.num_targets)
        return built_for_training(build)._published()

    def _host_sizes(self) -> Tensor:
        return _sizes(self._host_ptr)

    def _host_source_sizes(self) -> Tensor:
        return _sizes(self._host_ptrs[0])

    def _host_target_sizes(self) -> Tensor:
        return _sizes(self._host_ptrs[-1])

    def _count_pairs(self) -> int:
        pairs = int(self._host_source_sizes() @ self._host_target_sizes())
        return pairs - (0 if self._self_pairs else self.num_targets)

    def _all_pairs(self, limit: int, user: str) -> Tensor:
        """Sorted by target, then source. `user` needs them, says the error above `limit`."""
        graphs = self._ends.sources_by_target()
        if not can_check_later(graphs.ptr):
            return all_pairs(graphs, self._self_pairs, limit, user)
        check_pair_count(total := self._count_pairs(), limit, user)
        targets = torch.arange(self.num_targets, device=self.device)
        return pairs_into(graphs, targets, self._self_pairs, total)

    def _map(self, move: Move) -> Self:
        moved = self._copy()
        moved._targets, moved._extents = Segments(*map(move, self._targets)), move(self._extents)
        if self._other_set is not None:
            moved._other_set = Segments(*map(move, self._other_set))
        return moved

    def _repeated(self, copies: int) -> "Complete":
        """Copies of the batch side by side, each with nodes and graphs of its own."""

        def side_by_side(values: Tensor, step: int) -> Tensor:
            copy = torch.arange(copies, dtype=values.dtype, device=values.device)
            return (values + copy.unsqueeze(1) * step).flatten()

        def offsets(ptr: Tensor, nodes: int) -> Tensor:
            return torch.nn.functional.pad(side_by_side(ptr[1:], nodes), (1, 0))

        def segments(ptr: Tensor, perm: Tensor, batch: Tensor) -> Segments:
            nodes, graphs = perm.size(0), self.num_graphs
            return Segments(
                offsets(ptr, nodes), side_by_side(perm, nodes), side_by_side(batch, graphs)
            )

        repeated, counts = self._copy(), (self.num_sources, self.num_targets)
        repeated._host_ptrs = tuple(offsets(x, counts[i]) for i, x in enumerate(self._host_ptrs))
        repeated._targets = segments(*self._targets)
        if self._other_set is not None:
            repeated._other_set = segments(*self._other_set)
        return repeated

    def _reversed(self) -> "Complete":
        """All pairs from the targets to the sources."""
        if self._other_set is None:
            return self
        graph, old = self._copy(), Extents.of(self._extents)
        graph._targets, graph._other_set = self._other_set, self._targets
        sizes = old.most_sources, old.most_targets, old.mean_sources, old.mean_targets
        graph._extents = extents_of(self._extents, old.degree, *sizes)
        graph._host_ptrs = self._host_ptrs[::-1]
        return graph

    def _with_self_pairs(self, self_pairs: bool) -> "Complete":
        if not self_pairs:
            self._require_one_set("Leaving out self pairs", "No source there is also a target.")
        changed = self._copy()
        changed._self_pairs = self_pairs
        return changed

    def __repr__(self) -> str:
        if self.is_bipartite:
            return (
                f"Complete(num_sources={self.num_sources}, num_targets={self.num_targets}, "
                f"num_graphs={self.num_graphs}, device='{self.device}')"
            )
        return (
            f"Complete(num_nodes={self.num_nodes}, num_graphs={self.num_graphs}, "
            f"self_pairs={self.self_pairs}, device='{self.device}')"
        )


def _sizes(host_ptr: Tensor) -> Tensor:
    return host_ptr.cpu().diff().long()  # torch.load may have put it on a GPU.
