"""Reads molecules that list `atoms`, bonds as `graph`, and `labels`, as the peptides do."""

import json
import os
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.given_split import checked_split
from oversquash_ext._data.graph_set import GraphSet
from oversquash_ext._data.records import BadRecord, field, read_records
from oversquash_ext._data.splits import Fold
from oversquash_ext._data.text import opened_text

_NAMES = ("graphs.jsonl.gz", "graphs.jsonl")
_VALIDATION = ("val", "valid", "validation")


def graphs_file(path: Path) -> Path | None:
    """The file of such molecules that `path` is or holds."""
    if os.path.isdir(path):
        return next((path / name for name in _NAMES if os.path.exists(path / name)), None)
    if not path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl")):
        return None
    with closing(read_records(path, lambda record: "atoms" in record)) as records:  # type: ignore[type-var]
        return path if next(records, False) else None


def read_molecule_set(path: Path, structure_only: bool) -> GraphSet:
    molecules = list(read_records(path, _parse))
    if not molecules:
        raise UserError(f"{path} holds no molecules")
    atoms, bonds, labels = zip(*molecules, strict=True)
    sizes, counts = (np.array(list(map(len, part))) for part in (atoms, bonds))
    listed = np.concatenate(bonds)
    ends = listed[:, ::2] + (sizes.cumsum() - sizes).repeat(counts)[:, None]
    edge_index = torch.from_numpy(np.stack([ends.ravel(), ends[:, ::-1].ravel()]))
    is_main = path.name in _NAMES
    name = path.resolve().parent.name if is_main else path.name.lstrip(".").partition(".")[0]
    found = GraphSet(name, "molecules in JSON", torch.from_numpy(sizes), edge_index, False, [])
    # Read even for the structure alone, since only the split can show that lines are missing.
    split_file = path.with_name("splits.json")
    splits = [_split(split_file, len(sizes))] if is_main and split_file.exists() else None
    if structure_only:
        return found
    if len(widths := set(map(len, labels))) > 1:
        raise UserError(f"{path}: some molecules have {min(widths)} labels, some {max(widths)}")
    return found._replace(
        x=torch.from_numpy(np.concatenate(atoms)[:, None]),
        edge_attr=torch.from_numpy(listed[:, 1:2].repeat(2, axis=0)),
        y=torch.from_numpy(np.stack(labels)) if max(widths) else None,
        splits=splits,
    )


def _parse(record: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    atoms, listed = _integers(field(record, "atoms", list), "atoms"), field(record, "graph", list)
    if set(map(type, listed)) - {list} or set(map(len, listed)) - {3}:
        raise BadRecord("graph must be a list of bonds, each [atom, type, atom]")
    bonds = _integers(list(chain.from_iterable(listed)), "graph").reshape(-1, 3)
    ends = np.sort(bonds[:, ::2])
    if ends.size and (ends.min() < 0 or ends.max() >= len(atoms)):
        raise BadRecord(f"a bond names an atom outside 0 to {len(atoms) - 1}")
    keys = set((ends[:, 0] * len(atoms) + ends[:, 1]).tolist())
    if len(keys) < len(ends) or (ends[:, 0] == ends[:, 1]).any():
        raise BadRecord("a bond is a loop or a repeat; list each bond once, in one direction")
    labels = field(record, "labels", list) if "labels" in record else []
    if set(map(type, labels)) <= {int, float, bool, type(None)}:
        with suppress(OverflowError), np.errstate(over="ignore"):
            if not np.isinf(values := np.array(labels, np.float32)).any():
                return atoms, bonds, values
    raise BadRecord("labels must hold numbers that are finite in float32, or null for none")


def _integers(values: list[Any], name: str) -> np.ndarray:
    if set(map(type, values)) <= {int}:
        with suppress(OverflowError):
            return np.array(values, np.int64)
    raise BadRecord(f"{name} must hold whole numbers, below 2^63")


def _split(path: Path, count: int) -> Fold:
    with opened_text(path) as file:
        try:
            parts = json.load(file)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}") from error
    try:
        if type(parts) is not dict:
            raise BadRecord("it must be an object with the lists train, val and test")
        names = ("train", next(filter(parts.__contains__, _VALIDATION), "val"), "test")
        rows = [_integers(field(parts, name, list), name) for name in names]
    except BadRecord as error:
        raise UserError(f"{path}: {error}") from error
    return checked_split(path, rows, count, "molecules")
