"""Refuses a table that has been parsed, but may mean something else. A flag settles each doubt."""

import re

import numpy as np

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.edge_table import words
from oversquash_ext._data.edge_table.cells import Cells
from oversquash_ext._data.edge_table.columns import Columns, title
from oversquash_ext._data.edge_table.layout import Layout
from oversquash_ext._data.edge_table.lines import MISSING, NUMBER, SPACE, Lines
from oversquash_ext._data.edge_table.nodes import Nodes
from oversquash_ext._data.read_options import ReadOptions

_FOOTER = re.compile(r"(grand )?total:?|(source|note)s?: .*", re.IGNORECASE)
_EXPONENT = re.compile(r"(?<![^\0])\d(?:\.\d+)?[eE]\+\d\d?(?![^\0])")
_FEW_NAMES, _MANY_NAMES, _ROWS_OF_AN_ORDER = 4, 10, 20


def check(
    lines: Lines, layout: Layout, columns: Columns, cells: Cells, nodes: Nodes, options: ReadOptions
) -> None:
    is_text = nodes.names.dtype == object
    may_start_with_text = 0 not in columns[:2] or (
        is_text and not all(map(NUMBER.fullmatch, nodes.names))
    )
    if options.comments is None and may_start_with_text:
        _check_comments(lines, layout)
    if is_text:
        _check_names(lines, nodes, options)
    if layout.may_be_header and all(_count(nodes, end[0]) == 1 for end in nodes.ends):
        lines.fail(
            layout.rows[0],
            "these words occur nowhere else, so they may name columns or nodes. Pass --header or "
            "--no-header",
        )
    if not is_text and layout.header is None and options.skip is None and options.header is None:
        _check_counts(lines, layout, cells)
    if not is_text and columns.target == layout.width - 1:
        _check_last_number(lines, cells)
    if layout.header is not None and options.columns is None:
        _check_units(lines, layout, nodes)
    if layout.header is not None and options.bipartite is None:
        _check_sides(lines, layout, columns, nodes)
    if columns.may_be_weight is not None and cells.is_zero.any():
        raise UserError(
            f"{lines.path}: column {title(layout, columns.may_be_weight)} holds zeros, which as "
            f"weights mean no edge. If it is the weight, pass --weight {columns.may_be_weight + 1}"
            ", and otherwise --weight none"
        )


def _count(nodes: Nodes, node: int) -> int:
    """In how many rows the node is."""
    return int(np.count_nonzero((nodes.ends[0] == node) | (nodes.ends[1] == node)))


def _check_comments(lines: Lines, layout: Layout) -> None:
    above = lines.blocks[0].split("\n", layout.header_line)[: layout.header_line]
    titles = set(map(str.lstrip, above))
    for comment in lines.comments:
        is_name = re.match(r"[#%/]+[^\s#%/]", comment) and comment not in titles
        found = len(lines.cells(comment)) if is_name else 0
        if found == layout.width or (2 <= found < layout.width and layout.header):
            raise UserError(
                f"{lines.path}: the line {comment[:40]!r} may be a comment, or an edge whose first "
                f"cell begins with {comment[0]}. Pass --comments or --no-comments"
            )


def _check_names(lines: Lines, nodes: Nodes, options: ReadOptions) -> None:
    every = "\0".join(nodes.names)
    if "\n" in every:
        name = next(name for name in nodes.names if "\n" in name)
        raise UserError(
            f"{lines.path}: the name {name[:40]!r} spans several lines; a quote is not closed"
        )
    is_guessed = lines.separator == SPACE and options.separator is None
    if is_guessed and (mixed := re.search(r"(?:^|\0)(\d+[,;:][\d,;]*)(?:\0|$)", every)):
        raise UserError(
            f"{lines.path}: {mixed[1][:40]!r} may be one name, or hold a separator. Use one "
            "separator throughout, or pass --separator space"
        )
    if options.columns is not None:
        return
    _check_exponents(lines, every)
    last = nodes.ends[0][-1]
    if _FOOTER.fullmatch(nodes.names[last]) and _count(nodes, last) == 1:
        raise UserError(
            f"{lines.path}: the last row, {nodes.names[last][:40]!r}, may be a footer. Remove it, "
            "or pass --columns to keep it as an edge"
        )
    odd = []
    for node, name in enumerate(nodes.names):
        odd += [node] * (not NUMBER.fullmatch(name))
        if len(odd) > _FEW_NAMES:
            return
    for node in odd:
        is_lone = len(nodes.names) > _MANY_NAMES and _count(nodes, node) == 1
        if is_lone or (nodes.names[node] in MISSING and len(odd) == 1):
            raise UserError(
                f"{lines.path}: {nodes.names[node][:40]!r} stands among numbers, and may be a "
                "missing value, a title or a total. Remove its row, or pass --columns to keep it "
                "as a node"
            )


