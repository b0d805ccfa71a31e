"""Finds the files of a TU data set in a folder or a zip archive, and reads their numbers."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from oversquash_ext.training._errors import UserError

MAX_FILE_BYTES = 2**30
File = Path | zipfile.Path
_PARTS = ("a.txt", "graph_indicator.txt", "graph_labels.txt")


@dataclass(frozen=True)
class Files:
    name: str
    place: File
    by_lower_name: dict[str, File]

    def optional(self, part: str) -> File | None:
        return self.by_lower_name.get(f"{self.name}_{part}".lower())

    def required(self, part: str) -> File:
        file = self.optional(part)
        if file is None:
            raise UserError(f"{self.place} has no {self.name}_{part}")
        return file


@contextmanager
def opened(source: Path) -> Iterator[Files]:
    try:
        if source.is_dir():
            yield _find(source, source.resolve().name, [])
        else:
            with zipfile.ZipFile(source) as archive:
                beside = list(source.parent.glob("*.json"))  # Archives come without fold files.
                yield _find(zipfile.Path(archive), source.stem, beside)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{source} is neither a folder nor a sound zip archive: {error}") from error
    except OSError as error:
        raise UserError(f"cannot read {error.filename or source}: {error.strerror}") from error


def _find(root: File, stem: str, beside: list[Path]) -> Files:
    # Archives hold a folder of their own name, and PyG keeps its copies in raw/.
    inner = [entry for entry in root.iterdir() if entry.is_dir()]
    if isinstance(root, Path):
        inner = [entry for entry in inner if entry.name.lower() in ("raw", stem.lower())]
    for place in (root, *inner):
        files = [entry for entry in place.iterdir() if not entry.name.startswith(".")]
        names = {
            file.name.lower()[: -len(part) - 1]: file.name[: -len(part) - 1]
            for part in reversed(_PARTS)
            for file in files
            if file.name.lower().endswith(f"_{part}")
        }
        if len(names) > 1:
            raise UserError(f"{place} holds several data sets: {', '.join(sorted(names.values()))}")
        if names:
            every: list[File] = [*beside, *root.iterdir(), *files]
            return Files(names.popitem()[1], place, {file.name.lower(): file for file in every})
    raise UserError(f"{root} holds no TU data set: no file there is called NAME_A.txt")


def read_text(file: File) -> str:
    size = file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size
    if size > MAX_FILE_BYTES:
        raise UserError(f"{file} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    except (RuntimeError, EOFError) as error:  # An encrypted member, or an unknown compression.
        raise UserError(f"cannot unpack {file}: {error}") from error


class Table:
    """Rows of numbers between commas, semicolons or white space. `#` starts a comment."""

    def __init__(self, file: File, columns: int | None = None) -> None:
        self.file = file
        lines = [
            line.partition("#")[0].strip().rstrip(",;") for line in read_text(file).split("\n")
        ]
        self._line_numbers = np.flatnonzero([bool(line) for line in lines]) + 1
        self._lines = list(filter(None, lines))
        self.values: NDArray[np.float64] = np.empty((0, columns or 1))
        if self._lines:
            self._separator = next((mark for mark in ";," if mark in self._lines[0]), None)
            self.values = self._parse()
        if columns is not None and self.values.shape[1] != columns:
            self.fail(0, f"expected {columns} values, found {self.values.shape[1]}")
        is_finite = np.abs(self.values) <= np.finfo(np.float32).max
        self.check(is_finite, "a value is not finite in float32")

    def __len__(self) -> int:
        return len(self.values)

    def integers(self) -> NDArray[np.int64]:
        is_whole = (self.values % 1 == 0) & (np.abs(self.values) < 2**53)
        self.check(is_whole, "expected whole numbers, below 2^53")
        return self.values.astype(np.int64)

    def check(self, is_right: NDArray[np.bool_], cause: str) -> None:
        """`is_right` has an entry for each row, or for each value."""
        if not is_right.all():
            self.fail(int(np.argwhere(~is_right)[0, 0]), cause)

    def fail(self, row: int, cause: str) -> NoReturn:
        line = self._line_numbers[row]
        raise UserError(f"{self.file}, line {line} ({self._lines[row][:40]!r}): {cause}")

    def _load(self, lines: list[str]) -> NDArray[np.float64] | None:
        try:
            return np.loadtxt(lines, delimiter=self._separator, quotechar='"', ndmin=2)
        except ValueError:
            return None

    def _parse(self) -> NDArray[np.float64]:
        values = self._load(self._lines)
        if values is not None and len(values) == len(self._lines):
            return values
        # NumPy's message counts rows in its own way, so find the line.
        columns = len(self._lines[0].split(self._separator))
        for row, line in enumerate(self._lines):
            found = len(line.split(self._separator))
            if found != columns:
                hint = "; the file is cut short" if row == len(self._lines) - 1 else ""
                hint = hint if found < columns else ""
                self.fail(
                    row, f"expected {columns} values like the first line, found {found}{hint}"
                )
            if line.count('"') % 2 or self._load([line]) is None:
                self.fail(row, "expected only numbers, with a point for decimals and no header")
        raise UserError(f"{self.file} is not a table of numbers")
