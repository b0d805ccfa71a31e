"""Chooses the columns that hold an edge's ends and its weight, or refuses where that is open."""

import re
from itertools import combinations
from typing import NamedTuple, NoReturn

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.edge_table import words
from oversquash_ext._data.edge_table.layout import Layout, is_counter
from oversquash_ext._data.edge_table.lines import NUMBER, Lines, value_of
from oversquash_ext._data.read_options import ReadOptions

_COMPARED = 30  # Columns.
_PARTS = re.compile(r"[^\s,;|'\"()\[\]{}]+")
_SINGLE_WEIGHTS = [{word} for word in words.WEIGHT]
_WEIGHT_LIKE = words.WEIGHT | words.MAYBE_WEIGHT | {"is", "has", "combined", "total"}


class Columns(NamedTuple):
    source: int
    target: int
    weight: int | None
    may_be_weight: int | None  # A 0 there may mean no edge, or a time or a type.
    direction: int | None  # Gephi's Type.


def choose_columns(lines: Lines, layout: Layout, options: ReadOptions) -> Columns:
    if options.columns:
        source, target = (_place(lines, layout, "--columns", name) for name in options.columns)
        if source == target:
            raise UserError("--columns needs two different columns")
    else:
        source, target = _Ends(lines, layout).find()
    others = [place for place in range(layout.width) if place not in (source, target)]
    named = {place: {*words.words_of(layout.header[place])} for place in others if layout.header}
    is_gephi = (place for place in named if named[place] == {"type"})
    direction = next((place for place in is_gephi if _are_directions(layout.column(place))), None)
    weight = doubtful = None
    if options.weight is not None:
        if options.weight != "none":
            weight = _place(lines, layout, "--weight", options.weight)
        if weight in (source, target):
            raise UserError("--weight must be another column than the source and the target")
    elif lines.has_dicts:
        weight = others[-1] if others else None
    elif not any(layout.header[p] for p in named if layout.header) or _is_generic(layout):
        doubtful = next((place for place in others if place > max(source, target)), None)
    else:
        exact = (place for place, own in named.items() if own - {"edge"} in _SINGLE_WEIGHTS)
        weight = next(exact, next((p for p, own in named.items() if "weight" in own), None))
        likely = (place for place, own in named.items() if _may_weigh(layout, place, own))
        doubtful = next(likely, None) if weight is None else None
    return Columns(source, target, weight, doubtful, direction)


def _may_weigh(layout: Layout, place: int, own: set[str]) -> bool:
    """By its name, or since it is the one other column and is often 0, as in a melted matrix."""
    if own and own <= _WEIGHT_LIKE:
        return True
    cells = layout.column(place)
    zeros = sum(NUMBER.fullmatch(cell) is not None and not value_of(cell) for cell in cells)
    is_known = own & (words.ATTRIBUTE | words.ROW_NUMBER)
    return layout.width == 3 and not is_known and len(cells) > zeros > max(len(cells) / 5, 1)


def title(layout: Layout, place: int) -> str:
    """The column, as the user would name it."""
    name = layout.header[place] if layout.header else ""
    return repr(name[:40]) if name else str(place + 1)


def _is_generic(layout: Layout) -> bool:
    return layout.header is not None and words.is_generic(layout.header)


def _are_directions(cells: list[str]) -> bool:
    return bool(cells) and {cell.lower() for cell in cells} <= {"directed", "undirected", "mutual"}


def _place(lines: Lines, layout: Layout, flag: str, name: str | int) -> int:
    header = layout.header or []
    if str(name).isdecimal() and 1 <= int(name) <= layout.width:
        return int(name) - 1
    if header.count(str(name)) == 1:
        return header.index(str(name))
    known = f", or one of {', '.join(map(repr, header[:_COMPARED]))}" if header else ""
    raise UserError(
        f"{lines.path} has no single column {name!r}; {flag} takes 1 to {layout.width}{known}"
    )


