"""Knows a graph file's format by its name and its start, and hands it to that reader."""

import os
import re
from pathlib import Path

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.graph_file import matrices, numbered, through_networkx
from oversquash_ext._data.listed import Listed
from oversquash_ext._data.read_options import ReadOptions
from oversquash_ext._data.text import read_blocks

_READERS = {
    "adjacency": matrices.read_adjacency,
    "matrix-market": matrices.read_matrix_market,
    "adjlist": through_networkx.read_adjlist,
    "gexf": through_networkx.read_gexf,
    "gml": through_networkx.read_gml,
    "graphml": through_networkx.read_graphml,
    "node-link": through_networkx.read_node_link,
    "dimacs": numbered.read_dimacs,
    "metis": numbered.read_metis,
    "pajek": numbered.read_pajek,
}
_REMARKS = r"(?:\s*+[#%].*\n)*+\s*+"
_STARTS = {
    "matrix-market": r"(?i:\s*%+ ?MatrixMarket)",
    "graphml": r"\s*(?=<)(?s:.*?)<graphml\b",
    "gexf": r"\s*(?=<)(?s:.*?)<gexf\b",
    "gml": rf"{_REMARKS}(?:(?:Creator|Version)\b.*\s+)*+graph\s*\[",
    "pajek": rf"{_REMARKS}(?i:\*(?:network|vertices)\s)",
    "dimacs": r"(?:\s*+c\b.*\n)*+\s*+p[ \t]+[a-z]+[ \t]+\d+[ \t]+\d+[ \t]*\n",
    "node-link": r'\s*\{\s*"',
}
_SUFFIXES = (
    {"mtx": "matrix-market", "adjlist": "adjlist", "metis": "metis"}
    | dict.fromkeys(("json", "jsonl"), "node-link")
    | {suffix: suffix for suffix in ("graphml", "gexf", "gml")}
)
_SAVE = "Save its edges as a CSV table, or the graph as GraphML"
_LOAD = "Load it in Python and pass the graph to ox.diagnose, or save its edges as a CSV table"
_UNREAD_SUFFIXES = {
    "xlsx xls xlsm ods": f"a spreadsheet. {_SAVE}",
    "npy npz pt pth pkl pickle gpickle mat h5 hdf5 parquet feather rds rdata": f"binary. {_LOAD}",
    "tar tgz bz2 xz 7z zst rar": "packed in another way than gzip. Unpack it first",
    "gephi cys": f"a program's whole session. {_SAVE}",
    "lgl tgf g6 s6 ttl nt rb hb gdf vna gw": f"in a format that is not read. {_SAVE}",
}
_UNREAD_STARTS = {
    r"(?:\s*+(?://|#).*\n)*+\s*+(?i:(?:strict\s+)?(?:di)?graph\b[^\n{,;\t]*\s*\{)": "in DOT",
    r"\s*(?i:dl\b[\s,]*n[rm]?\s*=)": "UCINET's DL",
    r"\s*(?i:nodedef>)": "GDF",
    rf"{_REMARKS}LEDA\.GRAPH": "LEDA's format",
    r"\s*<(?:\?xml|!DOCTYPE|html|graph\b)": "XML or HTML, but neither GraphML nor GEXF",
    r"\s*\[\s*[\[{(]\s*[^\n]*[\]})]\s*,\s*[\[{(]|\s*\[\s*\n|\s*\{\s*['\d]": "JSON or Python",
    r"\s*IGRAPH ": "igraph's printed summary",
    r"version https://git-lfs": "a Git LFS pointer, in place of the data (run git lfs pull)",
}
_OGB_PARTS = re.compile(r"(num-(node|edge)-list|(node|edge)-feat|(graph|node)-label)\.csv(\.gz)?")


def suffix_of(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def read_graph_file(path: Path, options: ReadOptions, notes: list[str]) -> Listed:
    if options.format is None:
        for suffixes, cause in _UNREAD_SUFFIXES.items():
            if "." in path.name and suffix_of(path) in suffixes.split():
                raise UserError(f"{path} is {cause}")
    if not any(map(str.strip, blocks := read_blocks(path))):
        raise UserError(f"{path} is empty, and so holds no edges")
    name = options.format or _format_of(path, blocks[0][: 2**14], options)
    if name == "table":
        from oversquash_ext._data.edge_table.read import read_table  # pandas is slow to import.

        return read_table(path, blocks, options, notes)
    options.check_unused(f"{path}, whose format is {name}", but=_USED.get(name, ("weight",)))
    return _READERS[name](path, "".join(blocks), options, notes)


_USED = {
    "adjacency": ("header", "separator", "skip", "comments", "bipartite"),
    "adjlist": ("separator", "comments"),
    "matrix-market": ("weight", "bipartite"),
}


def _format_of(path: Path, start: str, options: ReadOptions) -> str:
    for name, pattern in _STARTS.items():
        if re.match(pattern, start):
            return name
    for pattern, kind in _UNREAD_STARTS.items():
        if re.match(pattern, start):
            raise UserError(f"{path} is {kind}, which is not read. {_SAVE}")
    if suffix_of(path) == "graph" and numbered.may_be_metis(start):
        return "metis"
    _check_stands_alone(path, start)
    return _SUFFIXES.get(suffix_of(path), "table")


def _check_stands_alone(path: Path, start: str) -> None:
    """Refuses one file of a set, whose graphs it would run together."""
    name, rows = path.name.lower(), start.splitlines()
    is_ogb = _OGB_PARTS.fullmatch(name) is not None
    if name.removesuffix(".gz") == "edge.csv" and re.match(r"\d+,\d+\n", start):
        counts = (path.with_name(f"num-node-list.csv{end}") for end in ("", ".gz"))
        is_ogb = any(map(os.path.exists, counts)) or name != "edge.csv" or len({*rows}) < len(rows)
    if is_ogb:
        raise UserError(
            f"{path} seems to be one file of an OGB folder, in which each graph numbers its nodes "
            "from 0. Pass the folder, or --format table to read it as the edges of one graph"
        )
    stem = re.fullmatch(
        r"(.+)_(A|graph_indicator|(graph|node|edge)_(labels|attributes))\.txt", path.name
    )
    if stem and os.path.exists(path.with_name(f"{stem[1]}_graph_indicator.txt")):
        raise UserError(
            f"{path} is one file of a TU data set. Pass its folder, or --format table to read it "
            "as the edges of one graph"
        )
