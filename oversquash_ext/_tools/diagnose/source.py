"""Opens whatever `diagnose` is given. The readers are slow to import, so each waits for its use."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from oversquash_ext._common.output import printable
from oversquash_ext._data.read_options import ReadOptions, add_reading_arguments

__all__ = ["ReadOptions", "Source", "add_reading_arguments", "read_source"]


@dataclass(frozen=True)
class Source:
    name: str
    edge_index: Tensor  # As messages flow, so an undirected edge is there in both directions.
    num_nodes: int
    batch: Tensor | None  # None for one graph.
    is_directed: bool
    node_name: Callable[[int], str]  # As the file has it.
    assumptions: list[str]
    description: str  # One line, without a full stop: format, columns, nodes, edges, direction.


def read_source(path: Path, options: ReadOptions | None = None) -> Source:
    from oversquash_ext._data import molecule_set, ogb
    from oversquash_ext._data.direction import Pairs
    from oversquash_ext._data.edge_list import read_edge_list
    from oversquash_ext._data.graph_set import read_graph_set
    from oversquash_ext._data.qm9.files import read_molecules
    from oversquash_ext._data.tu.dataset import read_structure

    options = options or ReadOptions()
    notes: list[str] = []
    kind = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    name = path.name.lstrip(".").partition(".")[0]
    batch, is_directed = None, False
    if ogb.raw_folder(path) or molecule_set.graphs_file(path):
        found = read_graph_set(path, direction=options.direction, structure_only=True)
        name, words, edges, batch = found.name, found.format, found.edge_index.numpy(), found.batch
        notes, is_directed, node_name = found.notes, found.is_directed, _place_in_graph(batch)
    elif os.path.isdir(path) or kind == "zip":
        name, edges, graph_of = read_structure(path, notes)
        words, batch, node_name = "a TU data set", torch.from_numpy(graph_of), lambda n: str(n + 1)
    elif kind in ("json", "jsonl"):
        molecules = read_molecules(path).as_batch()
        edges, batch = molecules.edges.edge_index.numpy(), molecules.pairs.batch
        words, node_name = "a QM9 file", _place_in_graph(batch)
    else:
        edges, names = read_edge_list(path, options.header, notes)
        words, node_name = "an edge table", names.__getitem__
    pairs = Pairs(*edges)
    if batch is None:
        is_directed = pairs.is_directed(path, options.direction)
    edge_index = torch.from_numpy(pairs.edge_index(is_directed))
    nodes, count = len(names if batch is None else batch), edge_index.size(1) // (2 - is_directed)
    description = f"{words}: {nodes:,} nodes and {count:,} {'un' * (not is_directed)}directed edges"
    return Source(
        printable(name), edge_index, nodes, batch, is_directed, node_name, notes, description
    )


def _place_in_graph(batch: Tensor) -> Callable[[int], str]:
    return lambda node: str(node - int(torch.searchsorted(batch, batch[node])))
