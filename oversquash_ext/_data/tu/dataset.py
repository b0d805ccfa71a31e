"""Reads a TU data set, checks its files against each other, and notes what had to be assumed."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._data.copies import copy_groups
from oversquash_ext._data.packed import PackedGraphs
from oversquash_ext._data.splits import Fold, repeated_tests
from oversquash_ext._data.tu.colours import Colours
from oversquash_ext._data.tu.files import Files, opened
from oversquash_ext._data.tu.folds import folds_of
from oversquash_ext._data.tu.table import TEMPORAL, Table
from oversquash_ext._topology.partition import Integers

MAX_FEATURE_ENTRIES = 2**30


@dataclass(frozen=True)
class Dataset:
    name: str
    graphs: PackedGraphs
    classes: int
    has_attributes: bool
    folds: list[Fold]
    has_fold_file: bool
    assumptions: list[str]
    groups: Tensor  # Copies of a graph share a number.
    splits_copies: bool  # Whether the folds were allowed to.
    _colours: dict[int, Colours] = field(default_factory=dict, init=False)

    def colours(self, rounds: int) -> Colours:
        """Colours a set without attributes, once for all folds: no graph's label is used."""
        if rounds not in self._colours:
            self._colours[rounds] = Colours(self.graphs, rounds)
        return self._colours[rounds]

    def repeats(self, fold: int) -> Tensor:
        """Whether each test graph of the fold is a copy of a training or validation graph."""
        return repeated_tests(self.folds[fold], self.groups)

    def summary(self) -> Record:
        """Identifies the data by content, however and wherever the files were saved."""
        graphs, digest = self.graphs, hashlib.sha256()
        parts = (part for fold in self.folds for part in fold)
        for tensor in (graphs.x, graphs.sizes, graphs.edges, graphs.labels, *parts):
            digest.update(repr(list(tensor.shape)).encode())
            digest.update(tensor.contiguous().numpy().data)
        return {
            "name": self.name,
            "graphs": len(graphs.sizes),
            "nodes": graphs.x.size(0),
            "edges": graphs.edges.size(1) // 2,
            "features": graphs.x.size(1),
            "classes": self.classes,
            "has_attributes": self.has_attributes,
            "folds": len(self.folds),
            "has_fold_file": self.has_fold_file,
            "sha256": digest.hexdigest(),
        }


def read_dataset(source: Path, seed: int, split_copies: bool = False) -> Dataset:
    """Reads a folder or an archive. `seed` draws the folds of a set that has no fold file."""
    notes: list[str] = []
    with opened(source) as files:
        edge_table = Table(files.required("A.txt"), columns=2)
        indicator = Table(files.required("graph_indicator.txt"), columns=1)
        label_table = _class_table(files, edge_table, notes)
        graph_of = _graph_of_nodes(indicator, label_table, notes)
        classes, labels = np.unique(label_table.integers()[:, 0], return_inverse=True)
        if len(classes) < 2:
            raise UserError(f"{label_table.file} has one class only, so there is nothing to learn")
        x = _features(files, indicator, edge_table, notes)
        edges = _edges(files, edge_table, indicator, graph_of, notes)
        graphs = PackedGraphs.pack(*map(torch.from_numpy, (x, edges, graph_of, labels)))
        groups = copy_groups(graphs.edges, graphs.sizes, graphs.x)
        fold_file = files.optional("splits.json")
        return Dataset(
            name=files.name,
            graphs=graphs,
            classes=len(classes),
            has_attributes=files.optional("node_attributes.txt") is not None,
            folds=folds_of(fold_file, groups, graphs.labels, seed, split_copies, notes),
            has_fold_file=fold_file is not None,
            assumptions=notes,
            groups=groups,
            splits_copies=split_copies,
        )


