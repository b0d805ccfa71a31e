"""`ox.diagnose`, and the steps of it that the command shares."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oversquash_ext._common.errors import UserError, check_range
from oversquash_ext._common.files import check_writable, safe_name, write_files
from oversquash_ext._common.output import as_png, printable
from oversquash_ext._tools.diagnose import plots
from oversquash_ext._tools.diagnose.diagnosis import Diagnosis
from oversquash_ext._tools.diagnose.objects import source_of
from oversquash_ext._tools.diagnose.source import ReadOptions, Source, read_source
from oversquash_ext._tools.diagnose.survey import survey
from oversquash_ext._topology.graph import Graph
from oversquash_ext.graph._checks import as_count

MAX_LAYERS = 32


def diagnose(
    graphs: Any,
    layers: int = 4,
    *,
    symmetrize: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    progress: bool = True,
    **reading: Any,
) -> Diagnosis:
    """Measures how much the structure of the graphs squashes information, and finds where.

    An `edge_index` or a directed NetworkX graph is followed from source to target, as messages
    are. The measures of undirected graphs are left out if an edge lacks its reverse.

    Args:
        graphs: a PyG `Data` or `Batch`, a NetworkX graph, a sequence, data set or loader of those,
            or the path of a file or folder. For a `HeteroData`, pass its `to_homogeneous()`. The
            result numbers graphs from 1, and PyG's nodes from 0 within their graph.
        layers: the depth of your model, from 1 to 32.
        symmetrize: read every edge as going both ways.
        seed: for the samples taken of large graphs.
        out: a folder for the plots. Without it, no file is written.
        progress: whether long work shows a bar on standard error.
        **reading: the command's flags for reading a file, such as `columns=("from", "to")`. Graphs
            in memory take `weight`: the edge attribute in which 0 means no edge, or "none". By
            default that is PyG's `edge_weight`, or NetworkX's `weight`.

    Returns:
        The summary, its figures and its plots.

    Examples:
        >>> import networkx as nx
        >>> found = ox.diagnose(nx.path_graph(5), layers=2).to_dict()
        >>> round(found["under_reaching"]["value"][2], 3)
        0.3
    """
    if symmetrize and reading.setdefault("direction", "undirected") != "undirected":
        raise ValueError(f"symmetrize=True contradicts direction={reading['direction']!r}")
    try:
        return run(graphs, as_count(layers, "layers"), ReadOptions(**reading), seed, progress, out)
    except UserError as error:
        message = printable(str(error))
        if "--" in message:
            message = f"{message.removesuffix('.')}. In Python, flags are keywords."
        raise ValueError(message) from error.__cause__


def run(
    graphs: Any,
    layers: int,
    options: ReadOptions,
    seed: int,
    progress: bool,
    out: str | Path | None,
    default_parent: str | None = None,
) -> Diagnosis:
    """Without `out`, the plots go to a folder of this input's own in `default_parent`, if any."""
    check_range("--layers", layers, 1, MAX_LAYERS)
    source = _open(graphs, options, progress)
    graph = Graph(source.edge_index, source.num_nodes, source.batch)
    if graph.matrix.nnz == 0:
        raise UserError(f"{source.name} has no edge between two different nodes")
    folder = None
    if out is not None or default_parent is not None:
        identity = _fingerprint(source, graph)
        own = f"{default_parent}/{safe_name(source.name)}-layers{layers}-{identity[:8]}"
        folder = Path(os.path.expanduser(own if out is None else out))
        names = ["overview.png"] if graph.is_directed else ["overview.png", "bottlenecks.png"]
        check_writable(folder, names, identity)  # A refusal should not cost minutes first.
    found = survey(source, graph, layers, seed, progress)
    report = (
        {"ok": True, "name": source.name, "read": source.description, "layers": layers}
        | found.figures
        | {"assumptions": source.assumptions, "files": []}
    )
    worst = None if found.worst_edge is None else plots.excerpt(source, graph, found.worst_edge)
    draw = partial(plots.figures, report, found.curvature, worst)
    if folder is not None:
        pictures = {f"{name}.png": as_png(figure) for name, figure in draw().items()}
        report["files"] = write_files(folder, pictures, identity)
    return Diagnosis(report, draw)


def _fingerprint(source: Source, graph: Graph) -> str:
    """The same for the same named graph, wherever its file lies."""
    names = map(source.node_name, range(graph.num_nodes)) if len(graph.graphs) == 1 else ()
    digest = hashlib.sha256(ascii([source.name, *names]).encode())
    for part in (graph.matrix.indptr, graph.matrix.indices, graph.graphs.group_of):
        digest.update(part.astype(np.int64).tobytes())
    return digest.hexdigest()


def _open(graphs: Any, options: ReadOptions, progress: bool) -> Source:
    if isinstance(graphs, str | os.PathLike):
        return read_source(Path(os.path.expanduser(graphs)), options)
    return source_of(graphs, options, progress)
