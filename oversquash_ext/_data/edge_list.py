"""Reads an edge list as people save it, and notes what had to be assumed."""

import re
from pathlib import Path

import numpy as np

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.edge_lines import Lines
from oversquash_ext._topology.partition import Integers

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SOURCE = re.compile(r"(source|src|from|start|head|citing)[ _.-]?(node)?[ _.-]?(id|name)?")
_TARGET = re.compile(
    r"(target|dst|dest|destination|to|end|tail|cited)[ _.-]?(node)?[ _.-]?(id|name)?"
)
_NUMBERED = re.compile(r"(.{2,}?)(1\n\1 ?2|[ _.-]a\n\1[ _.-]b)")


def read_edge_list(
    path: Path, has_header: bool | None, notes: list[str]
) -> tuple[Integers, list[str]]:
    """The edges as listed, [2, E], and each node's name. `has_header` overrides the guess."""
    lines = Lines(path)
    first = next(lines.rows())
    _check_not_a_matrix(first, lines)
    if has_header is None:
        has_header = _is_header(first, lines, notes)
    if len(lines.texts) == has_header:
        raise UserError(f"{path} holds a header, but no edges. If it is an edge, pass --no-header")
    if has_header:
        notes.append(f"line {lines.numbers[0]} is a header")
    # A header of another width, such as one whose names have spaces, says nothing of the columns.
    width = len(next(lines.rows(has_header)))
    columns = _columns(first) if has_header and len(first) == width else (0, 1)
    if width > 2:
        notes.append(f"read columns {columns[0] + 1} and {columns[1] + 1}, and ignored the others")

    number_of: dict[str, int] = {}
    ends = []
    for place, row in enumerate(lines.rows(has_header), has_header):
        if len(row) < 2:
            lines.fail(place, "expected two nodes")
        if len(row) != width:
            lines.fail(
                place,
                f"expected {width} values like the first edge, found {len(row)}. Names with "
                "spaces need quotes, or commas or tabs between them",
            )
        for column in columns:
            if not row[column]:
                lines.fail(place, "a node has no name")
            ends.append(number_of.setdefault(row[column], len(number_of)))
    names: dict[str, int] = {}
    merged = np.array([names.setdefault(_canonical(name), len(names)) for name in number_of])
    _note_gaps(list(names), notes)
    return merged[ends].reshape(-1, 2).T, list(names)


def _check_not_a_matrix(first: list[str], lines: Lines) -> None:
    """Refuses a matrix, whose first two columns would pass for edges."""
    if not all(map(_NUMBER.fullmatch, first)):
        return
    if len(first) > 4 and len(lines.texts) == 2:
        lines.fail(0, "this looks like a [2, E] array; save its transpose, an edge on each line")
    if len(first) == len(lines.texts) > 2:
        ends = {_canonical(cell) for row in lines.rows() for cell in row[:2]}
        if len(first) > 4 or ends <= {"0", "1"}:
            lines.fail(0, "this looks like an adjacency matrix; list an edge on each line instead")


def _columns(header: list[str]) -> tuple[int, int]:
    """Picks the columns named as the two ends, or else the first two after pandas' index."""
    if (named := _named_columns(header)) is not None:
        return named
    return (1, 2) if len(header) > 2 and not header[0] else (0, 1)


def _named_columns(header: list[str]) -> tuple[int, int] | None:
    source, target = (
        next((place for place, cell in enumerate(header) if words.fullmatch(cell.lower())), None)
        for words in (_SOURCE, _TARGET)
    )
    return None if source is None or target is None else (source, target)


def _is_header(first: list[str], lines: Lines, notes: list[str]) -> bool:
    """Whether the words name no node, and are text above numbers or usual names for columns."""
    if len(first) < 2 or all(map(_NUMBER.fullmatch, first[:2])):
        return False
    if len(first) > 2 and not first[0]:
        return True
    ends = _columns(first)
    numeric, names = [len(lines.texts) > 1] * len(first), set[str]()
    for row in lines.rows(1):
        numeric = [
            so_far and bool(_NUMBER.fullmatch(cell))
            for so_far, cell in zip(numeric, row, strict=False)
        ]
        names.update(row[column] for column in ends if column < len(row))
    if any(first[column] in names for column in ends):
        return False
    words = "\n".join(first[column].lower() for column in ends)
    pattern = _NUMBERED.fullmatch(words)
    is_numbered = pattern is not None and not any(
        name.lower().startswith(pattern[1]) for name in names
    )
    is_above_numbers = any(
        below and not _NUMBER.fullmatch(cell) for below, cell in zip(numeric, first, strict=False)
    )
    if is_above_numbers or (len(lines.texts) > 1 and is_numbered) or _named_columns(first):
        return True
    notes.append(f"line {lines.numbers[0]} is an edge; if it is a header, pass --header")
    return False


def _canonical(name: str) -> str:
    """Turns 2.0 and 2.0e+00 into 2. NumPy and pandas write nodes so in a column of floats."""
    if "." in name and _NUMBER.fullmatch(name) and abs(value := float(name)) < 2**53:
        return str(int(value)) if value.is_integer() else name
    return name


def _note_gaps(names: list[str], notes: list[str]) -> None:
    if all(name.isdecimal() and len(name) < 19 for name in names):
        numbers = set(map(int, names))
        if 0 < (gaps := max(numbers) - min(numbers) + 1 - len(numbers)) < len(numbers):
            notes.append(
                f"{gaps:,} numbers within the range of ids are in no edge, and are not nodes"
            )
