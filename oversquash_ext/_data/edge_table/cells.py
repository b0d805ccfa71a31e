"""Has pandas parse a table's body, and checks that each row is whole."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from oversquash_ext._data.edge_table.columns import Columns
from oversquash_ext._data.edge_table.layout import Layout
from oversquash_ext._data.edge_table.lines import SPACE, Lines, Row

_CHUNK_CELLS = 2**19
_NAME_BYTES = (8, 16, 32, 64)
_PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,17}", re.ASCII)
_ZERO = re.compile(r"\s*([-+]?(0+[.,]?0*|[.,]0+)(e[-+]?\d+)?|false)\s*", re.IGNORECASE)


class Cells(NamedTuple):
    source: np.ndarray  # Integers if each name is one, spelled as Python would. Else bytes or text.
    target: np.ndarray
    is_zero: np.ndarray  # In the column that is, or may be, the weight.
    is_directed: np.ndarray


def read_cells(lines: Lines, layout: Layout, columns: Columns, is_ragged: bool) -> Cells:
    """`is_ragged` lets rows differ in length beyond the columns that are used."""
    body = _Body(lines, layout, columns, is_ragged)
    body.check_rows(iter(layout.rows))
    names = [name for place in columns[:2] for name in layout.column(place)]
    # pandas parses integers, and bytes of a fixed length, several times faster than text.
    longest = max((len(name.encode()) for name in names), default=0)
    kinds = ["int64"] * all(map(_PLAIN_INTEGER.fullmatch, names))
    kinds += [f"S{size}" for size in _NAME_BYTES if size > longest + 2]
    cells = next(filter(None, map(body.parse, [*kinds, "O"])))
    body.check_last_row()
    return cells


def fail_at(lines: Lines, layout: Layout, row: int, cause: str) -> NoReturn:
    lines.fail(next(islice(lines.rows(layout.skipped), row, None), layout.rows[-1]), cause)


class _Stream(io.IOBase):
    """Hands pandas the blocks, and watches for what it would take for the same integer."""

    def __init__(self, blocks: Iterator[str], watches: bool) -> None:
        self.blocks, self.is_plain = filter(None, blocks), watches

    def read(self, size: int = -1) -> bytes:
        block = next(self.blocks, "").encode()
        self.is_plain = self.is_plain and not _may_respell(block)
        return block


def _may_respell(block: bytes) -> bool:
    """Whether a cell may be 007, +7 or -0."""
    if (b"+" in block or b"-" in block) and re.search(
        rb"\+(?<![\w.].)\d|-(?<![\w.].)0(?![.]\d)", block
    ):
        return True
    codes = np.frombuffer(b"\n" + block, np.uint8)
    is_digit = codes - ord("0") < 10
    leading = (codes[1:-1] == ord("0")) & is_digit[2:] & ~is_digit[:-2]
    leading &= codes[:-2] != ord(".")
    return bool(leading.any()) and not np.isin(codes[:-2][leading], list(b"-+:/T")).all()


class _Body:
    def __init__(self, lines: Lines, layout: Layout, columns: Columns, is_ragged: bool) -> None:
        self.lines, self.layout, self.columns, self.is_ragged = lines, layout, columns, is_ragged
        self.weight = columns.may_be_weight if columns.weight is None else columns.weight
        # Under a header, marks between the cells keep each in its column, so the last may lack.
        self.may_be_short = is_ragged or (layout.header is not None and lines.separator != SPACE)

    def parse(self, kind: str) -> Cells | None:
        """None if some name cannot be held in that type."""
        columns, last = self.columns, self.layout.width - 1
        stream = _Stream(self.lines.cleaned(self.layout.skipped), watches=kind == "int64")
        parts: list[list[np.ndarray]] = [[], [], [], []]
        is_last_filled = all(row.cells[-1] for row in self.layout.rows)
        has_gaps = False
        for chunk in self._chunks(stream, kind):
            ends = [chunk[place].to_numpy() for place in columns[:2]]
            if kind == "int64":
                if not stream.is_plain or any(end.dtype != kind for end in ends):
                    return None
            elif kind != "O":
                ends = [np.ascontiguousarray(end, kind) for end in ends]
                if any(end[:, None].view(np.uint8)[:, -1].any() for end in ends):
                    return None
            if not self.may_be_short and is_last_filled and last not in columns[:2]:
                has_gaps |= _has_gaps(chunk[last].to_numpy())
            parts[0].append(_narrowed(ends[0]))
            parts[1].append(_narrowed(ends[1]))
            if self.weight is not None:
                parts[2].append(_matching(chunk[self.weight], _ZERO))
            if columns.direction is not None:
                parts[3].append(_matching(chunk[columns.direction], re.compile("(?i) *directed *")))
        if has_gaps:
            self.check_rows(self.lines.rows(self.layout.skipped))
        return Cells(*(np.concatenate(part or [np.zeros(0, bool)]) for part in parts))

    def _chunks(self, stream: _Stream, kind: str) -> Iterator[Any]:
        width, is_spaced = self.layout.width, self.lines.separator == SPACE
        # Of a column that is not used, one byte shows whether a cell is there.
        types: dict[int, Any] = dict.fromkeys({*range(width)} - {*self.columns}, "S1")
        if kind != "int64":  # If asked for integers, pandas would also take 1.0 for one.
            types |= dict.fromkeys(self.columns[:2], kind)
        try:
            yield from pd.read_csv(
                stream,
                sep=r"\s+" if is_spaced else self.lines.separator,
                skipinitialspace=not is_spaced,
                names=range(width),
                usecols=range(width) if self.is_ragged else None,
                dtype=types,
                na_filter=False,
                low_memory=False,
                chunksize=max(_CHUNK_CELLS // width, 2 * len(self.layout.rows)),
            )
        except pd.errors.ParserError as error:
            self.check_rows(self.lines.rows(self.layout.skipped))
            self.lines.fail_at_quote(error)

    def check_rows(self, rows: Iterator[Row]) -> None:
        width = self.layout.width
        for row in rows:
            if not row.filled or len(row.cells) == width:
                continue
            is_short = len(row.cells) < width
            if is_short and next(self.lines.rows(row.line), None) is None:
                self._check_last(row)
            if len(row.cells) < 2:
                self.lines.fail(
                    row, "expected two nodes. For lists of neighbours, pass --format adjlist"
                )
            if not (self.may_be_short if is_short else self.is_ragged):
                self.lines.fail(
                    row,
                    f"expected {width} cells like the other rows, found {len(row.cells)}. Quote "
                    "names that hold the separator. For a title, pass --skip; for a node with its "
                    "neighbours on each line, --format adjlist; to ignore the rest, --columns",
                )

    def check_last_row(self) -> None:
        text = next(filter(str.strip, reversed(self.lines.blocks))).rstrip("\n ")
        text = text.rpartition("\n")[2]
        if text.count('"') % 2 == 0:  # Otherwise it ends a cell of several lines.
            tail = replace(self.lines, blocks=[text])
            if (row := next(tail.rows(), None)) and 0 < row.filled <= len(
                row.cells
            ) < self.layout.width:
                line = sum(block.count("\n") for block in self.lines.blocks)
                line += not self.lines.blocks[-1].endswith("\n")
                self._check_last(row._replace(line=line))

    def _check_last(self, row: Row) -> None:
        others = [other for other in self.layout.rows[:-1] if other.filled]
        if all(len(other.cells) > len(row.cells) for other in others) and others:
            self.lines.fail(
                row,
                "the last row is shorter than the others, so the file is cut short. If it is a "
                "footer, remove it",
            )


def _has_gaps(cells: np.ndarray) -> bool:
    return cells.dtype.kind in "OS" and not all(cells.tolist())


def _narrowed(names: np.ndarray) -> np.ndarray:
    is_small = names.dtype == np.int64 and len(names) and 0 <= names.min() <= names.max() < 2**31
    return names.astype(np.int32) if is_small else names


def _matching(column: Any, pattern: re.Pattern[str]) -> np.ndarray:
    if (values := column.to_numpy()).dtype.kind in "biuf":
        return values == 0
    codes, texts = pd.factorize(values)
    return np.array([bool(pattern.fullmatch(str(text))) for text in texts], bool)[codes]
