"""The rewirings as PyG transforms. They are plain callables, so PyG need not be imported."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from oversquash_ext._topology.graph import Graph
from oversquash_ext.rewiring._edge_attrs import extended_attrs
from oversquash_ext.rewiring._expander import expander_change
from oversquash_ext.rewiring._fosr import fosr_change
from oversquash_ext.rewiring._rewired import Change, Original
from oversquash_ext.rewiring._sdrf import sdrf_change


def _sorted_names(names: Iterable[str]) -> tuple[str, ...]:
    """Checks `edge_attrs`, and gives it one spelling: PyG tells transforms apart by their repr."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        names = list(names)
        if all(isinstance(name, str) for name in names):
            return tuple(sorted(set(names)))
    raise TypeError(f"edge_attrs must be a list of names, not {names!r:.80}")


@dataclass(frozen=True, kw_only=True)
class _Transform(ABC):
    num_types: int | None = None
    seed: int = 0
    edge_attrs: Sequence[str] | None = None
    symmetrize: bool = False

    def __post_init__(self) -> None:
        # Wrong options fail here, and not later inside a loader's worker.
        if self.edge_attrs is not None:
            object.__setattr__(self, "edge_attrs", _sorted_names(self.edge_attrs))
        no_edges = torch.zeros(2, 0, dtype=torch.int64)
        self._change(Original(no_edges, 0, None, None, self.num_types, self.symmetrize).graph)

    @abstractmethod
    def _change(self, graph: Graph) -> Change: ...

    def __call__(self, data: Any) -> Any:
        """Rewires one graph.

        Args:
            data: a PyG `Data` with an `edge_index` [2, E], and not a `Batch`.

        Returns:
            A shallow copy, with the new `edge_index`, `edge_type` and attributes of the edges.

        Examples:
            >>> from torch_geometric.data import Data
            >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
            >>> data = Data(edge_index=path, num_nodes=3)
            >>> ox.rewiring.FoSR(num_edges=1)(data).num_edges, data.num_edges
            (6, 4)
        """
        self._check(data)
        types = getattr(data, "edge_type", None)
        original = Original(
            data.edge_index, data.num_nodes, None, types, self.num_types, self.symmetrize
        )
        change, result = self._change(original.graph), copy.copy(data)
        result.update(extended_attrs(data, self.edge_attrs, change))
        result.edge_index, result.edge_type = original.after(change)
        return result

    def _check(self, data: Any) -> None:
        name = type(self).__name__
        if hasattr(data, "to_data_list"):
            raise TypeError(
                f"{name} takes one graph, not a Batch. Give it to the data set, or call "
                f"rewiring.{name.lower()}(..., batch=data.batch)."
            )
        is_homogeneous = hasattr(data, "edge_attrs") and not hasattr(data, "edge_types")
        if not is_homogeneous or data.edge_index is None:
            raise TypeError(f"{name} takes a PyG Data with an edge_index, not {data!r:.80}")
        if "edge_type" in data and self.num_types is None:
            raise ValueError(
                f"The data has an edge_type, so give {name}(num_types=...). One graph may lack "
                "some relations, and the new edges must have the same number in all."
            )


@dataclass(frozen=True)
class FoSR(_Transform):
    """Applies `fosr` to a PyG `Data`: sets `edge_type`, and extends the edges' attributes.

    New edges get an `edge_weight` of 1, zeros in other tensors, arrays and lists of numbers, and
    None in other lists. A length cannot show what an attribute belongs to, so without
    `edge_attrs` its name decides:

    - One with the word "edge", such as `edge_attr`, is extended.
    - One of a second set of edges, such as `edge_label` or `edge_attr_2` beside `edge_index_2`,
      is left alone. So is `x`, `pos`, `z`, `batch`, `n_id`, or one with the word "node".
    - Any other is a `ValueError` if it has as many rows as there are edges. In a large data set
      that happens by chance, so give `edge_attrs` if you have attributes under your own names.

    Args:
        num_edges: undirected edges to add.
        power_steps: of the power iteration before each edge.
        num_types: the number of given relations, which data with an `edge_type` needs.
        seed: decides the draws.
        edge_attrs: all the attributes that have a row for each edge. Others are left alone.
        symmetrize: choose the new edges as if every given edge went both ways.

    Examples:
        >>> from torch_geometric.data import Data
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> data = Data(edge_index=path, num_nodes=3, length=torch.ones(4))
        >>> ox.rewiring.FoSR(num_edges=1, edge_attrs=["length"])(data).length.tolist()
        [1.0, 1.0, 1.0, 1.0, 0.0, 0.0]
    """

    num_edges: int = 10
    _: KW_ONLY
    power_steps: int = 50

    def _change(self, graph: Graph) -> Change:
        return fosr_change(graph, self.num_edges, self.power_steps, self.seed)


@dataclass(frozen=True)
class SDRF(_Transform):
    """Applies `sdrf` to a PyG `Data`, whose attributes it treats as `FoSR` does.

    If edges are removed, an `edge_label` with a row for each edge must be named in `edge_attrs`.

    Args:
        num_edges: the number of steps, each of which adds an undirected edge.
        tau: a pair's chance is softmax(tau × the curvature that it gives the worst edge).
        remove_above: each step also removes the most curved edge, if its curvature exceeds this.
        num_types: the number of given relations, which data with an `edge_type` needs.
        seed: decides the draws.
        edge_attrs: all the attributes that have a row for each edge, as in `FoSR`.
        symmetrize: choose the new edges as if every given edge went both ways.

    Examples:
        >>> from torch_geometric.data import Data
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> ox.rewiring.SDRF(num_edges=1)(Data(edge_index=path, num_nodes=3))
        Data(edge_index=[2, 6], num_nodes=3, edge_type=[6])
    """

    num_edges: int = 10
    _: KW_ONLY
    tau: float = 50.0
    remove_above: float | None = None

    def _change(self, graph: Graph) -> Change:
        return sdrf_change(graph, self.num_edges, self.tau, self.remove_above, self.seed)


@dataclass(frozen=True)
class Expander(_Transform):
    """Applies `expander` to a PyG `Data`, whose attributes it treats as `FoSR` does.

    Args:
        degree: twice the number of cycles.
        num_types: the number of given relations, which data with an `edge_type` needs.
        seed: decides the draws.
        edge_attrs: all the attributes that have a row for each edge, as in `FoSR`.
        symmetrize: choose the new edges as if every given edge went both ways.

    Examples:
        >>> from torch_geometric.data import Data
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> ox.rewiring.Expander(degree=2)(Data(edge_index=path, num_nodes=3))
        Data(edge_index=[2, 6], num_nodes=3, edge_type=[6])
    """

    degree: int = 4

    def _change(self, graph: Graph) -> Change:
        return expander_change(graph, self.degree, self.seed)
