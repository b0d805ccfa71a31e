"""The user's PyG graphs: their labels, masks and copies, and batches of them."""

import copy
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from oversquash_ext._common.errors import UserError
from oversquash_ext._compat.tensors import tree_leaves, version
from oversquash_ext._data.copies import copy_groups
from oversquash_ext._data.graph_set import GraphSet
from oversquash_ext._data.packed import offsets
from oversquash_ext._tools.compare.fingerprint import fingerprint
from oversquash_ext._tools.compare.splits import PARTS, three_parts

_INPUTS = {"x", "z", "pos", "edge_attr", "edge_type", "edge_weight"}
_MASKS = {f"{name}_mask": name for names in PARTS for name in names}


def pyg_data() -> Any:
    try:
        import torch_geometric.data
    except ImportError as error:
        raise UserError("your own model needs PyG: pip install 'oversquash-ext[pyg]'") from error
    return torch_geometric.data


def listed(graphs: Any, splits: Any) -> tuple[list[Any], Any]:
    """The graphs, and the splits that were given or that come with them."""
    data = pyg_data()
    if isinstance(graphs, Mapping):
        if splits is not None:
            raise UserError("graphs is already split into three data sets, so leave out splits")
        parts = [listed(own, ())[0] for own in three_parts(graphs, "a dict of data sets")]
        every = [graph for part in parts for graph in part]
        return every, torch.arange(len(every)).split(list(map(len, parts)))
    if splits is None and hasattr(graphs, "get_idx_split"):
        is_set = isinstance(graphs, data.Dataset)
        if is_set and list(graphs.indices()) != list(range(graphs.len())):
            raise UserError(
                "the data set was shuffled or cut, so its get_idx_split() no longer fits. Pass it "
                "whole, give splits=, or pass list(graphs) to have folds drawn."
            )
        splits = graphs.get_idx_split()
    if isinstance(graphs, data.Batch):
        graphs = graphs.to_data_list()
    elif isinstance(graphs, data.Data | data.HeteroData):
        graphs = [graphs]
    every = list(graphs) if isinstance(graphs, Iterable) or hasattr(graphs, "__getitem__") else []
    is_graph = [isinstance(own, data.Data | data.HeteroData) for own in every]
    if not every or not all(is_graph) or any(isinstance(own, data.Batch) for own in every):
        raise UserError(
            "graphs must be a PyG data set, a list of Data or one Data, and not a loader, a path "
            "or an empty list"
        )
    return every, splits


def from_graph_set(found: GraphSet) -> list[Any]:
    assert found.y is not None
    edge_batch, starts = found.batch[found.edge_index[0]], offsets(found.sizes)
    order, sizes = edge_batch.argsort(stable=True), found.sizes.tolist()
    counts = edge_batch.bincount(minlength=len(sizes)).tolist()
    y = found.y if found.y.is_floating_point() else found.y.squeeze(1)
    columns = {
        "edge_index": (found.edge_index - starts[edge_batch])[:, order].split(counts, 1),
        "y": y.split(sizes if found.labels_nodes else 1),
        "num_nodes": sizes,
    }
    if found.x is not None:
        columns["x"] = found.x.split(sizes)
    if found.edge_attr is not None:
        columns["edge_attr"] = found.edge_attr[order].split(counts)
    rows, make = zip(*columns.values(), strict=True), pyg_data().Data
    return [make(**dict(zip(columns, row, strict=True))) for row in rows]


