"""Many graphs as plain tensors, with whatever features, labels and splits their files give."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.splits import Fold
from oversquash_ext._data.tu.dataset import read_dataset


class GraphSet(NamedTuple):
    """Nodes and edges lie graph after graph. Whole numbers are int64, and others float32."""

    name: str
    format: str  # In words, for the user.
    sizes: Tensor  # The nodes of each graph.
    edge_index: Tensor  # Numbered over all graphs. An undirected edge is there in both directions.
    is_directed: bool
    notes: list[str]  # What had to be assumed.
    x: Tensor | None = None  # [nodes, features]
    edge_attr: Tensor | None = None  # [edges, features]
    y: Tensor | None = None  # [graphs or nodes, tasks]. A missing label is NaN.
    labels_nodes: bool = False  # Whether `y` and `splits` are of nodes, and not of graphs.
    splits: list[Fold] | None = None  # One, or the folds of a cross-validation.

    @property
    def batch(self) -> Tensor:
        return torch.repeat_interleave(self.sizes)


def read_graph_set(
    path: Path,
    *,
    direction: str | None = None,
    split: str | None = None,
    structure_only: bool = False,
) -> GraphSet:
    """Reads an OGB folder, a set of molecules such as the peptides, or a TU folder or archive.

    `direction` and `split`, the name of a folder in split/, settle what an OGB folder leaves open.
    With `structure_only`, features, labels and splits may be left unread.
    """
    from oversquash_ext._data import molecule_set, ogb  # They import this module.

    if (raw := ogb.raw_folder(path)) is not None:
        return ogb.read_ogb(raw, direction, split, structure_only)
    if split is not None:
        raise UserError(f"--split chooses among the splits of an OGB folder, and {path} is none")
    if direction == "directed":
        raise UserError(f"the format of {path} is undirected; leave out --direction")
    if (file := molecule_set.graphs_file(path)) is not None:
        return molecule_set.read_molecule_set(file, structure_only)
    return _tu_set(path)


def _tu_set(path: Path) -> GraphSet:
    data = read_dataset(path, seed=0, split_copies=True)  # Whoever trains looks for copies.
    graphs, folds = data.graphs, data.folds if data.has_fold_file else None
    notes = [note for note in data.assumptions if not note.startswith("no fold file")]
    found = GraphSet(data.name, "a TU data set", graphs.sizes, graphs.edges, False, notes)
    return found._replace(x=graphs.x, y=graphs.labels[:, None], splits=folds)
