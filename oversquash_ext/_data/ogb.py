"""Reads a folder in the Open Graph Benchmark's raw layout."""

import os
import re
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import explained
from oversquash_ext._data.direction import UNDIRECTED_NOTE, Pairs
from oversquash_ext._data.given_split import checked_split
from oversquash_ext._data.graph_set import GraphSet
from oversquash_ext._data.listed import MAX_DECLARED_NODES
from oversquash_ext._data.splits import Fold
from oversquash_ext._data.text import opened_text
from oversquash_ext._topology.partition import Integers

# The files do not say whether edges are directed: OGB's loader knows it by the set's name. These
# are its names, and those of the folders that its archives unpack to.
_PUBLISHED = {
    "undirected": r"ogbg-(mol\w+|ppa|ppi-medium)|(ogbn-)?(proteins|products)|ogbl-ppa|ppassoc|"
    r"(ogbl-)?(collab|ddi)|bace|bbbp|clintox|muv|pcba|sider|tox21|toxcast|hiv|esol|freesolv|"
    r"lipophilicity|chembl",
    "directed": r"(ogbg-)?code2|(ogbn-)?arxiv|ogbl-(citation|wikikg)2|(citation|wikikg)-v2",
}
_SIGNS = ("num-node-list", "num-edge-list", "triplet-type-list", "edge")


def raw_folder(path: Path) -> Path | None:
    """The folder of raw files that `path` is or holds."""
    for folder in (path / "raw", path):
        if any(_find(folder, stem) for stem in _SIGNS) or os.path.exists(folder / "data.npz"):
            return folder
    return None


def read_ogb(raw: Path, direction: str | None, split: str | None, structure_only: bool) -> GraphSet:
    if _find(raw, "triplet-type-list") or os.path.exists(raw / "edge_index_dict.npz"):
        raise UserError(
            f"{raw} holds a heterogeneous graph, with several kinds of node, which is not read. "
            "Load it with OGB, and pass its to_homogeneous() in Python"
        )
    if os.path.exists(raw / "data.npz"):
        raise UserError(
            f"{raw} is in OGB's binary layout, which is not read. Load it with OGB, and pass the "
            "graphs in Python"
        )
    root = raw.resolve().parent if raw.resolve().name == "raw" else raw.resolve()
    sizes, edges = _structure(raw)
    listed, notes = edges.shape[1], list[str]()
    is_directed, adds_reverses = _direction(raw, root.name, edges, direction, notes)
    rows = np.arange(listed)
    if adds_reverses.any():  # As in OGB's loader, each reverse follows its edge.
        rows = rows.repeat(1 + adds_reverses)
        edges = np.where(np.diff(rows, prepend=-1), edges[:, rows], edges[::-1, rows])
    found = GraphSet(
        root.name, "an OGB folder", torch.tensor(sizes), torch.from_numpy(edges), is_directed, notes
    )
    if structure_only:
        return found
    labels_nodes = _find(raw, "graph-label") is None and _find(raw, "node-label") is not None
    item, count = ("node", int(sizes.sum())) if labels_nodes else ("graph", len(sizes))
    y, edge_attr = _values(raw, f"{item}-label", count), _values(raw, "edge-feat", listed)
    return found._replace(
        x=_values(raw, "node-feat", int(sizes.sum())),
        edge_attr=None if edge_attr is None else edge_attr[rows],
        y=y,
        labels_nodes=labels_nodes,
        splits=None if y is None else _splits(root / "split", split, count, f"{item}s"),
    )


def _structure(raw: Path) -> tuple[Integers, Integers]:
    """The graphs' sizes, and their edges as listed, numbered over all graphs."""
    sizes, counts = (_integers(raw, f"num-{item}-list", 1)[:, 0] for item in ("node", "edge"))
    edges = _integers(raw, "edge", 2)
    if not 0 < sizes.sum(dtype=float) <= MAX_DECLARED_NODES:
        raise UserError(
            f"{_find(raw, 'num-node-list')} must count 1 to {MAX_DECLARED_NODES:,} nodes"
        )
    _check_rows(raw, "num-edge-list", len(counts), len(sizes))
    _check_rows(raw, "edge", len(edges), int(counts.sum(dtype=float)))
    if len(outside := np.flatnonzero(edges.max(1, initial=0) >= sizes.repeat(counts))):
        raise UserError(
            f"{_find(raw, 'edge')}, row {outside[0] + 1:,}: the edge names a node that its graph "
            "lacks. OGB numbers the nodes of each graph from 0"
        )
    return sizes, np.ascontiguousarray(edges.T + (sizes.cumsum() - sizes).repeat(counts))


