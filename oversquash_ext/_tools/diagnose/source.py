"""Opens whatever `diagnose` is given. The readers are slow to import, so each waits for its use."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.output import printable
from oversquash_ext._data.read_options import ReadOptions, add_reading_arguments

if TYPE_CHECKING:
    from oversquash_ext._data.listed import Listed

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
    from oversquash_ext._data.direction import Pairs
    from oversquash_ext._data.graph_file.formats import read_graph_file

    options, notes = options or ReadOptions(), list[str]()
    name = re.sub(r"^out\.", "", path.name).lstrip(".").partition(".")[0]  # KONECT's are out.NAME.
    batch = None
    if options.format is None and (found := _read_set(path, options, notes)):
        name, listed, batch = found[0] or name, found[1], found[2]
    else:
        listed = read_graph_file(path, options, notes)
    pairs, declared = Pairs(listed.source, listed.target), options.direction or listed.direction
    if declared == "directed" and listed.direction == "undirected":
        raise UserError(f"{path} declares its edges undirected; leave out --direction")
    is_directed = pairs.is_directed(path, declared)
    edge_index = torch.from_numpy(pairs.edge_index(is_directed))
    if batch is None:
        notes += pairs.notes(declared)
    edges = edge_index.size(1) if is_directed else edge_index.size(1) // 2
    description = (
        f"{listed.format}: {listed.num_nodes:,} node{'s' * (listed.num_nodes != 1)} and {edges:,} "
        f"{'directed' if is_directed else 'undirected'} edge{'s' * (edges != 1)}"
    )
    name, count = printable(name), listed.num_nodes
    return Source(name, edge_index, count, batch, is_directed, listed.node_name, notes, description)


def _read_set(
    path: Path, options: ReadOptions, notes: list[str]
) -> tuple[str | None, "Listed", Tensor] | None:
    """The name, the edges and the graph of each node, if `path` is a set of many graphs."""
    from oversquash_ext._data import molecule_set, ogb
    from oversquash_ext._data.graph_file.formats import suffix_of
    from oversquash_ext._data.graph_set import read_graph_set
    from oversquash_ext._data.listed import Listed, from_one
    from oversquash_ext._data.qm9.files import read_molecules
    from oversquash_ext._data.tu.dataset import read_structure

    suffix = suffix_of(path)
    is_archive = os.path.isdir(path) or suffix == "zip"
    if not is_archive and (suffix not in ("json", "jsonl") or not _holds_molecules(path)):
        return None
    options.check_unused(f"{path}, which is a set of graphs")
    name, direction = None, "undirected"
    if ogb.raw_folder(path) or molecule_set.graphs_file(path):
        found = read_graph_set(path, direction=options.direction, structure_only=True)
        name, words, edges, batch = found.name, found.format, found.edge_index.numpy(), found.batch
        direction = "directed" if found.is_directed else options.direction or direction
        notes += found.notes
        node_name = _place_in_graph(batch)
    elif is_archive:
        name, edges, graph_of = read_structure(path, notes)
        words, batch, node_name = "a TU data set", torch.from_numpy(graph_of), from_one
    else:
        molecules = read_molecules(path).as_batch()
        edges, batch = molecules.edges.edge_index.numpy(), molecules.pairs.batch
        words, node_name = "a QM9 file", _place_in_graph(batch)
    return name, Listed(words, edges[0], edges[1], len(batch), node_name, direction), batch


def _holds_molecules(path: Path) -> bool:
    from oversquash_ext._data.text import opened_text

    with opened_text(path) as file:
        return re.search(r'"(atoms|node_features|targets)"\s*:', file.read(2**20)) is not None


def _place_in_graph(batch: Tensor) -> Callable[[int], str]:
    return lambda node: str(node - int(torch.searchsorted(batch, batch[node])))
