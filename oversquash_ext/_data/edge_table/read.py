"""Reads an edge table, and settles the doubts that only the whole of it can."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.edge_table import doubts
from oversquash_ext._data.edge_table.cells import Cells, fail_at, read_cells
from oversquash_ext._data.edge_table.columns import Columns, choose_columns, title
from oversquash_ext._data.edge_table.declared import Declared, read_declared
from oversquash_ext._data.edge_table.layout import Layout, find_layout
from oversquash_ext._data.edge_table.lines import Lines
from oversquash_ext._data.edge_table.nodes import Nodes, number_nodes
from oversquash_ext._data.listed import Listed, check_nodes, check_whole
from oversquash_ext._data.read_options import ReadOptions


def read_table(path: Path, blocks: list[str], options: ReadOptions, notes: list[str]) -> Listed:
    is_plain = options.format == "table" or options.comments is False
    declared = Declared() if is_plain else read_declared(path, blocks[0])
    lines = Lines(path, blocks, has_comments=options.comments is not False)
    is_ragged = options.columns is not None
    if declared.columns:
        options = replace(
            options,
            header=bool(options.header),
            columns=options.columns or declared.columns,
            bipartite=declared.is_bipartite if options.bipartite is None else options.bipartite,
        )
    layout = find_layout(lines, options, notes)
    if options.weight is None and declared.weight and layout.width > 2:
        options = replace(options, weight=declared.weight)
    columns = choose_columns(lines, layout, options)
    cells = read_cells(lines, layout, columns, is_ragged)
    nodes = number_nodes([cells.source, cells.target])
    is_edge = _edge_rows(lines, layout, columns, nodes)
    if is_edge is not None:
        cells = Cells(*(part[is_edge] if len(part) else part for part in cells))
        nodes = number_nodes([cells.source, cells.target])
    # SNAP counts some undirected edges in both directions.
    if 2 * len(cells.source) != declared.edges or declared.columns:
        check_whole(path, len(cells.source), declared.edges)
    doubts.check(lines, layout, columns, cells, nodes, options)

    words = f"{declared.format} with {_roles(layout, columns)}"
    if options.bipartite:
        listed = _two_sided(path, words, cells, declared)
    else:
        nodes = _with_isolated(path, nodes, max(declared.sides, default=0))
        names = nodes.names
        source, target = nodes.ends
        listed = Listed(words, source, target, len(names), lambda node: str(names[node]), None)
        _note_gaps(names, notes)
    listed = listed._replace(direction=declared.direction).without(cells.is_zero, notes)
    if columns.direction is None:
        return listed
    return listed.mixed(cells.is_directed[~cells.is_zero if len(cells.is_zero) else ...])


def _roles(layout: Layout, columns: Columns) -> str:
    roles = zip(("source", "target", "weight", "", "direction"), columns, strict=True)
    used = [(role, place) for role, place in roles if role and place is not None]
    text = ", ".join(f"{role} in column {title(layout, place)}" for role, place in used)
    return text + f" ({layout.width - len(used)} more not used)" * (layout.width > len(used))


def _edge_rows(lines: Lines, layout: Layout, columns: Columns, nodes: Nodes) -> np.ndarray | None:
    """Which rows are neither empty nor the header again, as in joined files. None for all."""
    if nodes.names.dtype != object:
        return None
    lacks = [(nodes.names == "")[end] for end in nodes.ends]
    if len(halves := np.flatnonzero(lacks[0] != lacks[1])):
        cause = (
            "a node has no name. If this is the last row, the file may be cut short. Otherwise "
            "remove the row, or repeat the name for a node without edges"
        )
        fail_at(lines, layout, halves[0], cause)
    is_other = lacks[0]
    if layout.header:
        names = (layout.header[place] for place in columns[:2])
        same = [(nodes.names == name)[end] for name, end in zip(names, nodes.ends, strict=True)]
        is_other = is_other | (same[0] & same[1])
    if is_other.all():
        raise UserError(f"{lines.path} holds no edges")
    return ~is_other if is_other.any() else None


def _with_isolated(path: Path, nodes: Nodes, declared: int) -> Nodes:
    """Adds the nodes from 1 to the declared count that are in no edge."""
    names = nodes.names
    if (
        names.dtype == object
        or len(names) >= declared
        or not 1 <= names.min() <= names.max() <= declared
    ):
        return nodes
    check_nodes(path, declared)
    return Nodes([names[end] - 1 for end in nodes.ends], np.arange(1, declared + 1))


def _two_sided(path: Path, words: str, cells: Cells, declared: Declared) -> Listed:
    counts = declared.sides if len(declared.sides) == 2 else (0, 0)
    left, right = (
        _with_isolated(path, number_nodes([column]), count)
        for column, count in zip(cells[:2], counts, strict=True)
    )
    first = len(left.names)

    def name(node: int) -> str:
        return f"left {left.names[node]}" if node < first else f"right {right.names[node - first]}"

    return Listed(words, left.ends[0], right.ends[0] + first, first + len(right.names), name, None)


def _note_gaps(names: np.ndarray, notes: list[str]) -> None:
    if names.dtype != object:
        gaps = int(names.max()) - int(names.min()) + 1 - len(names)
        if 0 < gaps < len(names):
            notes.append(f"{gaps:,} numbers within the range of ids are in no edge, and no nodes")
