"""Opens graphs that are in memory: PyG's and NetworkX's, alone or many. PyG is not imported."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from oversquash_ext._tools.diagnose.source import ReadOptions, Source
from oversquash_ext._topology.graph import checked_pairs
from oversquash_ext._topology.matrix import both_ways, directed_matrix
from oversquash_ext._topology.partition import Flags, Integers

_TAKES = "diagnose takes a PyG Data or Batch, a NetworkX graph, a sequence of those, or a path"


class _Part(NamedTuple):
    kind: str
    edges: Integers  # As messages flow.
    is_zero: Flags | None  # Of each edge's weight.
    batch: Integers
    names: Sequence[Any] | None
    is_directed: bool  # By its own account. An `edge_index` gives none.


def source_of(graphs: Any, options: ReadOptions, progress: bool) -> Source:
    given = [name for name, value in asdict(options).items() if value is not None]
    if for_files := [name for name in given if name not in ("direction", "weight")]:
        raise TypeError(f"{for_files[0]} is for reading a file, and these graphs are in memory")
    parts = _parts(graphs, options.weight, progress)
    starts = [0, *accumulate(len(part.batch) for part in parts)]
    firsts = [0, *accumulate(part.batch.max(initial=0) + 1 for part in parts)]
    batch = np.concatenate([part.batch + first for part, first in zip(parts, firsts, strict=False)])
    kept = [part.edges if part.is_zero is None else part.edges[:, ~part.is_zero] for part in parts]
    edges = np.concatenate([own + start for own, start in zip(kept, starts, strict=False)], axis=1)

    notes = []
    if any(part.is_zero is not None and part.is_zero.any() for part in parts):
        notes.append('an edge of weight 0 is no edge; weight="none" keeps those')
    if options.direction == "undirected":
        edges = both_ways(edges)
        notes.append("every edge goes both ways")
    matrix = directed_matrix(edges, len(batch))
    is_declared = options.direction != "undirected" and any(part.is_directed for part in parts)
    is_directed = is_declared or (matrix != matrix.T).nnz > 0
    count = matrix.nnz if is_directed else matrix.nnz // 2
    kinds = " and ".join(dict.fromkeys(part.kind for part in parts))
    description = (
        f"{kinds} graphs, numbered from 1" if firsts[-1] > 1 else f"a {kinds} graph"
    ) + f": {len(batch):,} nodes and {count:,} {'un' * (not is_directed)}directed edges"

    def node_name(node: int) -> str:
        number = bisect_right(starts, node) - 1
        part, place = parts[number], node - starts[number]
        if part.names is not None:
            return str(part.names[place])
        if firsts[-1] == 1:
            return str(place)
        return str(np.count_nonzero(part.batch[:place] == part.batch[place]))

    name = getattr(graphs, "name", None)
    name = name if name and isinstance(name, str) else type(graphs).__name__
    edge_index, graph_of = torch.from_numpy(edges), torch.from_numpy(batch)
    return Source(
        name, edge_index, len(batch), graph_of, is_directed, node_name, notes, description
    )


def _parts(graphs: Any, weight: Any, progress: bool) -> list[_Part]:
    is_many = isinstance(graphs, Iterable) or hasattr(graphs, "__getitem__")
    if _is_graph(graphs) or not is_many or isinstance(graphs, Tensor | np.ndarray | Mapping):
        return [_part(graphs, weight, "graphs")]
    many = tqdm(graphs, "reading", unit="graph", delay=2, leave=False, disable=not progress)
    if parts := [_part(graph, weight, f"graphs[{number}]") for number, graph in enumerate(many)]:
        return parts
    raise ValueError("graphs is empty")


def _is_graph(value: Any) -> bool:
    # Asks the class, since a PyG data set answers for the attributes of its graphs.
    return isinstance(value, nx.Graph) or hasattr(type(value), "edge_stores")


def _part(graph: Any, weight: Any, where: str) -> _Part:
    if not _is_graph(graph):
        hint = ". Wrap an edge_index as Data(edge_index=..., num_nodes=...)"
        hint *= isinstance(graph, Tensor | np.ndarray)
        raise TypeError(f"{_TAKES}, but {where} is of type {type(graph).__name__}{hint}")
    if isinstance(graph, nx.Graph):
        return _from_networkx(graph, weight, where)
    return _from_pyg(graph, weight, where)


def _from_networkx(graph: Any, weight: Any, where: str) -> _Part:
    numbers = {node: number for number, node in enumerate(graph)}
    listed = list(graph.edges(data=weight or "weight"))
    if weight not in (None, "none") and listed and all(edge[2] is None for edge in listed):
        raise ValueError(f"no edge of {where} has the attribute {weight!r}")
    edges = np.array([(numbers[u], numbers[v]) for u, v, _ in listed], np.int64).reshape(-1, 2).T
    is_zero = np.array([np.isscalar(value) and value == 0 for *_, value in listed], bool)
    if not graph.is_directed():
        edges, is_zero = both_ways(edges), np.tile(is_zero, 2)
    batch = np.zeros(len(graph), np.int64)
    return _Part("NetworkX", edges, is_zero, batch, list(numbers), graph.is_directed())


def _from_pyg(data: Any, weight: Any, where: str) -> _Part:
    if hasattr(type(data), "edge_types"):
        raise TypeError(f"{where} is heterogeneous. Pass its to_homogeneous()")
    if (edge_index := getattr(data, "edge_index", None)) is None:
        raise ValueError(f"{where} has no edge_index. Leave out a transform such as ToSparseTensor")
    if isinstance(edge_index, Tensor) and edge_index.numel() == 0:  # As torch.tensor([]) is.
        edge_index = torch.zeros(2, 0, dtype=torch.int64)
    edges = checked_pairs(edge_index, f"{where}.edge_index", data.num_nodes)
    weights = None if weight == "none" else getattr(data, weight or "edge_weight", None)
    is_zero = None
    if isinstance(weights, Tensor) and weights.numel() == edges.shape[1]:
        is_zero = (weights == 0).flatten().cpu().numpy()
    elif weight not in (None, "none"):
        raise ValueError(f"{where} has no tensor {weight!r} with one number for each edge")
    batch = np.zeros(data.num_nodes, np.int64)
    if getattr(data, "batch", None) is not None:
        if data.batch.shape != batch.shape:
            raise ValueError(f"{where}.batch must have the graph of each of {len(batch):,} nodes")
        batch = data.batch.cpu().long().numpy()
    return _Part("PyG", edges, is_zero, batch, None, False)
