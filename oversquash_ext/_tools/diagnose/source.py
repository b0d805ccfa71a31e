"""Opens whatever `diagnose` is given."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from oversquash_ext._common.output import printable
from oversquash_ext._data.edge_list import read_edge_list
from oversquash_ext._data.qm9.files import read_molecules
from oversquash_ext._data.tu.dataset import read_structure
from oversquash_ext._topology.graph import Graph


@dataclass(frozen=True)
class Source:
    name: str
    graph: Graph
    assumptions: list[str]
    node_name: Callable[[int], str]  # As the file has it.


def read_source(path: Path, has_header: bool | None) -> Source:
    notes: list[str] = []
    kind = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    if os.path.isdir(path) or kind == "zip":
        name, edges, graph_of = read_structure(path, notes)
        graph = Graph(torch.from_numpy(edges), len(graph_of), torch.from_numpy(graph_of))
        return Source(printable(name), graph, notes, lambda node: str(node + 1))
    name = printable(path.name.lstrip(".").partition(".")[0])
    if kind in ("json", "jsonl"):
        molecules = read_molecules(path).as_batch()
        graph = Graph(molecules.edges.edge_index, len(molecules.x), molecules.pairs.batch)
        return Source(name, graph, notes, lambda node: str(graph.graphs.position[node]))
    edges, names = read_edge_list(path, has_header, notes)
    graph = Graph(torch.from_numpy(edges), len(names), symmetrize=True)
    if loops := (edges[0] == edges[1]).sum():
        notes.append(f"dropped {loops:,} self loops")
    if repeats := edges.shape[1] - loops - graph.matrix.nnz // 2:
        notes.append(f"merged {repeats:,} edges that were repeated, or listed in both directions")
    return Source(name, graph, notes, names.__getitem__)
