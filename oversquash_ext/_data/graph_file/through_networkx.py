"""The formats that NetworkX reads."""

import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.listed import Listed
from oversquash_ext._data.read_options import ReadOptions


def read_graphml(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    _check_one_graph(path, text, r"<graph[\s>]")
    with _refusing(path, "GraphML"):
        graph = nx.parse_graphml(text.lstrip(), force_multigraph=True)
    return _listed(path, "a GraphML file", graph, options, notes)


def read_gexf(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    with _refusing(path, "GEXF"):
        graph = nx.read_gexf(io.StringIO(text.lstrip()))
    return _listed(path, "a GEXF file", graph, options, notes)


def read_gml(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    _check_one_graph(path, text, r"(?m)^\s*graph\s*\[")
    # Published files repeat edges without saying so, which NetworkX refuses.
    text = re.sub(r"(?m)^\s*graph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
    with _refusing(path, "GML"):
        graph = nx.parse_gml(text, label=None)
    return _listed(path, "a GML file", graph, options, notes, weights=("weight", "value"))


def read_node_link(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    """Reads the JSON of NetworkX and D3."""
    with _refusing(path, "node-link JSON"):
        data = json.loads(text)
        key = "links" if "links" in data else "edges"
        if not {"nodes", key} <= data.keys():
            raise ValueError("it needs the lists nodes, and links or edges")
        # Without the flag, only the edges as they are listed can tell their direction.
        graph = nx.node_link_graph(data | {"multigraph": True}, directed=True, edges=key)
        if len(graph) != len(data["nodes"]):
            raise ValueError("its links must join the ids of its nodes, and those must differ")
    listed = _listed(path, "node-link JSON", graph, options, notes, weights=("weight", "value"))
    return listed if "directed" in data else listed._replace(direction=None)


def read_adjlist(path: Path, text: str, options: ReadOptions, notes: list[str]) -> Listed:
    """Reads lines that each hold a node and then its neighbours."""
    given = {"tab": "\t", "space": " "}.get(options.separator or "", options.separator)
    marks = re.escape(given) if given else r"\s,;"
    # NetworkX would cut a line at any #, so it gets the cells alone, with a mark that none has.
    lines = (line for line in text.split("\n") if not re.match(r"\s*[#%](\s|$)", line))
    rows = [re.findall(rf"[^{marks}]+", re.sub(r"^(\S+):(?=\s|$)", r"\1", line)) for line in lines]
    if text.startswith("#") and "\n# GMT " in text[:1000]:  # NetworkX's own first line.
        del rows[0]
    if odd := next((row[0] for row in rows if row and row[0][0] in "#%"), None):
        if options.comments is None:
            raise UserError(
                f"{path}: {odd[:40]!r} may start a comment, or be a node. Pass --comments or "
                "--no-comments"
            )
        rows = [row for row in rows if not (options.comments and row and row[0][0] in "#%")]
    joined = ("\0".join(map(str.strip, row)) for row in rows if row)
    graph = nx.parse_adjlist(joined, comments="\n", delimiter="\0", create_using=nx.DiGraph)
    return _listed(path, "an adjacency list", graph, options, notes)._replace(direction=None)


def _check_one_graph(path: Path, text: str, start: str) -> None:
    if len(re.findall(start, text)) > 1:
        raise UserError(f"{path} holds several graphs, or nested ones. Save each flat, by itself")


@contextmanager
def _refusing(path: Path, name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # About attributes, which are not used.
            yield
    except Exception as error:  # NetworkX raises a dozen types on a damaged file.
        raise UserError(
            f"{path} is cut short, or is not {name} that NetworkX reads: {error!s:.200}. Save it "
            "again, or its edges as a CSV table"
        ) from error


def _listed(
    path: Path,
    words: str,
    graph: Any,
    options: ReadOptions,
    notes: list[str],
    weights: tuple[str, ...] = ("weight",),
) -> Listed:
    number_of = {node: number for number, node in enumerate(graph)}
    names = [str(own.get("label") or node) for node, own in graph.nodes(data=True)]
    edges = list(graph.edges(data=True))
    ends = np.array([(number_of[u], number_of[v]) for u, v, _ in edges], np.int64).reshape(-1, 2)
    defaults = graph.graph.get("edge_default", {}) if isinstance(graph.graph, dict) else {}
    keys = {str(key).lower(): key for *_, own in edges for key in defaults | own}
    asked = weights if options.weight is None else (str(options.weight).lower(),)
    key = next((keys[name] for name in asked if name in keys), None)
    if key is None and options.weight not in (None, "none"):
        raise UserError(f"--weight is {options.weight!r}, but no edge of {path} has that attribute")
    is_zero = np.array([_is_zero(own.get(key, defaults.get(key))) for *_, own in edges], bool)
    direction = "directed" if graph.is_directed() else "undirected"
    words += f" with the weight {key!r}" * (key is not None)
    listed = Listed(words, ends[:, 0], ends[:, 1], len(names), names.__getitem__, direction)
    return listed.without(is_zero, notes)


def _is_zero(value: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value) == 0
    return False