def _direction(
    raw: Path, name: str, edges: Integers, direction: str | None, notes: list[str]
) -> tuple[bool, np.ndarray]:
    """Whether the graphs are directed, and which edges get a reverse."""
    name = name.lower().replace("_", "-").removesuffix("-pyg").removesuffix("-dgl")
    known = next((way for way, names in _PUBLISHED.items() if re.fullmatch(names, name)), None)
    pairs = Pairs(*edges)
    is_directed = pairs.is_directed(raw, direction or known)
    if (direction or known) == "directed" or (pairs.mutual and not pairs.one_way):
        return is_directed, np.zeros(edges.shape[1], bool)
    if direction is None and known is None:
        notes.append(UNDIRECTED_NOTE)
    if not pairs.mutual:
        return False, np.ones(edges.shape[1], bool)
    keys, reverses = (first * MAX_DECLARED_NODES + second for first, second in (edges, edges[::-1]))
    return False, ~np.isin(reverses, keys)


def _splits(folder: Path, name: str | None, count: int, items: str) -> list[Fold] | None:
    with explained("read", folder):
        names = sorted(own.name for own in folder.glob("[!.]*") if own.is_dir())
    if name is None and not names:
        return None
    if name is None and len(names) > 1:
        raise UserError(f"{folder} has the splits {', '.join(names)}; choose one with --split")
    if (name := name or names[0]) not in names:
        raise UserError(f"{folder} has no split {name!r}, but {', '.join(names) or 'none'}")
    parts = [_integers(folder / name, part, 1)[:, 0] for part in ("train", "valid", "test")]
    return [checked_split(folder / name, parts, count, items)]


def _find(folder: Path, stem: str) -> Path | None:
    return next(filter(os.path.isfile, (folder / f"{stem}.csv.gz", folder / f"{stem}.csv")), None)


def _check_rows(raw: Path, stem: str, found: int, expected: int) -> None:
    if found != expected:
        raise UserError(
            f"{_find(raw, stem)} has {found:,} rows, but the other files call for {expected:,}; "
            "one of them is cut short or from another set"
        )


def _integers(folder: Path, stem: str, width: int) -> Integers:
    if (path := _find(folder, stem)) is None:
        raise UserError(f"{folder} has no {stem}.csv.gz, which OGB's layout needs")
    values = _numbers(path)
    if values.size and (values.shape[1] != width or not (values % 1 == 0).all()):
        raise UserError(f"{path} must have {width} whole number{'s' * (width > 1)} on each line")
    if not ((values >= 0) & (values < 2**53)).all():
        raise UserError(f"{path} holds a number that is negative, or beyond 2^53")
    return values.astype(np.int64, copy=False).reshape(-1, width)


def _values(raw: Path, stem: str, rows: int) -> Tensor | None:
    if (path := _find(raw, stem)) is None:
        return None
    # A blank line among one column of labels is a missing label.
    values = _numbers(path, blank_rows=rows * stem.endswith("label"))
    _check_rows(raw, stem, len(values), rows)
    tensor = torch.tensor(values, dtype=torch.int64 if values.dtype.kind in "ib" else torch.float32)
    if tensor.isinf().any() or (stem.endswith("feat") and tensor.isnan().any()):
        raise UserError(f"{path} has a value that is missing, or is not finite in float32")
    return tensor.contiguous()


def _numbers(path: Path, blank_rows: int = 0) -> np.ndarray:
    """The file's table. Blank lines are rows of NaN if it has under `blank_rows` without them."""
    import pandas as pd  # Slow to import.

    with opened_text(path) as file:
        try:
            table = pd.read_csv(file, header=None, skipinitialspace=True, low_memory=False)
            if len(table) < blank_rows and table.shape[1] == 1:
                file.seek(0)
                table = pd.read_csv(file, names=[0], skip_blank_lines=False)
            elif table.iloc[-1].isna().iloc[-1]:  # pandas fills a short row up with NaN.
                file.seek(0)
                if deque(filter(str.strip, file), 1)[0].count(",") < table.shape[1] - 1:
                    raise UserError(f"{path} is cut short: its last row is shorter than the first")
        except pd.errors.EmptyDataError:
            return np.empty((0, 1), np.int64)
        except pd.errors.ParserError as error:
            raise UserError(f"{path} is not a table: {str(error).strip()}") from error
    if (values := table.to_numpy()).dtype.kind not in "ibf":
        raise UserError(
            f"{path} must hold only numbers between commas, with no header"
            + ". Labels that are text, as those of ogbg-code2, are not read" * bool(blank_rows)
        )
    return values