class Graphs:
    def __init__(self, graphs: list[Any]) -> None:
        self.graphs, self.attributes = graphs, [graph.to_dict() for graph in graphs]
        self.is_hetero = hasattr(graphs[0], "edge_types")
        first = self.attributes[0].keys()
        for number, own in enumerate(self.attributes):
            if own.keys() != first:
                raise UserError(
                    f"only one of graphs 0 and {number} has {next(iter(own.keys() ^ first))}, so "
                    "they cannot be batched. A missing label is NaN."
                )

    def __len__(self) -> int:
        return len(self.graphs)

    @cached_property
    def sizes(self) -> Tensor:
        """The nodes of each graph. Of a heterogeneous one, those of the type that has labels."""
        kind = self._labelled_type
        owners = self.graphs if kind is None else [graph[kind] for graph in self.graphs]
        return torch.tensor([own.num_nodes or 0 for own in owners])

    @cached_property
    def _labelled_type(self) -> str | None:
        if "y" in self.attributes[0].get("_global_store", self.attributes[0]):
            return None
        kinds = getattr(self.graphs[0], "node_types", [])
        if len(kinds := [kind for kind in kinds if "y" in self.attributes[0][kind]]) != 1:
            raise UserError("the graphs need their labels in y, on one type of node at most")
        return kinds[0]

    @cached_property
    def _beside_labels(self) -> list[dict[str, Any]]:
        if not self.is_hetero:
            return self.attributes
        return [own[self._labelled_type or "_global_store"] for own in self.attributes]

    @cached_property
    def ys(self) -> list[Tensor]:
        return [torch.atleast_1d(torch.as_tensor(own["y"])) for own in self._beside_labels]

    def labels(self, of_nodes: bool) -> Tensor:
        """As `batch.y`, but a graph's several labels are always one row."""
        sizes = self.sizes.tolist()
        try:
            found = self.ys
            if not of_nodes:
                found = [y if len(y) == 1 else y[None] for y in found]
            elif list(map(len, found)) != sizes:
                raise UserError(
                    "the model gives a row for each node, but y has none for each. Pool the nodes."
                )
            return torch.cat(found).detach().cpu()
        except (RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f"the model gives a row for each {'node' if of_nodes else 'graph'}, so y must "
                f"hold numbers of one shape for each: {error}"
            ) from error

    def masks(self) -> dict[str, Tensor] | None:
        rows = self._beside_labels
        found = {
            part: torch.cat([torch.atleast_1d(torch.as_tensor(own[name])) for own in rows])
            for name, part in _MASKS.items()
            if name in rows[0]
        }
        return found or None

    def edge_attrs(self) -> list[str] | None:
        """The attributes with a row for each edge in every graph. None if that is in doubt."""
        names = [name for name in self._fitting(self._edge_counts) if name != "y"]
        doubtful = set(names) & set(self._fitting(self.sizes.tolist()))
        return None if doubtful or len(self) == 1 else names

    def copies(self, read: Collection[str]) -> Tensor:
        """Groups the graphs by their usual features, and by all else that the model has `read`."""
        if self.is_hetero:
            inputs = sorted({*_INPUTS, "edge_index"})
            return _numbered(
                [store.get(name) for store in own.values() for name in inputs]
                for own in self.attributes
            )
        names = (_INPUTS | set(read)) & self.attributes[0].keys() - {"y", "edge_index", *_MASKS}
        of_nodes, of_edges = self._fitting(self.sizes.tolist()), self._fitting(self._edge_counts)
        of_edges = [
            own for own in of_edges if own in names and ("edge" in own or own not in of_nodes)
        ]
        of_nodes = [own for own in of_nodes if own in names and own not in of_edges]
        nodes, edges = (
            [torch.cat([own[name] for own in self.attributes]) for name in chosen]
            for chosen in (of_nodes, of_edges)
        )
        if others := sorted(names - {*of_nodes, *of_edges}):
            kinds = _numbered([own[name] for name in others] for own in self.attributes)
            nodes.append(kinds.repeat_interleave(self.sizes))
        shifts = offsets(self.sizes)[:-1].repeat_interleave(torch.tensor(self._edge_counts))
        return copy_groups(torch.cat(self._edges, 1).cpu() + shifts, self.sizes, nodes, edges)

    @cached_property
    def _edges(self) -> list[Tensor]:
        none = torch.zeros(2, 0, dtype=torch.int64)
        return [own.get("edge_index", none).reshape(2, -1) for own in self.attributes]

    @cached_property
    def _edge_counts(self) -> list[int]:
        return [own.size(1) for own in self._edges]

    def _fitting(self, counts: list[int]) -> list[str]:
        """The attributes that have this many rows in each graph."""

        def fits(value: Any, count: int) -> bool:
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided
            return is_dense and value.shape[:1] == (count,)

        return [
            name
            for name in self.attributes[0]
            if "index" not in name
            and all(map(fits, (own[name] for own in self.attributes), counts))
        ]


def _numbered(values: Iterable[object]) -> Tensor:
    return torch.from_numpy(np.unique(list(map(fingerprint, values)), return_inverse=True)[1])


class PygFeed:
    """`sizes` counts the rows that the model owes for each graph, if those are its nodes."""

    def __init__(self, graphs: Any, device: str, sizes: Tensor | None = None) -> None:
        self.graphs, self.device, self.sizes = graphs, device, sizes
        self._kept: dict[tuple[int, ...], tuple[Any, list[int]]] = {}

    def batch(self, graphs: Tensor, recurs: bool = False) -> Any:
        """A batch that the model may change as it likes."""
        numbers, is_only = tuple(graphs.tolist()), len(self.graphs) == 1
        batch, versions = self._kept.get(numbers, (None, None))
        if batch is None or versions != _versions(batch):
            batch = pyg_data().Batch.from_data_list([self.graphs[number] for number in numbers])
            if not (recurs or is_only):
                return batch.to(self.device)
            batch = batch.to(self.device) if is_only else batch
            self._kept[numbers] = batch, _versions(batch)
        return copy.copy(batch).to(self.device)

    def outputs(self, model: Module, graphs: Tensor, recurs: bool = False) -> Tensor:
        out = model(self.batch(graphs, recurs))
        if not isinstance(out, Tensor):
            raise UserError(f"the model must return one tensor, not a {type(out).__name__}")
        if self.sizes is not None:
            return self._without_added_nodes(out, graphs)
        if len(graphs) == 1 and out.shape[:1] != (1,):  # The model has squeezed it.
            return out[None]
        if out.shape[:1] != graphs.shape:
            raise UserError(f"the model gives {list(out.shape)} for {len(graphs)} graphs")
        return out

    def _without_added_nodes(self, out: Tensor, graphs: Tensor) -> Tensor:
        assert self.sizes is not None
        sizes = self.sizes[graphs].tolist()
        if out.shape[:1] == (sum(sizes),):
            return out
        grown = [self.graphs[number].num_nodes for number in graphs.tolist()]
        if out.shape[:1] != (sum(grown),):
            raise UserError(f"the model gives {list(out.shape)} for {sum(grown)} nodes")
        return torch.cat([own[:size] for own, size in zip(out.split(grown), sizes, strict=True)])


def _versions(batch: Any) -> list[int]:
    return [version(own) for own in tree_leaves(batch.to_dict()) if isinstance(own, Tensor)]