def _check_exponents(lines: Lines, every: str) -> None:
    """R writes 100000 as 1e+05 in a column of floats, and Excel rounds a long id so."""
    found = _EXPONENT.findall(every) if "+" in every else []
    names = set(every.split("\0")) if found else set()
    for name in found:
        if f"{float(name):.0f}" in names or re.search(r"E\+1[1-9]", name):
            raise UserError(
                f"{lines.path}: {name[:40]!r} seems to be an id that a program wrote as a float. "
                "Save the ids in full, or pass --columns to keep it as a node of its own"
            )


def _check_counts(lines: Lines, layout: Layout, cells: Cells) -> None:
    """Many programs start with the number of nodes and of edges, which looks like an edge."""
    first, rows = layout.rows[0].cells, len(cells.source) - 1
    if rows < 3 or not all(cell.isdecimal() and len(cell) < 19 for cell in first):
        return
    nodes, edges = int(first[0]), int(first[-1] if first[0] == first[1] else first[1])
    if nodes < (top := max(int(cells.source[1:].max()), int(cells.target[1:].max()))):
        return
    if rows in (edges, 2 * edges) or (edges > max(nodes + 1, rows) and nodes <= 2 * top):
        lines.fail(
            layout.rows[0],
            f"this may be an edge, or count the nodes and the edges, of which {rows:,} follow. "
            f"Pass --skip {layout.rows[0].line} to leave it out, or --skip 0 to keep it",
        )


def _check_last_number(lines: Lines, cells: Cells) -> None:
    """A file cut inside its last number lacks a line break, and often breaks the rows' order."""
    source, target = cells.source, cells.target
    if len(source) <= _ROWS_OF_AN_ORDER or not lines.blocks[-1][-1].isdecimal():
        return
    if source.dtype.kind != "i" or target.dtype.kind != "i":
        return
    ascends = (source[1:] > source[:-1]) | (
        (source[1:] == source[:-1]) & (target[1:] > target[:-1])
    )
    is_sorted_but_last = ascends[:-1].all() and not ascends[-1] and source[-1] == source[-2]
    if is_sorted_but_last or (target[-1] < source[-1] and (source[:-1] < target[:-1]).all()):
        raise UserError(
            f"{lines.path}: the last row has no line break, and its {target[-1]} breaks the order "
            "of all others, so the file may be cut short. If it is whole, end it with a line break"
        )


def _check_units(lines: Lines, layout: Layout, nodes: Nodes) -> None:
    """A second header, of units or types, has words above numbers and nodes of its own."""
    first, *others = layout.rows
    for place, cell in enumerate(first.cells):
        below = [own for row in others for own in row.cells[place : place + 1] if own]
        is_word = cell and cell not in MISSING and not NUMBER.fullmatch(cell)
        is_odd = is_word and len(below) > 2 and all(map(NUMBER.fullmatch, below))
        if is_odd and all(_count(nodes, end[0]) == 1 for end in nodes.ends):
            lines.fail(
                first,
                f"{cell[:40]!r} stands above numbers, so this row may give the columns' units. "
                "Remove it, or pass --columns to keep it as an edge",
            )


def _check_sides(lines: Lines, layout: Layout, columns: Columns, nodes: Nodes) -> None:
    """Users and films are each numbered from 1, so user 7 is not film 7."""
    header = layout.header or []
    left, right = ({*words.words_of(header[place])} & words.KINDS for place in columns[:2])
    if left and right and not left & right and np.isin(nodes.ends[0], nodes.ends[1]).any():
        raise UserError(
            f"{lines.path}: the columns {title(layout, columns.source)} and "
            f"{title(layout, columns.target)} share ids, but seem to hold different kinds of "
            "node. If each numbers its own, pass --bipartite, and otherwise --no-bipartite"
        )
