"""Pajek, DIMACS and METIS files, which declare their nodes and number them from 1.

NetworkX reads only Pajek, and takes its lists of neighbours and its mixed sections for plain edges.
"""

import io
import re
from pathlib import Path

import numpy as np

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.listed import Listed, check_nodes, check_whole, from_one
from oversquash_ext._data.read_options import ReadOptions

_METIS_COUNTS = re.compile(
    r"(?:%.*\n)*+ *(\d{1,18})[ \t]+(\d{1,18})(?:[ \t]+([01]{1,3}))?(?:[ \t]+(\d))?[ \t]*\n"
)
_PAJEK_NODE = re.compile(r'^[ \t]*(\d{1,18})[ \t]+(?:"([^"\n]*)"|(\S+))', re.MULTILINE)
Edge = tuple[str, str, str]  # The ends and the weight.


def read_pajek(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    _, *parts = re.split(r"(?m)^[ \t]*\*(\w+)(.*)", re.sub(r"(?m)^[ \t]*%.*", "", text))
    count, names = None, {}
    edges: dict[bool, list[Edge]] = {False: [], True: []}  # By whether they are directed.
    for word, rest, body in zip(map(str.lower, parts[::3]), parts[1::3], parts[2::3], strict=True):
        rows = [row for row in map(str.split, body.split("\n")) if row]
        if word == "vertices" and count is None and (found := re.match(r"\s*(\d{1,18})", rest)):
            count = int(found[1])
            names = {int(n) - 1: quoted or bare for n, quoted, bare in _PAJEK_NODE.findall(body)}
        elif word in ("edges", "arcs"):
            weights = [row[2] if len(row) > 2 and row[2][-1].isdigit() else "1" for row in rows]
            pairs = zip(rows, weights, strict=True)
            edges[word == "arcs"] += [(row[0], "".join(row[1:2]), own) for row, own in pairs]
        elif word in ("edgeslist", "arcslist"):
            edges[word == "arcslist"] += [(row[0], end, "1") for row in rows for end in row[1:]]
        elif word != "network":
            raise UserError(
                f"{path} has Pajek's section {'*' + word[:40]!r}, but only one *Vertices with its "
                "count, and edges and arcs are read. Save the network alone, as edges or arcs"
            )
    if count is None:
        raise UserError(f"{path} lacks Pajek's *Vertices line")
    listed, is_zero = _numbered(path, "a Pajek file", edges[False] + edges[True], count, options)
    is_directed = np.arange(len(is_zero)) >= len(edges[False])
    listed = listed._replace(node_name=lambda node: names.get(node) or from_one(node))
    return listed.without(is_zero, notes).mixed(is_directed[~is_zero])


def read_dimacs(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    counts = re.search(r"(?m)^[ \t]*p[ \t]+(\w+)[ \t]+(\d{1,18})[ \t]+(\d{1,18})", text)
    if counts is None or counts[1] in ("cnf", "wcnf"):
        raise UserError(f"{path} lacks the line of a DIMACS graph, 'p edge NODES EDGES'")
    rows = re.findall(r"(?m)^[ \t]*(?:([ea])\b|(?=\d))[ \t]*(\S*)[ \t]*(\S*)", text)
    # Some collections count an edge that they list once in both directions.
    if 2 * len(rows) != int(counts[3]):
        check_whole(path, len(rows), int(counts[3]))
    # An arc's number is a length or a cost, so 0 is an edge too.
    edges = [(source, target, "1") for _, source, target in rows]
    listed, _ = _numbered(path, "a DIMACS file", edges, int(counts[2]), options)
    return listed.mixed(np.array([kind == "a" for kind, *_ in rows], bool))


def may_be_metis(start: str) -> bool:
    """Edge tables are called .graph too, but their lines are equally long."""
    widths = {len(line.split()) for line in start.split("\n")[:-1] if not line.startswith("%")}
    return _METIS_COUNTS.match(start) is not None and len(widths - {0}) > 1


def read_metis(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    if (counts := _METIS_COUNTS.match(text)) is None:
        raise UserError(f"{path} lacks METIS's first line, which counts the nodes and the edges")
    count, declared = int(counts[1]), int(counts[2])
    has_size, has_node_weights, has_weights = map(int, (counts[3] or "").zfill(3))
    skipped, step = has_size + has_node_weights * int(counts[4] or 1), 1 + has_weights
    lines = (line for line in io.StringIO(text[counts.end() :]) if not line.startswith("%"))
    edges = [
        (str(node), end, "1")
        for node, line in enumerate(lines, 1)
        for end in line.split()[skipped::step]
    ]
    if len(edges) != 2 * declared:
        raise UserError(
            f"{path} is cut short, or is no METIS file: it declares {declared:,} edges, and lists "
            f"{len(edges):,} neighbours. For a table of edges, pass --format table"
        )
    return _numbered(path, "a METIS file", edges, count, options)[0]


def _numbered(
    path: Path, words: str, edges: list[Edge], count: int, options: ReadOptions
) -> tuple[Listed, np.ndarray]:
    """The undirected graph, and which of its edges weigh 0."""
    check_nodes(path, count)
    try:
        ends = np.array([(int(source), int(target)) for source, target, _ in edges], np.int64)
        is_zero = np.array([float(weight) == 0 for *_, weight in edges], bool)
    except (ValueError, OverflowError) as error:
        raise UserError(
            f"{path} is cut short, or has an edge that is not two numbers of nodes: {error!s:.100}"
        ) from error
    if len(outside := ends[(ends < 1) | (ends > count)]):
        raise UserError(f"{path} has an edge at node {outside[0]}, but declares 1 to {count:,}")
    source, target = ends.reshape(-1, 2).T - 1
    listed = Listed(words, source, target, count, from_one, "undirected")
    return listed, is_zero & (options.weight != "none")
