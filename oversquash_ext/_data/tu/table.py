"""Reads a file of numbers block by block, so that memory holds the numbers and not the text."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.tu.files import File

MAX_LINE_LENGTH, MAX_VALUES = 2**20, 2**27
_BLOCK = 2**16  # Characters.
TEMPORAL = "labels that change over time (time, label, time, label, ...) are not supported"
_USE_POINTS = "write a point for decimals, not a decimal comma"
_SPREADSHEET_ERROR = re.compile(r"#(?=N/A|DIV/0!|NAME\?|(NULL|NUM|REF|VALUE)!)")  # Not comments.
_BARE_COMMA = re.compile(r"\d,\d")
# No list of whole numbers has -0 or 05, nor a space after only some of its commas.
_DECIMAL_COMMA = re.compile(r"-0,\d|\d,0\d|\d,\d+[eE]|\d,\d+,\s|,\s+-?\d+,\d")


class Table:
    """Rows of numbers between commas, semicolons or white space. `#` starts a comment."""

    def __init__(self, file: File, columns: int | None = None, has_labels: bool = False) -> None:
        self.file, self._has_labels = file, has_labels
        _, first = next(self._rows(0), (0, ""))
        self._first = first
        self._separator = next((mark for mark in ";," if mark in first), None)
        self._columns = len(first.split(self._separator)) or columns or 1
        parts, rows = [np.empty((0, self._columns))], 0
        for block in self._blocks():
            if lines := list(filter(None, block)):
                parts.append(self._parse(lines, rows))
                rows += len(lines)
            if columns not in (None, self._columns) and rows:
                self.fail(0, f"expected {columns} values, found {self._columns}{_hint(first)}")
            if rows * self._columns > MAX_VALUES:
                raise UserError(f"{file} has more than {MAX_VALUES:,} numbers")
        self.values: NDArray[np.float64] = np.concatenate(parts)
        is_finite = np.abs(self.values) <= np.finfo(np.float32).max
        self.check(is_finite, "a value is not finite in float32")

    def __len__(self) -> int:
        return len(self.values)

    def integers(self) -> NDArray[np.int64]:
        is_whole = (self.values % 1 == 0) & (np.abs(self.values) < 2**53)
        self.check(is_whole, "expected whole numbers, below 2^53")
        return self.values.astype(np.int64)

    def check_commas(self, edges: "Table") -> None:
        """Refuses commas that may be decimal ones. `edges` shows how the set parts its numbers."""
        if self._separator != "," or "." in self._first:
            return
        for row, (_, line) in enumerate(self._rows(0)):
            if "." in line:
                return
            if _DECIMAL_COMMA.search(line):
                self.fail(row, _USE_POINTS)
        if self._columns == 2 and _hint(self._first) and not _hint(edges._first):
            self.fail(0, f"this is one number or two; {_USE_POINTS}, or a space after each comma")

    def check(self, is_right: NDArray[np.bool_], cause: str) -> None:
        """Fails at the first wrong row. `is_right` has an entry for each row, or each value."""
        if not is_right.all():
            self.fail(int(np.unravel_index(is_right.argmin(), is_right.shape)[0]), cause)

    def fail(self, row: int, cause: str) -> NoReturn:
        number, line = next(self._rows(row))
        raise UserError(f"{self.file}, line {number} ({line[:40]!r}): {cause}")

    def _blocks(self) -> Iterator[list[str]]:
        """Every line, without its comment and its ends."""
        count = 0
        with self.file.opened() as text:
            while block := text.read(_BLOCK):
                block = _SPREADSHEET_ERROR.sub("", block + text.readline(MAX_LINE_LENGTH + 1))
                lines = block.removesuffix("\n").split("\n")
                count += len(lines)
                if len(lines[-1]) > MAX_LINE_LENGTH:
                    raise UserError(
                        f"{self.file}, line {count} has over {MAX_LINE_LENGTH:,} characters"
                    )
                yield [line.partition("#")[0].strip().rstrip(",;") for line in lines]

    def _rows(self, start: int) -> Iterator[tuple[int, str]]:
        """The line number and the text of each row from `start` on. Reads the file again."""
        lines = enumerate(chain.from_iterable(self._blocks()), 1)
        return islice(((number, line) for number, line in lines if line), start, None)

    def _load(self, lines: list[str]) -> NDArray[np.float64] | None:
        try:
            values = np.loadtxt(lines, delimiter=self._separator, quotechar='"', ndmin=2)
        except ValueError:
            return None
        return values if values.shape == (len(lines), self._columns) else None

    def _parse(self, lines: list[str], first_row: int) -> NDArray[np.float64]:
        if (values := self._load(lines)) is not None:
            return values
        # NumPy's message counts rows in its own way, so find the line.
        for row, line in enumerate(lines, first_row):
            if (found := len(line.split(self._separator))) != self._columns:
                is_cut = found < self._columns and next(self._rows(row + 1), None) is None
                cause = f"expected {self._columns} values like the first line, found {found}"
                if self._has_labels and found % 2 == self._columns % 2 == 0:
                    self.fail(row, f"{cause}; {TEMPORAL}")
                hint = _hint(f"{self._first} {line}")
                self.fail(row, cause + ("; the file is cut short" if is_cut else hint))
            if line.count('"') % 2 or self._load([line]) is None:
                self.fail(row, f"expected only numbers, and no header{_hint(line)}")
        raise UserError(f"{self.file} is not a table of numbers")


def _hint(text: str) -> str:
    return (
        f"; if it is meant as a fraction, {_USE_POINTS}"
        if _BARE_COMMA.search(text) and "." not in text
        else ""
    )
