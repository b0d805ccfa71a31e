"""Takes each diagnostic of a whole data set, sampling where all of it would take too long.

An `error` is half a 95% interval, unless the diagnostic defines its own, and is 0 when exact.
"""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from oversquash_ext._common import Record
from oversquash_ext._tools.diagnose.source import Source
from oversquash_ext._topology.curvature import curvatures, work_of
from oversquash_ext._topology.graph import Graph, seed_of
from oversquash_ext._topology.matrix import degrees, edges_once
from oversquash_ext._topology.partition import Flags, Floats, Integers, Partition
from oversquash_ext.diagnostics._distances import SEARCHES, diameters
from oversquash_ext.diagnostics._estimate import half_interval
from oversquash_ext.diagnostics._propagation import propagation_matrix
from oversquash_ext.diagnostics._resistance import total_resistances
from oversquash_ext.diagnostics._sample import HopMeans, Reach, Sample
from oversquash_ext.diagnostics._spectral_gap import gaps

_SEARCH_WORK = 4 * 10**8  # Nodes and directed edges, over all searches.
_CURVATURE_WORK = 4 * 10**9
_PLOTTED_HOPS, _BOTTLENECKS = 10, 5
_QUICK_SIZE = 10_000  # Fewer nodes and directed edges take a second or two, and show no progress.
_UNDIRECTED = ("spectral_gap", "effective_resistance", "commute_time", "curvature", "bottlenecks")


class Survey(NamedTuple):
    figures: Record
    curvature: Floats | None = None  # Of the edges that were measured.
    worst_edge: Integers | None = None