def _class_table(files: Files, edges: Table, notes: list[str]) -> Table:
    """The graphs' labels or, as in COLORS-3, attributes that are a few whole numbers."""
    if files.optional("graph_labels.txt") or not (file := files.optional("graph_attributes.txt")):
        return Table(files.required("graph_labels.txt"), columns=1)
    (table := Table(file)).check_commas(edges)
    values, kinds = table.values, len(np.unique(table.values))
    if values.shape[1] > 1 or (values % 1).any() or kinds > max(len(values) // 4, 20):
        raise UserError(
            f"{file} holds regression targets, not one of a few classes for each graph, and there "
            f"is no {files.name}_graph_labels.txt. Only classes can be trained on here."
        )
    notes.append(f"no graph labels: took the {kinds} whole numbers in {file.name} as classes")
    return table


def read_structure(source: Path, notes: list[str]) -> tuple[str, Integers, Integers]:
    """The name, the edges and the graph of each node. The set needs no labels."""
    with opened(source) as files:
        edge_table = Table(files.required("A.txt"), columns=2)
        indicator = Table(files.required("graph_indicator.txt"), columns=1)
        label_file = files.optional("graph_labels.txt")
        labels = None if label_file is None else Table(label_file)
        graph_of = _graph_of_nodes(indicator, labels, notes)
        return files.name, _edges(files, edge_table, indicator, graph_of, notes), graph_of


def _graph_of_nodes(indicator: Table, labels: Table | None, notes: list[str]) -> Integers:
    for table in (indicator, labels):
        if table is not None and len(table) == 0:
            raise UserError(f"{table.file} is empty")
    graph_of = indicator.integers()[:, 0] - 1
    indicator.check(graph_of >= 0, "graph ids start at 1")
    if labels is None:
        indicator.check(graph_of < len(graph_of), "there are more graphs than nodes")
    elif graph_of.max() + 1 != len(labels):
        raise UserError(
            f"{labels.file} has {len(labels):,} labels, but {indicator.file.name} counts "
            f"{graph_of.max() + 1:,} graphs; one of them is cut short or from another set"
        )
    if empty := graph_of.max() + 1 - len(np.unique(graph_of)):
        notes.append(f"kept {empty:,} graphs that have no nodes")
    return graph_of


def _check_rows(table: Table, other: Table) -> None:
    if len(table) != len(other):
        raise UserError(
            f"{table.file} has {len(table):,} rows, but {other.file.name} has {len(other):,}; "
            "one of them is cut short or from another set"
        )


def _features(
    files: Files, indicator: Table, edges: Table, notes: list[str]
) -> NDArray[np.float32]:
    """Each column of node labels, one-hot, and then the attributes as they are."""
    parts = []
    if (file := files.optional("node_labels.txt")) is not None:
        _check_rows(table := Table(file, has_labels=True), indicator)
        times = table.values[:, ::2]
        is_paired = times.shape[1] > 1 and table.values.shape[1] % 2 == 0
        if is_paired and not times[:, 0].any() and (np.diff(times) > 0).all():
            table.fail(0, TEMPORAL)
        columns = [np.unique(column, return_inverse=True) for column in table.integers().T]
        width = sum(len(kinds) for kinds, _ in columns)
        if width * len(table) > MAX_FEATURE_ENTRIES:
            raise UserError(
                f"{file}: {width:,} labels on {len(table):,} nodes are more than "
                f"{MAX_FEATURE_ENTRIES:,} one-hot entries"
            )
        parts += [codes[:, None] == np.arange(len(kinds)) for kinds, codes in columns]
    if (file := files.optional("node_attributes.txt")) is not None:
        _check_rows(table := Table(file), indicator)
        table.check_commas(edges)
        parts.append(table.values)
    if not parts:
        notes.append("no node labels or attributes: gave every node the feature 1")
        parts.append(np.ones((len(indicator), 1)))
    elif files.optional("node_labels.txt") is None:
        notes.append("no node labels: the features are the attributes alone")
    return np.concatenate(parts, axis=1, dtype=np.float32)


def _edges(
    files: Files, table: Table, indicator: Table, graph_of: Integers, notes: list[str]
) -> Integers:
    """Both directions of each edge, once, without self loops."""
    nodes, listed = len(graph_of), table.integers() - 1
    table.check(listed >= 0, "node ids start at 1")
    table.check(listed < nodes, f"{indicator.file.name} has only {nodes:,} nodes")
    source, target = listed.T
    table.check(graph_of[source] == graph_of[target], "the edge joins two different graphs")
    for part in ("edge_labels.txt", "edge_attributes.txt"):
        if (file := files.optional(part)) is not None:
            _check_rows(Table(file), table)
            notes.append(f"ignored {file.name}: edge features are not used")

    is_loop = source == target
    codes = np.unique((source * nodes + target)[~is_loop])
    reverses = codes % nodes * nodes + codes // nodes
    one_way = codes[~np.isin(reverses, codes)]
    _check_whole(table, graph_of, graph_of[source], graph_of[one_way // nodes], notes)
    for count, note in [
        (is_loop.sum(), "dropped {:,} self loops"),
        ((~is_loop).sum() - len(codes), "merged {:,} repeated edges"),
        (len(one_way), "added the reverse of {:,} edges that were listed one way only"),
    ]:
        if count:
            notes.append(note.format(count))
    return np.stack(np.divmod(np.union1d(codes, reverses), nodes))


def _check_whole(
    table: Table,
    graph_of: Integers,
    edge_batch: Integers,
    one_way_batch: Integers,
    notes: list[str],
) -> None:
    """Refuses a file of edges with a ragged end, the only sign that it is cut short."""
    if len(table) == 0:
        raise UserError(f"{table.file} is empty")
    last, sizes = edge_batch[-1], np.bincount(graph_of)
    if len(one_way_batch) and (one_way_batch == last).all() and (edge_batch != last).any():
        raise UserError(
            f"{table.file} is cut short: only in graph {last + 1}, where it ends, do edges lack "
            "their reverse"
        )
    bare = np.flatnonzero((sizes > 1) & (np.bincount(edge_batch, minlength=len(sizes)) == 0))
    trailing = (bare > edge_batch.max()).sum()
    if trailing > 1 + 2 * (len(bare) - trailing):
        raise UserError(
            f"{table.file} is cut short: no graph after number {edge_batch.max() + 1} of "
            f"{len(sizes)} has an edge. If that is right, list a self loop in the last graph."
        )
    if len(bare):
        notes.append(f"kept {len(bare):,} graphs that have several nodes but no edges")
