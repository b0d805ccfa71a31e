"""Takes each diagnostic of a whole data set, sampling where all of it would take too long.

An `error` is half a 95% interval, unless the diagnostic defines its own, and is 0 when exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._tools.diagnose.source import Source
from oversquash_ext._topology.curvature import curvatures, work_of
from oversquash_ext._topology.matrix import degrees, edges_once
from oversquash_ext._topology.partition import DENSE_NODES, Floats, Integers, Partition
from oversquash_ext._topology.graph import Graph, seed_of
from oversquash_ext.diagnostics._distances import SEARCHES, diameters, mean_reach
from oversquash_ext.diagnostics._estimate import half_interval
from oversquash_ext.diagnostics._hop_means import HopMeans
from oversquash_ext.diagnostics._propagation import propagation_matrix
from oversquash_ext.diagnostics._resistance import resistances, volumes
from oversquash_ext.diagnostics._spectral_gap import gaps

_SEARCH_WORK = 4 * 10**8  # Nodes and directed edges, over all searches.
_CURVATURE_WORK = 4 * 10**9
_ALL_PAIRS, _SMALL_PAIRS, _LARGE_PAIRS = 3_000_000, 100_000, 128
_PLOTTED_HOPS, _BOTTLENECKS = 10, 5


class Survey(NamedTuple):
    figures: Record
    curvature: Floats  # Of the edges that were measured.
    worst_edge: Integers


def survey(source: Source, layers: int, seed: int, say: Callable[[str], None]) -> Survey:
    graph = Graph(source.edge_index, source.num_nodes, source.batch)
    random = np.random.default_rng(seed_of(seed))
    if graph.matrix.nnz == 0:
        raise UserError(f"{source.name} has no edge between two different nodes")
    searches = int(np.clip(_SEARCH_WORK // (graph.num_nodes + graph.matrix.nnz), 32, SEARCHES))
    figures = _counts(graph)
    say("distances")
    figures["diameter"] = _diameter(graph, layers, searches)
    hops = max(layers, min(figures["diameter"]["max"], _PLOTTED_HOPS))
    figures |= _reach(graph, hops, searches, seed)
    figures["source_share"] = _source_share(graph, hops, searches, seed)
    say("spectral gap")
    figures["spectral_gap"] = _spectral_gap(graph)
    say("resistance")
    figures |= _resistance(graph, random)
    say("curvature")
    edges = _affordable_edges(graph, random)
    curvature = curvatures(graph.matrix, edges)
    figures["curvature"] = {
        "measured_edges": len(curvature),
        "min": curvature.min(),
        "mean": _mean(curvature, figures["edges"]),
        "negative_share": _mean(curvature < 0, figures["edges"]),
    }
    worst = curvature.argsort(kind="stable")[:_BOTTLENECKS]
    figures["bottlenecks"] = [
        {
            "graph": int(graph.graphs.group_of[edges[0, edge]]) + 1,
            "nodes": list(map(source.node_name, edges[:, edge].tolist())),
            "curvature": curvature[edge],
        }
        for edge in worst[curvature[worst] < 0]
    ]
    return Survey(figures, curvature, edges[:, worst[0]])


def _counts(graph: Graph) -> Record:
    return {
        "graphs": len(graph.graphs),
        "nodes": graph.num_nodes,
        "edges": graph.matrix.nnz // 2,
        "components": len(graph.components),
        "isolated_nodes": int((degrees(graph.matrix) == 0).sum()),
    }


def _mean(sample: np.ndarray, population: int) -> Record:
    error = half_interval(sample.var(), len(sample), population)
    return {"value": float(sample.mean()), "error": float(error)}


def _over_graphs(values: Floats, errors: Floats) -> Record:
    error = np.linalg.norm(errors, axis=0) / len(errors)
    return {"value": values.mean(0).tolist(), "error": error.tolist()}


def _diameter(graph: Graph, layers: int, searches: int) -> Record:
    values, errors = (part[graph.graphs.sizes > 0] for part in diameters(graph, searches))
    return {
        "mean": values.mean(),
        "max": int(values.max()),
        "error": int(errors.max()),
        "share_beyond_layers": (values > layers).mean(),
    }


def _reach(graph: Graph, hops: int, searches: int, seed: int) -> Record:
    """Means over the graphs that have a pair of nodes."""
    has_pairs = graph.graphs.sizes > 1
    reach, errors = (part[has_pairs] for part in mean_reach(graph, hops, searches, seed))
    sizes = graph.graphs.sizes[has_pairs, None]
    return {
        "receptive_field": _over_graphs(reach, errors),
        "under_reaching": _over_graphs((sizes - reach) / (sizes - 1), errors / (sizes - 1)),
    }


def _source_share(graph: Graph, hops: int, searches: int, seed: int) -> Record:
    """Entry r is the geometric mean of Â^r over the pairs that are r hops apart."""
    matrix, means = propagation_matrix(graph), HopMeans(graph.graphs)
    for sources in graph.graphs.draws(searches, seed_of(seed)):
        signal, distances = np.zeros(graph.num_nodes), np.full(graph.num_nodes, np.inf)
        signal[sources] = 1
        on_arrival = np.ones(graph.num_nodes)
        for hop in range(hops + 1):
            arrived = np.flatnonzero((signal > 0) & (distances > hop))
            distances[arrived], on_arrival[arrived] = hop, signal[arrived]
            signal = matrix @ signal
        means.add(np.log(on_arrival), distances)
    logs, errors = means.result()
    return {"value": np.exp(logs).tolist(), "error": (np.exp(logs) * np.expm1(errors)).tolist()}


def _spectral_gap(graph: Graph) -> Record:
    """The gaps of the graphs' largest components. A disconnected graph's own is always 0."""
    components, owners = graph.components, graph.graph_of_components()
    largest = Partition(owners, len(graph.graphs)).argmax(components.sizes.astype(float))
    values, errors = gaps(graph, np.isin(np.arange(len(components)), largest))
    return {
        "median": np.median(values[values > 0]),
        "min": values[values > 0].min(),
        "error": errors.max(),
    }


def _resistance(graph: Graph, random: np.random.Generator) -> Record:
    """Means over the pairs that a path joins."""
    components = graph.components
    sizes = components.sizes
    counts, is_small = sizes * (sizes - 1) // 2, sizes.max() <= DENSE_NODES
    if is_small and counts.sum() <= _ALL_PAIRS:
        stacks = components.stacks(sizes > 1)
        parts = [nodes[:, np.stack(np.triu_indices(nodes.shape[1], 1))] for nodes in stacks]
        pairs = np.concatenate([part.swapaxes(0, 1).reshape(2, -1) for part in parts], axis=1)
    else:
        own = random.choice(
            len(sizes), _SMALL_PAIRS if is_small else _LARGE_PAIRS, p=counts / counts.sum()
        )
        first = random.integers(sizes[own])
        second = (first + random.integers(1, sizes[own])) % sizes[own]
        pairs = components.perm[components.starts[own] + np.stack([first, second])]
    found = resistances(graph, pairs, relative_error=0, seed=0)
    return {
        "effective_resistance": _mean(found, counts.sum()),
        "commute_time": _mean(found * volumes(graph)[pairs[0]], counts.sum()),
    }


def _affordable_edges(graph: Graph, random: np.random.Generator) -> Integers:
    edges = edges_once(graph.matrix)
    count = int(_CURVATURE_WORK / max(work_of(graph.matrix, edges).mean(), 1))
    if count >= edges.shape[1]:
        return edges
    return edges[:, np.sort(random.choice(edges.shape[1], count, replace=False))]
