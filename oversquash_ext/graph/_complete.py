import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from oversquash_ext.graph._adjacency import Adjacency
from oversquash_ext.graph._checks import (
    as_count,
    check_count,
    check_dense,
    check_elements,
    check_index_type,
    check_range,
    check_same_device,
)
from oversquash_ext.graph._links import batch_from_sizes, group_nodes
from oversquash_ext.graph._pairs import pairs_into, random_pairs


class Complete:
    """A batch of graphs in which every node neighbours every node of its own graph.

    It takes memory linear in the nodes: the n² edges are never built.

    Args:
        batch: int32 or int64, [N], the graph of each node. It need not be sorted.
        num_graphs: by default the largest entry of `batch` plus one. Graphs may be empty.
        self_pairs: whether each node is also its own neighbour.
    """

    def __init__(
        self, batch: Tensor, num_graphs: int | None = None, *, self_pairs: bool = True
    ) -> None:
        check_index_type(batch, "batch")
        if batch.dim() != 1:
            looks_like_edges = batch.dim() == 2 and batch.size(0) == 2
            raise ValueError(
                f"batch must have shape [N], the graph of each node, not {list(batch.shape)}"
                + (". This looks like an edge_index." if looks_like_edges else "")
            )
        count = None if num_graphs is None else as_count(num_graphs, "num_graphs")
        self._graphs, self._mean_degree = group_nodes(batch, count)
        self._self_pairs = bool(self_pairs)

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
        return self._graphs.group_of.size(0)

    @property
    def num_graphs(self) -> int:
        return self._graphs.size

    @property
    def batch(self) -> Tensor:
        """An int64 copy of the graph of each node."""
        return self._graphs.group_of.long()

    @property
    def device(self) -> torch.device:
        return self._graphs.ptr.device

    def to(self, device: torch.device | str | int) -> "Complete":
        """The same graphs on `device`, without checking or sorting them again."""
        moved = self._with_self_pairs(self._self_pairs)
        moved._graphs = self._graphs.to(torch.device(device))
        moved._mean_degree = self._mean_degree.to(device)
        return moved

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
        edge_index = pairs_into(self._graphs, targets.long().unique(), self._self_pairs)
        return Adjacency(edge_index, self.num_nodes)

    def sample(self, fraction: float, *, seed: int) -> Adjacency:
        """Keeps each ordered pair with the probability `fraction`, without listing the others.

        A seed gives the same pairs on every device, and torch's own random state is left alone.
        """
        if not isinstance(fraction, numbers.Real):
            raise TypeError(f"fraction must be a number, not {type(fraction).__name__}")
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must lie between 0 and 1, not {fraction}")
        seed = as_count(seed, "seed")
        edge_index = random_pairs(self._graphs, self._self_pairs, float(fraction), seed)
        return Adjacency(edge_index, self.num_nodes)

    def _with_self_pairs(self, self_pairs: bool) -> "Complete":
        changed = object.__new__(type(self))
        changed._graphs = self._graphs
        changed._mean_degree = self._mean_degree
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