class _Ends:
    def __init__(self, lines: Lines, layout: Layout) -> None:
        self.lines, self.layout = lines, layout
        self.cells = [layout.column(place) for place in range(min(layout.width, _COMPARED))]
        self.values = list(map(set, self.cells))

    def find(self) -> tuple[int, int]:
        self._check_not_a_matrix()
        source, target = self._choose()
        if max(source, target) < _COMPARED:
            self._check_single_names(self.values[source], self.values[target])
        return source, target

    def _choose(self) -> tuple[int, int]:
        header = self.layout.header
        if header is None or words.is_generic(header):
            start = int(header is not None and not header[0])
            places = [place for place in range(start, len(self.cells)) if self.cells[place]]
            return self._first_two(places)
        _, pairs = words.named_ends(header)
        if len(pairs) > 1:
            self._refuse("several pairs of columns may hold the nodes")
        own = [{*words.words_of(name)} for name in header[:_COMPARED]]
        free = [p for p, cells in enumerate(self.cells) if cells and not own[p] & words.ATTRIBUTE]
        has_ids = bool(free) and self._is_row_number(free[0], own[free[0]] - {"node", "vertex"})
        has_ids = has_ids and bool(own[free[0]] - {"edge", "unnamed", "0"})
        if len(free) > 2:
            free = [place for place in free if not self._is_row_number(place, own[place])]
        if pairs:
            source, target = pairs[0]
            # In "drug,target,source", the source is where the row came from.
            is_preceded = target < source < _COMPARED and any(place < target for place in free)
            if is_preceded and not self._overlap(source, target) and self._is_text(free[0]):
                self._refuse("the source may be a node, or where the row comes from")
            return source, target
        if len(free) < 2 or (len(free) == 2 and own[free[0]] | own[free[1]] == {"id", "name"}):
            self._refuse(
                "the header names no two ends of an edge, and this may be a table of nodes"
            )
        # A node's classes are numbered like the nodes, so those two columns overlap.
        are_labels = own[free[1]] <= words.NODE_LABEL
        if has_ids and len(self.layout.rows) > 3 and (are_labels or not self._overlap(*free[:2])):
            self._refuse("each row has an id of its own, so this may be a table of nodes")
        overlaps = [self._overlap(*pair) for pair in combinations(free, 2)]
        if len(free) > 2 and not 0 < overlaps[0] >= max(overlaps):
            self._refuse("the header does not say which two columns hold the nodes")
        return self._first_two(free)

    def _is_row_number(self, place: int, own: set[str]) -> bool:
        is_named_so = own - {"edge", "0"} <= words.ROW_NUMBER
        return is_named_so and len(self.values[place]) == len(self.cells[place])

    def _first_two(self, places: list[int]) -> tuple[int, int]:
        """Takes the first two, unless the third may as well hold nodes."""
        if len(places) < 2:
            self.lines.fail(self.layout.rows[0], "expected two nodes")
        if len(places) == 2:
            return places[0], places[1]
        first, second, third = places[:3]
        is_padded = len({row.filled for row in self.layout.rows}) > 2
        if is_padded and all(self._overlap(second, place) for place in places[2:4]):
            self._refuse("each row may list a node's neighbours (--format adjlist)")
        usual, distinct = self._overlap(first, second), [len(self.values[p]) for p in places]
        is_text = list(map(self._is_text, places[:3]))
        are_triples = self._overlap(first, third) > usual and distinct[2] > distinct[1]
        if are_triples or (not usual and any(is_text[:2]) and (is_text[2] or not is_text[0])):
            self._refuse(
                f"the rows may be triples, with a relation between the nodes (--columns "
                f"{first + 1} {third + 1}), or start with the two nodes"
            )
        is_unique = distinct[0] == len(self.cells[first]) > 3
        are_last_alike = self._overlap(second, third) > max(usual, 0.1) and distinct[2] > 1
        is_varied = all(map(str.isdecimal, self.cells[third])) and 2 * distinct[2] > distinct[1]
        if are_last_alike and (is_unique or not usual or distinct[2] > max(distinct[0], 10)):
            self._refuse("the first column may hold nodes, or times or numbers of rows")
        if (
            is_unique
            and is_counter(self.cells[first])
            and is_varied
            and self._overlap(second, third)
        ):
            self._refuse(
                "the first column may hold nodes, or number the rows, or each row may list a "
                "node's neighbours (--format adjlist)"
            )
        return first, second

    def _check_single_names(self, sources: set[str], targets: set[str]) -> None:
        """Refuses cells that hold more than a node, and so would each be a node of their own."""
        for own, other in ((sources, targets), (targets, sources)):
            parts = [_PARTS.findall(cell) for cell in own - other if _PARTS.findall(cell) != [cell]]
            are_numbers = all(map(str.isdecimal, other))
            lists = sum(
                {*cell} <= other or (are_numbers and "".join(cell).isdecimal()) for cell in parts
            )
            marks = {cell[-1] for cell in own}
            is_marked = len(own) > 1 and marks in ({":"}, {";"}, {"]"}) and not own & other
            if lists > max(len(own) / 4, 1) or (is_marked and marks - {c[-1] for c in other}):
                self._refuse(
                    "the cells of one column seem to hold stray marks, or lists of neighbours "
                    "(--format adjlist)"
                )
        names = sources | targets
        are_distinct = len(names) == 2 * len(self.layout.rows) > 6
        if are_distinct and all(NUMBER.fullmatch(name) and value_of(name) % 1 for name in names):
            self._refuse("no value occurs twice or is whole, so these seem to be measurements")

    def _check_not_a_matrix(self) -> None:
        header, rows, width = self.layout.header, self.layout.rows, self.layout.width
        rows = [row for row in rows if len(row.cells) >= width - 1]
        if width < 3 or not rows:
            return
        labels = [row.cells[0] for row in rows]
        is_labelled = header is not None and len(rows) > 1 and {*labels} <= {*header[1:]}
        start = int(self._is_text(0) or is_counter(labels) or (header and not header[0]) or False)
        entries = [row.cells[start:_COMPARED] or [""] for row in rows]
        is_numeric = all(not cell or NUMBER.fullmatch(cell) for row in entries for cell in row)
        is_named = header is not None and words.named_ends(header)[0] < words.SURE
        is_bare = header is None or words.is_generic(header)
        if is_bare and len(rows) == 2 and width > 4 and (is_numeric or width > 9):
            self._refuse("this looks like a [2, E] array; save its transpose, an edge on each line")
        if is_named or not (is_numeric or is_labelled):
            return
        firsts = {value_of(cell) for row in entries for cell in row[:2]}
        is_binary = firsts <= {0, 1} and len(rows) > 2 and width - start > 2
        is_square = len(rows) == width - start > 2 and all(len(row.cells) == width for row in rows)
        has_no_loops = is_square and not any(
            value_of(row.cells[start + place]) for place, row in enumerate(rows)
        )
        is_wide = width - start > 4 and (is_square or (is_bare and width + 1 >= len(rows) > 2))
        if is_labelled or is_binary or has_no_loops or is_wide:
            self._refuse("this looks like an adjacency matrix (--format adjacency)")

    def _is_text(self, place: int) -> bool:
        return 2 * sum(not NUMBER.fullmatch(cell) for cell in self.cells[place]) > len(
            self.cells[place]
        )

    def _overlap(self, first: int, second: int) -> float:
        """The share of two columns' values that are in both. Those of two ends tend to be."""
        one, other = self.values[first], self.values[second]
        return len(one & other) / max(len(one | other), 1)

    def _refuse(self, cause: str) -> NoReturn:
        names = ", ".join(title(self.layout, place) for place in range(min(self.layout.width, 12)))
        raise UserError(
            f"{self.lines.path}: {cause}. To read it as edges, name the source and the target "
            f"with --columns, among {names}{', ...' * (self.layout.width > 12)}"
        )