def survey(source: Source, graph: Graph, layers: int, seed: int, progress: bool) -> Survey:
    size, random = graph.num_nodes + graph.matrix.nnz, np.random.default_rng(seed_of(seed))
    searches = int(np.clip(_SEARCH_WORK // size, 32, SEARCHES))
    figures = _counts(graph, source.is_directed or graph.is_directed)
    figures["left_out"] = list(_UNDIRECTED) if graph.is_directed else []
    with tqdm(
        desc="diameter",
        total=2 if graph.is_directed else 5,
        bar_format="{l_bar}{bar}| {elapsed}",
        leave=False,
        disable=not progress or size < _QUICK_SIZE,
    ) as bar:
        figures["diameter"] = diameter = _diameter(graph, layers, searches)
        bar.update()
        bar.set_description("reach")
        hops = max(layers, min(diameter["max"], _PLOTTED_HOPS))
        figures |= _by_hop(graph, Sample(graph, hops, searches, seed), hops, diameter, bar)
        if graph.is_directed:
            return Survey(figures)
        bar.update(2 - bar.n)
        bar.set_description("spectral gap")
        figures["spectral_gap"] = _spectral_gap(graph)
        bar.update()
        bar.set_description("resistance")
        figures |= _resistance(graph, random)
        bar.update()
        bar.set_description("curvature")
        edges = _affordable_edges(graph, random)
        curvature = curvatures(graph.matrix, edges)
    figures["curvature"] = _curvature(curvature, graph.matrix.nnz // 2)
    worst = curvature.argsort(kind="stable")[:_BOTTLENECKS]
    figures["bottlenecks"] = [
        {
            "graph": int(graph.graphs.group_of[edges[0, edge]]) + 1,
            "nodes": list(map(source.node_name, edges[:, edge].tolist())),
            "curvature": float(curvature[edge]),
        }
        for edge in worst[curvature[worst] < 0]
    ]
    return Survey(figures, curvature, edges[:, worst[0]])


def _counts(graph: Graph, is_directed: bool) -> Record:
    return {
        "graphs": len(graph.graphs),
        "nodes": graph.num_nodes,
        "edges": int(graph.matrix.nnz if is_directed else graph.matrix.nnz // 2),
        "directed": bool(is_directed),
        "components": len(graph.components),
        "isolated_nodes": int((graph.components.sizes == 1).sum()),
    }


def _diameter(graph: Graph, layers: int, searches: int) -> Record:
    values, errors = (part[graph.graphs.sizes > 0] for part in diameters(graph, searches))
    undecided = float(((values <= layers) & (values + errors > layers)).mean())
    return {
        "mean": float(values.mean()),
        "max": int(values.max()),
        "error": int(errors.max()),
        "share_beyond_layers": float((values > layers).mean()),
    } | ({"share_undecided": undecided} if undecided else {})


def _by_hop(graph: Graph, sample: Sample, hops: int, diameter: Record, bar: tqdm) -> Record:
    """Follows GCN's propagation back from the drawn nodes, which also tells the distances."""
    backwards, rounds = propagation_matrix(graph).T.tocsr(), sample.rounds()
    reach, logs = Reach(sample, hops), HopMeans(sample)
    for targets in rounds:
        signal, distances = np.zeros(graph.num_nodes), np.full(graph.num_nodes, np.inf)
        signal[targets], distances[targets] = 1, 0
        on_arrival = np.zeros(graph.num_nodes)
        for hop in range(1, hops + 1):
            signal = backwards @ signal
            if len(arrived := np.flatnonzero((signal > 0) & (distances > hop))) == 0:
                break
            distances[arrived], on_arrival[arrived] = hop, np.log(signal[arrived])
        reach.add(targets, distances)
        logs.add(targets, distances, on_arrival)
        bar.update(1 / (len(rounds) + 1))
    return _reach(graph, *reach.result(), diameter) | {"source_share": _geometric(*logs.result())}


def _reach(graph: Graph, reach: Floats, errors: Floats, diameter: Record) -> Record:
    """Means over the graphs that have a pair of nodes."""
    graphs, components = graph.graphs, graph.strong_components
    if len(components) == len(graph.components):  # From the diameter on, each is heard whole.
        whole = graphs.sum(components.sizes[components.group_of]) / graphs.sizes.clip(1)
        certain = slice(diameter["max"] + diameter["error"], None)
        reach[:, certain], errors[:, certain] = whole[:, None], 0
    has_pairs = graphs.sizes > 1
    reach, errors, sizes = reach[has_pairs], errors[has_pairs], graphs.sizes[has_pairs, None]
    return {
        "receptive_field": _over_graphs(reach, errors),
        "under_reaching": _over_graphs((sizes - reach) / (sizes - 1), errors / (sizes - 1)),
    }


def _over_graphs(values: Floats, errors: Floats) -> Record:
    error = np.linalg.norm(errors, axis=0) / len(errors)
    return {"value": values.mean(0).tolist(), "error": error.tolist()}


def _geometric(logs: Floats, errors: Floats) -> Record:
    """Ends before the first distance that too few of the drawn nodes met."""
    is_known = np.logical_and.accumulate(errors < np.inf)
    values, factors = np.exp(logs[is_known]), np.expm1(errors[is_known].clip(0, 100))
    return {"value": values.tolist(), "error": (values * factors).tolist()}


def _spectral_gap(graph: Graph) -> Record:
    """The gaps of the graphs' largest components. A disconnected graph's own is always 0."""
    components, owners = graph.components, graph.graph_of_components()
    largest = Partition(owners, len(graph.graphs)).argmax(components.sizes.astype(float))
    values, errors = gaps(graph, np.isin(np.arange(len(components)), largest))
    return {
        "median": float(np.median(values[values > 0])),
        "min": float(values[values > 0].min()),
        "error": float(errors.max()),
    }


def _resistance(graph: Graph, random: np.random.Generator) -> Record:
    """Means over the pairs that a path joins."""
    components, (totals, errors) = graph.components, total_resistances(graph, random)
    pairs = (components.sizes * (components.sizes - 1) // 2).sum()
    volumes = components.sum(degrees(graph.matrix))
    factors = {"effective_resistance": np.ones_like(volumes), "commute_time": volumes}
    return {
        name: {
            "value": float((totals * factor).sum() / pairs),
            "error": float(np.linalg.norm(errors * factor) / pairs),
        }
        for name, factor in factors.items()
    }


def _affordable_edges(graph: Graph, random: np.random.Generator) -> Integers:
    edges = edges_once(graph.matrix)
    count = int(_CURVATURE_WORK / max(work_of(graph.matrix, edges).mean(), 1))
    if count >= edges.shape[1]:
        return edges
    return edges[:, np.sort(random.choice(edges.shape[1], count, replace=False))]


def _curvature(measured: Floats, edges: int) -> Record:
    def mean(sample: Floats | Flags) -> Record:
        error = half_interval(sample.var(), len(sample), edges, unseen=1)
        return {"value": float(sample.mean()), "error": float(error)}

    least = float(measured.min())
    return {
        "measured_edges": len(measured),
        "min": least,
        "min_error": least + 2 if len(measured) < edges else 0.0,  # No curvature is below −2.
        "mean": mean(measured),
        "negative_share": mean(measured < 0),
    }
