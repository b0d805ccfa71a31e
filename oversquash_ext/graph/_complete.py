import numbers
from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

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
from oversquash_ext.graph._pairs import all_pairs, check_pair_count, pairs_into, random_pairs
from oversquash_ext.graph._sorting import Sorted, measured
from oversquash_ext.graph._transfers import Readback
from oversquash_ext.graph._value import GraphValue, Move


class Complete(GraphValue):
    """A batch of graphs in which every node neighbours every node of its own graph.

    It takes memory linear in the nodes: the n² edges are never built.

    Args:
        batch: int32 or int64, [N], the graph of each node. It need not be sorted.
        num_graphs: by default the largest entry of `batch` plus one. Graphs may be empty.
        self_pairs: whether each node is also its own neighbour.
    """

    _FIELDS = ("_graphs", "_extents", "_host_ptr", "_self_pairs")

    def __init__(
        self, batch: Tensor, num_graphs: int | None = None, *, self_pairs: bool = True
    ) -> None:
        self._check_batch(batch)
        count = None if num_graphs is None else as_count(num_graphs, "num_graphs")
        found = built_for_training(lambda: group_and_measure(batch, count, "batch", "num_graphs"))
        self._set(found, bool(self_pairs))
        self._published()

    @staticmethod
    def _check_batch(batch: Tensor) -> None:
        check_index_type(batch, "batch")
        if batch.dim() != 1:
            looks_like_edges = batch.dim() == 2 and batch.size(0) == 2
            raise ValueError(
                f"batch must have shape [N], the graph of each node, not {list(batch.shape)}"
                + (". This looks like an edge_index." if looks_like_edges else "")
            )

    def _set(self, found: MeasuredSegments, self_pairs: bool) -> None:
        self._graphs, self._extents, self._host_ptr = found
        self._self_pairs = self_pairs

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
        ptr, host_ptr = (
            torch.arange(count + 1, dtype=torch.int32, device=own) * size for own in (device, "cpu")
        )
        nodes = torch.arange(count * size, dtype=torch.int32, device=device)
        graphs = Segments(ptr, nodes, nodes // torch.sym_max(size, 1))
        return cls._of(MeasuredSegments(graphs, extents_of(ptr, size, size), host_ptr), self_pairs)

    @classmethod
    def from_sizes(cls, sizes: Tensor | Sequence[int], *, self_pairs: bool = True) -> "Complete":
        """Graphs whose nodes lie one after another, on the device of `sizes`."""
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
        """The graphs of a padded batch. `mask` is bool [B, N], true for a real node.

        The nodes are numbered as the rows of `x[mask]`.
        """
        check_mask(mask)
        check_elements(mask.shape, "mask")
        return cls.from_sizes(mask.sum(1), self_pairs=self_pairs)

    @property
    def self_pairs(self) -> bool:
        return self._self_pairs

    @property
    def num_nodes(self) -> int:
        return self._graphs.segment_of.size(0)

    @property
    def num_graphs(self) -> int:
        return self._graphs.size

    @property
    def batch(self) -> Tensor:
        """An int64 copy of the graph of each node."""
        self._join_stream()
        return self._graphs.segment_of.long()

    @property
    def device(self) -> torch.device:
        return self._graphs.ptr.device

    def into(self, targets: Tensor) -> Adjacency:
        """Only the pairs that end in chosen nodes, such as each graph's root.

        Args:
            targets: node numbers, of which a repeated one counts once, or a bool [N].
        """
        check_dense(targets, "targets")
        check_same_device(targets, "targets", self.device, "the graph")
        if targets.dim() != 1:
            raise ValueError(f"targets must have one dimension, not shape {list(targets.shape)}")
        if targets.dtype == torch.bool:
            if targets.size(0) != self.num_nodes:
                raise ValueError(
                    f"bool targets must have shape [{self.num_nodes}], not {list(targets.shape)}"
                )
            targets = targets.nonzero().squeeze(1)
        check_index_type(targets, "targets")
        check_range(targets, "targets", self.num_nodes, "num_nodes")
        self._join_stream()
        return self._listed(pairs_into(self._graphs, targets.long().unique(), self._self_pairs))

    def sample(self, fraction: float, *, seed: int) -> Adjacency:
        """Keeps each ordered pair with the probability `fraction`, without listing the others.

        A seed gives the same pairs on every device, and torch's own random state is left alone.
        """
        if not isinstance(fraction, numbers.Real):
            raise TypeError(f"fraction must be a number, not {type(fraction).__name__}")
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must lie between 0 and 1, not {fraction}")
        seed = as_count(seed, "seed")
        self._join_stream()
        total = self._count_pairs()
        return self._listed(
            random_pairs(self._graphs, self._self_pairs, total, float(fraction), seed)
        )

    def _listed(self, pairs: Tensor) -> Adjacency:
        build = partial(Adjacency._unchecked, pairs, self.num_nodes, self.num_nodes)
        return built_for_training(build)._published()

    def _host_sizes(self) -> Tensor:
        return self._host_ptr.cpu().diff().long()  # torch.load may have put it on a GPU.

    def _count_pairs(self) -> int:
        sizes = self._host_sizes()
        return int(sizes @ sizes) - (0 if self._self_pairs else self.num_nodes)

    def _all_pairs(self, limit: int, user: str) -> Tensor:
        """Sorted by target. `user` names who needs them, for the error above `limit`."""
        if not can_check_later(self._graphs.ptr):
            return all_pairs(self._graphs, self._self_pairs, limit, user)
        check_pair_count(total := self._count_pairs(), limit, user)
        nodes = torch.arange(self.num_nodes, device=self.device)
        return pairs_into(self._graphs, nodes, self._self_pairs, total)

    def _map(self, move: Move) -> Self:
        moved = self._copy()
        moved._graphs, moved._extents = Segments(*map(move, self._graphs)), move(self._extents)
        return moved

    def _repeated(self, copies: int) -> "Complete":
        """Copies of the batch side by side, each with nodes and graphs of its own."""

        def side_by_side(values: Tensor, step: int) -> Tensor:
            copy = torch.arange(copies, dtype=values.dtype, device=values.device)
            return (values + copy.unsqueeze(1) * step).flatten()

        def offsets(ptr: Tensor) -> Tensor:
            return torch.nn.functional.pad(side_by_side(ptr[1:], self.num_nodes), (1, 0))

        ptr, perm, batch = self._graphs
        repeated = self._copy()
        repeated._host_ptr = offsets(self._host_ptr)
        repeated._graphs = Segments(
            offsets(ptr), side_by_side(perm, self.num_nodes), side_by_side(batch, self.num_graphs)
        )
        return repeated

    def _with_self_pairs(self, self_pairs: bool) -> "Complete":
        changed = self._copy()
        changed._self_pairs = self_pairs
        return changed

    def __repr__(self) -> str:
        return (
            f"Complete(num_nodes={self.num_nodes}, num_graphs={self.num_graphs}, "
            f"self_pairs={self.self_pairs}, device='{self.device}')"
        )


def check_mask(mask: Tensor) -> None:
    check_dense(mask, "mask")
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be bool, true for a real node, not {mask.dtype}")
    if mask.dim() != 2:
        raise ValueError(f"mask must have shape [B, N], not {list(mask.shape)}")
