"""Reads one of Brockschmidt's files, and keeps its tensors in the cache."""

from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oversquash_ext._common.errors import UserError, brief
from oversquash_ext._common.files import read_tensors, write_tensors
from oversquash_ext._data.cache import cache_folder, file_digest, sole_maker
from oversquash_ext._data.packed import offsets
from oversquash_ext._data.qm9.molecules import FEATURES, RELATIONS, TARGETS, Molecules
from oversquash_ext._data.records import BadRecord, field, read_records

MAX_ATOMS = 1000  # In a molecule.
MAX_TOTAL_ROWS = 50_000_000  # Atoms and bonds in a file.
MAX_VALUE = 10**9  # Sums of squares stay finite in float32.
_CACHE_VERSION = 1


def load_molecules(path: Path) -> Molecules:
    """Reads a file through the cache. A damaged or unwritable cache only costs time."""
    packed = cache_folder("qm9") / f"{file_digest(path)}.v{_CACHE_VERSION}.pt"
    with suppress(UserError):
        return Molecules(**read_tensors(packed, mmap=True))
    molecules = read_molecules(path)
    with suppress(UserError), sole_maker(packed):
        write_tensors(packed, molecules._asdict())
    return molecules


def read_molecules(path: Path) -> Molecules:
    found, rows = [], 0
    for molecule in read_records(path, _parse):
        found.append(molecule)
        rows += len(molecule[0]) + len(molecule[1])
        if rows > MAX_TOTAL_ROWS:
            raise UserError(f"{path} has more than {MAX_TOTAL_ROWS:,} atoms and bonds")
    if not found:
        raise UserError(f"{path} holds no molecules")
    x, bonds, targets = zip(*found, strict=True)
    return Molecules(
        *(torch.from_numpy(np.concatenate(part)) for part in (x, bonds, targets)),
        *(offsets(torch.tensor(list(map(len, part)))) for part in (x, bonds)),
    )


def _parse(record: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x = _table(field(record, "node_features", list), "node_features", FEATURES)
    if not 1 <= len(x) <= MAX_ATOMS:
        raise BadRecord(f"a molecule must have 1 to {MAX_ATOMS:,} atoms, not {len(x):,}")
    targets = _table(field(record, "targets", list), "targets", 1)
    if len(targets) != len(TARGETS):
        raise BadRecord(f"there must be {len(TARGETS)} targets, not {len(targets)}")
    bonds = _table(listed := field(record, "graph", list), "graph", 3)
    joined = set()
    for first, kind, second in listed:
        if first not in range(len(x)) or second not in range(len(x)):
            raise BadRecord(
                f"the bond {brief([first, kind, second])} names an atom outside 0 to {len(x) - 1}"
            )
        if kind not in range(1, RELATIONS):
            raise BadRecord(f"a bond's type must be 1 to {RELATIONS - 1}, not {brief(kind)}")
        if first == second or (first, second) in joined:
            raise BadRecord(
                f"the bond {brief([first, kind, second])} is a loop or a repeat; list each bond "
                "once, in one direction"
            )
        joined |= {(first, second), (second, first)}
    return x, bonds.astype(np.int16), targets.T


def _table(rows: list[Any], name: str, width: int) -> np.ndarray:
    # NumPy would make every cell as large as the longest text in any.
    is_table = all(type(row) is list and len(row) == width for row in rows)
    if not is_table or not set(map(type, chain(*rows))) <= {int, float, bool}:
        raise BadRecord(f"{name} must be a list of lists of {width} number{'s' * (width > 1)} each")
    with suppress(OverflowError):
        table = np.array(rows, np.float64).reshape(-1, width)
        if (np.abs(table) <= MAX_VALUE).all():
            return table.astype(np.float32)
    raise BadRecord(f"{name} holds a number that is not finite, or is beyond ±{MAX_VALUE:,}")
