"""Finds where a table's edges start, below its titles and its header, from its first lines."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.edge_table.lines import NUMBER, SPACE, Lines, Row, is_number
from oversquash_ext._data.edge_table.separator import settle_separator
from oversquash_ext._data.edge_table.words import SURE, is_usual, named_ends
from oversquash_ext._data.read_options import ReadOptions

_SAMPLED_LINES, _SAMPLED_CHARACTERS, _MOST_TITLES = 1000, 2**19, 100


class Layout(NamedTuple):
    header: list[str] | None  # A name for each column.
    rows: list[Row]  # The first edges.
    skipped: int  # The lines above them.
    width: int
    header_line: int  # 0 if there is none, or it is a comment.
    may_be_header: bool  # Only the whole file can tell whether the first edge's words are nodes.

    def column(self, place: int) -> list[str]:
        return [cell for row in self.rows for cell in row.cells[place : place + 1] if cell]


def find_layout(lines: Lines, options: ReadOptions, notes: list[str]) -> Layout:
    skip = options.skip or 0
    sample = list(_sampled(text for text in lines.texts(skip) if text.strip()))
    rows = []
    if sample:
        settle_separator(lines, sample, options.separator)
        rows = [row for row in islice(lines.rows(skip), len(sample)) if not _is_blank(row)]
    hint = ". If its names begin with #, % or //, pass --no-comments" * bool(lines.comments)
    if not rows:
        raise UserError(f"{lines.path} holds no edges{hint}")
    if all(row.filled < 2 for row in rows):
        lines.fail(rows[0], "expected two nodes. If another mark parts them, pass --separator")
    top = _Top(lines, rows, options)
    start, has_header, may_be_header = top.find()
    if start == len(rows):
        raise UserError(
            f"{lines.path} holds a header, but no edges{hint or '. If not, pass --no-header'}"
        )
    if titles := rows[: start - has_header]:
        notes.append(f"the text down to line {titles[-1].line} is a title")
    body, header = rows[start:], rows[start - 1] if has_header else None
    width = max(len(row.cells) for row in body) if options.columns else _usual_width(body)
    names = None
    if header is not None:
        names = _names(lines, header, body, width, options)
    elif options.header is not False:
        names = _commented_header(lines, width, options)
    # A quoted cell may span lines, and a row has the number of its last.
    skipped = rows[start - 1].line if start else skip
    if body[0].line - skipped > 1 and not any("\n" in cell for cell in body[0].cells):
        skipped = body[0].line - 1
    width, line = len(names or ()) or width, header.line if header else 0
    return Layout(names, body, skipped, width, line, may_be_header and not names)


def _sampled(texts: Iterable[str]) -> Iterator[str]:
    left = _SAMPLED_CHARACTERS
    for text in islice(texts, _SAMPLED_LINES):
        yield text
        if (left := left - len(text)) < 0:
            return


def _is_blank(row: Row) -> bool:
    return re.fullmatch(r"([-=]{3}[-=+:]*|:[-:]{3,})?", "".join(row.cells)) is not None


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _shape(name: str) -> str:
    """The same for n7 and n12, and for a and b. Empty for a word, whose shape says nothing."""
    if len(name) == 1 and not name.isdigit():
        return "letter"
    return re.sub(r"\d+", "0", name) if re.search(r"\d", name) else ""


class _Top:
    """Tells the titles and the header from the edges."""

    def __init__(self, lines: Lines, rows: list[Row], options: ReadOptions) -> None:
        self.lines, self.rows, self.options = lines, rows, options
        self.later = rows[min(len(rows) // 2, _MOST_TITLES) :]
        self.width = _usual_width(self.later)
        columns = zip(
            *(row.cells for row in self.later if len(row.cells) == self.width), strict=True
        )
        self.numeric = [
            place
            for place, cells in enumerate(columns)
            if all(map(is_number, cells)) and any(map(NUMBER.fullmatch, cells))
        ]
        self.last_row_of = {cell: place for place, row in enumerate(rows) for cell in row.cells}

    def find(self) -> tuple[int, bool, bool]:
        """The row of the first edge, whether the one above is a header, and whether in doubt."""
        options, rows = self.options, self.rows
        places = range(min(len(rows), _MOST_TITLES if options.skip is None else 1))
        if options.header is not False:
            for place in places:
                if self._is_named_header(place):
                    return place + 1, True, False
                if self._is_edge(place):
                    break
        first = next((place for place in places if rows[place].filled > 1), 0)
        if options.header is not None:
            start, has_header = first + options.header, options.header
        elif len(cells := rows[first].cells) > 2 and not cells[0] and self.later[-1].cells[0]:
            start, has_header = first + 1, True  # Above an index, as pandas and R leave it.
        elif self._numbers_columns(first):
            start, has_header = first + 1, True
        elif self.numeric:
            is_edge = (p for p in range(first, len(rows)) if self._is_edge(p) or self._recurs(p))
            start = min(next(is_edge, first), len(places))
            has_header = start > 0 and rows[start - 1].filled > 1
        else:
            has_header = self._is_unlike_names(first)
            start = first + has_header
        self._check_titles(rows[: start - has_header], has_header)
        is_open = options.header is None and not has_header and len(rows) > start + 1
        return start, has_header, is_open and self._may_be_header(start)

    def _is_named_header(self, place: int) -> bool:
        row, given = self.rows[place], self.options.columns or ()
        if any(not str(name).isdecimal() for name in given):
            return all(str(name).isdecimal() or name in row.cells for name in given)
        rank, pairs = named_ends(row.cells)
        is_too_wide = self.lines.separator == SPACE and len(row.cells) > self.width
        if not pairs or is_too_wide or self._has_numbers(row):
            return False
        if self.options.header or self.numeric:
            return bool(self.options.header) or rank < SURE or not self._recurs(place, pairs[0])
        is_repeated = any(other.cells == row.cells for other in self.rows[place + 1 :])
        if rank < SURE and self._recurs(place, pairs[0]) and not is_repeated:
            self.lines.fail(
                row, "these words may name columns or nodes. Pass --header or --no-header"
            )
        return rank < SURE or not (self._recurs(place, pairs[0]) or self._is_like_names(place))

    def _numbers_columns(self, place: int) -> bool:
        """Whether it is pandas' 0, 1, 2, above a column that has no such number."""
        cells, below = self.rows[place].cells, self.rows[place + 1 :]
        columns = zip(*(row.cells for row in below), strict=False)
        is_other = any(all(cell and not cell.isdecimal() for cell in own) for own in columns)
        return cells[0] == "0" and is_counter(cells) and len(below) > 3 and is_other

    def _has_numbers(self, row: Row) -> bool:
        cells = [cell for place, cell in enumerate(row.cells) if place in self.numeric]
        return any(map(NUMBER.fullmatch, cells)) and all(map(is_number, cells))

    def _is_edge(self, place: int) -> bool:
        row = self.rows[place]
        if row.filled < 2:
            return False
        if 0 in self.numeric or 1 in self.numeric:
            return self._has_numbers(row)
        return len(row.cells) == self.width and self._recurs(place)

    def _recurs(self, place: int, columns: tuple[int, int] = (0, 1)) -> bool:
        row = self.rows[place]
        cells = (cell for column, cell in enumerate(row.cells) if column in columns and cell)
        is_whole = row.filled > 1 and len(row.cells) == self.width
        return is_whole and any(self.last_row_of[cell] > place for cell in cells)

    def _shapes(self, place: int) -> tuple[set[str], set[str]]:
        below = {_shape(cell) for row in self.rows[place + 1 :] for cell in row.cells[:2]}
        return set(map(_shape, self.rows[place].cells[:2])), below

    def _is_like_names(self, place: int) -> bool:
        own, below = self._shapes(place)
        return "" not in own and own <= below

    def _is_unlike_names(self, place: int) -> bool:
        """Whether it has usual names for columns, or another shape than all the nodes below."""
        own, below = self._shapes(place)
        is_apart = own == {"letter"} or (own == {""} and "letter" not in below)
        is_apart = (is_apart and not own & below) or all(map(is_usual, self.rows[place].cells[:2]))
        return is_apart and not self._recurs(place) and len(self.rows) > place + 3

    def _may_be_header(self, place: int) -> bool:
        return not (self._has_numbers(self.rows[place]) or self._is_like_names(place))

    def _check_titles(self, titles: list[Row], has_header: bool) -> None:
        for row in titles:
            is_count = not has_header and all(map(is_number, row.cells))
            is_title = has_header and len(titles) < 6 and 0 in self.numeric
            if is_count or (row.filled == self.width == len(row.cells) and not is_title):
                self.lines.fail(
                    row,
                    "this line may be a count, a title or data. Pass --skip with the number of "
                    "lines above the table, or --format for another layout",
                )


