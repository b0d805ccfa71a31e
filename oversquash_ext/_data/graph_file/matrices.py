"""Reads a graph from its matrix. The entry in row i and column j is an edge from i to j."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.edge_table.lines import Lines, is_number, value_of
from oversquash_ext._data.edge_table.separator import settle_separator
from oversquash_ext._data.listed import Listed, check_nodes, check_whole
from oversquash_ext._data.read_options import ReadOptions

_BANNER = re.compile(r"\s*%+ ?MatrixMarket", re.IGNORECASE)
_SIZE = re.compile(r"(?:\s*+%.*\n)*+\s*+(\d{1,18})[ \t]+(\d{1,18})(?:[ \t]+(\d{1,18}))?[ \t]*\n")


def read_matrix_market(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    text = text.strip() + "\n"
    if (banner := _BANNER.match(text)) is None:
        raise UserError(
            f"{path} lacks the first line of a Matrix Market file. Add it, such as "
            "'%%MatrixMarket matrix coordinate pattern symmetric', or pass --format table"
        )
    kinds, size = text[banner.end() : text.index("\n")].lower().split(), _SIZE.match(text)
    if size is None or ("coordinate" in kinds and size[3] is None):
        raise UserError(
            f"{path} lacks Matrix Market's line of rows, columns and entries, or has it in a "
            "comment. Put that line above the entries, or pass --format table"
        )
    rows, columns = int(size[1]), int(size[2])
    check_nodes(path, max(rows, columns))
    # SciPy allocates what is declared before it reads.
    least = int(size[3]) if size[3] else rows * (columns - 1) // 2
    check_whole(path, text.count("\n", size.end()), least, "entries")
    # Network Repository starts with one %, and some programs with blank lines, which SciPy refuses.
    # It also stops at the first mark in a value, and so would take 0,5 for 0, or 0.5 as an integer.
    banner_words = " ".join(kinds).replace("integer", "real").replace("unsigned-", "")
    content = f"%%MatrixMarket {banner_words}\n" + text[size.start(1) :].replace(",", ".")
    try:
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content.encode())))
    except (ValueError, OverflowError) as error:
        shift = text.count("\n", 0, size.start(1)) - 1
        cause = re.sub(r"(?<=Line )\d+", lambda line: str(int(line[0]) + shift), str(error))
        raise UserError(
            f"{path} is cut short, or is no sound Matrix Market file: {cause}"
        ) from error
    sides = [range(1, rows + 1), range(1, columns + 1)]
    listed = _of_matrix("a Matrix Market file", matrix, sides, rows != columns or options.bipartite)
    if "general" not in kinds:  # SciPy has mirrored the entries.
        listed = listed._replace(direction="undirected")
    return listed if options.weight == "none" else listed.without(matrix.data == 0, notes)


def read_adjacency(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    """Reads a matrix that is written out, with or without names for its rows and columns."""
    lines = Lines(path, text.splitlines(keepends=True), options.comments is not False)
    if not (sample := [line for line in lines.texts(options.skip or 0) if line.strip()][:20]):
        raise UserError(f"{path} holds no edges")
    settle_separator(lines, sample, options.separator)
    rows = [row for row in lines.rows(options.skip or 0) if row.filled]
    if len(rows) < 2:
        raise UserError(f"{path} has fewer than two rows")
    if not any(row.cells[-1] for row in rows):  # Each line ends with the separator.
        rows = [row._replace(cells=row.cells[:-1]) for row in rows]
    first, width = rows[0].cells, len(rows[-1].cells)
    has_corner = len(first) == width - 1 or (not first[0] and all(r.cells[0] for r in rows[1:]))
    has_header = options.header
    if has_header is None:
        has_header = has_corner or not all(map(is_number, first[1:])) or len(rows) == width + 1
    body = rows[has_header:]
    has_labels = (has_header and has_corner) or not all(is_number(row.cells[0]) for row in body)
    has_labels |= has_header and width == len(body) + 1 and not is_number(first[0])
    for row in body:
        if len(row.cells) != width or not all(map(is_number, row.cells[has_labels:])):
            lines.fail(row, f"expected {width - has_labels} numbers. Below a title, pass --skip")
    matrix = np.array([[value_of(cell) != 0 for cell in row.cells[has_labels:]] for row in body])
    above: Sequence[Any] = first[-matrix.shape[1] :] if has_header else range(matrix.shape[1])
    left: Sequence[Any] = [row.cells[0] for row in body] if has_labels else range(len(body))
    is_square = len(left) == len(above)
    if is_square and has_header and has_labels and sorted(left) == sorted(above):
        matrix, above = matrix[:, np.argsort(above)[np.argsort(np.argsort(left))]], left
    elif options.bipartite is None and (not is_square or (has_header and has_labels)):
        raise UserError(
            f"{path} has {len(left):,} rows that are not the nodes of its {len(above):,} columns. "
            "It is cut short, its names differ, or it needs --bipartite"
        )
    sides = [left if has_labels or options.bipartite else above, above]
    is_bipartite = options.bipartite or not is_square
    return _of_matrix("an adjacency matrix", scipy.sparse.coo_array(matrix), sides, is_bipartite)


def _of_matrix(
    words: str, matrix: Any, sides: Sequence[Sequence[Any]], is_bipartite: bool | None
) -> Listed:
    left, right = sides
    if not is_bipartite:
        return Listed(words, matrix.row, matrix.col, len(left), lambda n: str(left[n]), "directed")

    def name(node: int) -> str:
        return f"row {left[node]}" if node < len(left) else f"column {right[node - len(left)]}"

    words += " whose rows and columns are different nodes"
    count = len(left) + len(right)
    return Listed(words, matrix.row, matrix.col + len(left), count, name, "undirected")
