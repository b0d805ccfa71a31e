"""Streams each file once into a database in the cache, from which a batch reads its own graphs."""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.cache import cache_folder, file_digest, make_once
from oversquash_ext._data.copies import fingerprint
from oversquash_ext._data.records import read_records
from oversquash_ext._data.varmisuse.labels import LENGTH
from oversquash_ext._data.varmisuse.samples import Sample, parse_sample

_CACHE_VERSION = 2
_ARRAYS = {
    "characters": (np.uint8, (-1, LENGTH)),
    "labels": (np.int32, (-1,)),
    "edges": (np.int32, (-1, 3)),
    "scored": (np.int32, (-1,)),
    "off_star": (np.int32, (-1,)),
}


class Store:
    """The samples of some files. Memory holds four numbers for each."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._databases = list(map(prepare, files))
        parts = [torch.zeros(0, 4, dtype=torch.int64)]
        for number, database in enumerate(self._databases):
            with _opened(database) as connection:
                parts.append(_index_of(connection, number))
        self._index = torch.cat(parts)

    @property
    def sizes(self) -> Tensor:
        return self._index[:, 2]

    @property
    def fingerprints(self) -> Tensor:
        """A number for each sample, which copies share."""
        return self._index[:, 3]

    def keep(self, numbers: Tensor) -> None:
        self._index = self._index[numbers]

    def read(self, numbers: Tensor) -> list[Sample]:
        samples, query = [], f"SELECT {', '.join(_ARRAYS)} FROM samples WHERE rowid = ?"
        for number, entries in groupby(self._index[numbers].tolist(), itemgetter(0)):
            with _opened(self._databases[number]) as connection:
                for _, row, nodes, _ in entries:
                    samples.append(_unpacked(connection.execute(query, [row]).fetchone()))
                    if len(samples[-1].labels) != nodes:
                        raise sqlite3.DatabaseError("a sample has the wrong size")
        return samples


def _index_of(connection: sqlite3.Connection, number: int) -> Tensor:
    """Reads each sample's file, row, size and fingerprint, and checks them: SQLite does not."""
    query = "SELECT ?, rowid, nodes, fingerprint FROM samples"
    rows = connection.execute(query, [number]).fetchall()
    (stated,) = connection.execute("PRAGMA user_version").fetchone()
    index = torch.tensor(rows, dtype=torch.int64).view(-1, 4)
    if stated != len(rows):
        raise sqlite3.DatabaseError(f"it states {stated:,} samples, and holds {len(rows):,}")
    if not index[:, 1].equal(torch.arange(len(rows)) + 1):
        raise sqlite3.DatabaseError("samples are missing")
    return index


def _unpacked(blobs: Sequence[bytes]) -> Sample:
    arrays = zip(map(zlib.decompress, blobs), _ARRAYS.values(), strict=True)
    return Sample(*(np.frombuffer(raw, dtype).reshape(shape) for raw, (dtype, shape) in arrays))


def _fingerprint(sample: Sample) -> int:
    """Of what a model sees: the labels, the edges, and which nodes are the slot and candidates."""
    roles = np.zeros(len(sample.labels), np.int64)
    roles[sample.scored], roles[sample.scored[0]] = 1, 2
    names = np.array([zlib.crc32(row.tobytes()) for row in sample.characters])
    edges = torch.from_numpy(sample.edges).T
    return fingerprint(edges[:2], torch.from_numpy(3 * names[sample.labels] + roles), edges[2])


def prepare(path: Path) -> Path:
    """The file's database, which appears whole or not at all."""
    database = cache_folder("varmisuse") / f"{file_digest(path)}.v{_CACHE_VERSION}.sqlite"
    return make_once(database, lambda: _convert(path, database))


def _convert(path: Path, database: Path) -> None:
    partial = database.with_suffix(".partial")
    rows = (
        [len(sample.labels), _fingerprint(sample), *(zlib.compress(a.tobytes(), 1) for a in sample)]
        for sample in read_records(path, parse_sample)
    )
    try:
        partial.unlink(missing_ok=True)
        with closing(sqlite3.connect(partial)) as connection, connection:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute(f"CREATE TABLE samples (nodes, fingerprint, {', '.join(_ARRAYS)})")
            insert = f"INSERT INTO samples VALUES (?, ?{', ?' * len(_ARRAYS)})"
            count = connection.executemany(insert, rows).rowcount
            connection.execute(f"PRAGMA user_version = {count}")
        partial.replace(database)
    except (sqlite3.Error, OSError) as error:
        raise UserError(
            f"cannot write {database}: {error}. Set OVERSQUASH_CACHE to another folder."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _opened(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?immutable=1", uri=True)) as connection:
            yield connection
    except (sqlite3.Error, zlib.error, TypeError, ValueError) as error:
        raise UserError(
            f"cannot read the cache {database}: {error}. Delete it, or its whole folder, and "
            "run this again."
        ) from error