def _names(
    lines: Lines, header: Row, body: list[Row], width: int, options: ReadOptions
) -> list[str] | None:
    names, first = header.cells, [row.cells[0] for row in body]
    if len(names) > width and lines.separator == SPACE:  # Its names have spaces, or it is a title.
        return None
    has_more = any(row.cells[-1] for row in body if len(row.cells) == width)
    if len(names) == width - 1 and has_more and len(set(first)) == len(first):
        # R leaves out the name of its column of row names, which it quotes or counts from 1.
        text = next(lines.texts(body[0].line - 1), "")
        if (
            text.startswith('"')
            or {*first} <= {*names}
            or (first[0] in ("0", "1") and is_counter(first))
        ):
            return ["", *names]
        if not options.columns:
            lines.fail(
                header,
                "the header has one name fewer than the rows have cells, so the first column may "
                "hold nodes or row names. Pass --columns 1 2 or --columns 2 3",
            )
    if not options.columns and not all(
        is_number(c) for row in body for c in row.cells[len(names) :]
    ):
        lines.fail(
            next(row for row in body if not all(map(is_number, row.cells[len(names) :]))),
            f"the header names {len(names)} columns, and this row has more. Quote names that hold "
            "the separator, or pass --columns",
        )
    return names + [""] * (width - len(names))


def is_counter(cells: list[str]) -> bool:
    if not (cells and cells[0].isdecimal() and len(cells[0]) < 19):
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def _commented_header(lines: Lines, width: int, options: ReadOptions) -> list[str] | None:
    """SNAP, STRING and BioGRID name their columns in a comment."""
    for comment in list(islice(lines.comments, _MOST_TITLES)):
        names = lines.cells(comment.lstrip("#%/").lstrip(" "))
        is_asked = options.header or (options.columns and {*options.columns} <= {*names})
        if len(names) == width and (is_asked or _are_column_names(names)):
            del lines.comments[comment]
            return names
    return None


def _are_column_names(names: list[str]) -> bool:
    rank, pairs = named_ends(names)
    return bool(pairs) and (rank < SURE or len(names) > 2 or len(names[0]) > 4)
