"""What follows from shortest paths. Each search starts in all graphs of the batch at once."""

import numpy as np
from torch import Tensor

from oversquash_ext._topology.graph import Graph, count_of, seed_of
from oversquash_ext._topology.matrix import degrees
from oversquash_ext._topology.partition import Floats
from oversquash_ext.diagnostics._estimate import Estimate, half_interval

SEARCHES = 1000
MAX_ENTRIES = 2**27


def receptive_field(
    edge_index: Tensor,
    num_nodes: int,
    hops: int,
    *,
    batch: Tensor | None = None,
    samples: int = SEARCHES,
    seed: int = 0,
) -> Estimate:
    """[graphs, hops + 1]: the mean count of nodes within 0, 1, ... hops of a node, itself too.

    A graph of more than `samples` nodes is searched from that many random ones, and `error` is
    then half a 95% interval. Without `batch` there is one graph. A graph without nodes gets 0.
    """
    graph = Graph(edge_index, num_nodes, batch)
    return Estimate(*map(graph.tensor, mean_reach(graph, count_of(hops, "hops"), samples, seed)))


def under_reaching(
    edge_index: Tensor,
    num_nodes: int,
    depth: int,
    *,
    batch: Tensor | None = None,
    samples: int = SEARCHES,
    seed: int = 0,
) -> Estimate:
    """[graphs]: the share of pairs of distinct nodes that are more than `depth` hops apart.

    A pair without a path counts as too far, and a graph without a pair gets 0. Sampling and
    `error` are as in `receptive_field`.
    """
    graph = Graph(edge_index, num_nodes, batch)
    depth, sizes = count_of(depth, "depth"), graph.graphs.sizes
    reach, error = mean_reach(graph, depth, samples, seed, every_hop=False)
    others = np.maximum(sizes - 1, 1)
    return Estimate(
        graph.tensor((sizes - reach[:, 0]) / others), graph.tensor(error[:, 0] / others)
    )


def diameter(
    edge_index: Tensor, num_nodes: int, *, batch: Tensor | None = None, samples: int = SEARCHES
) -> Estimate:
    """[graphs]: the most hops between two nodes that a path joins; 0 without edges.

    After `samples` searches in each component, the diameter is certain to lie between `value` and
    `value + error`. It is exact up to `samples` nodes, and usually far beyond.
    """
    graph = Graph(edge_index, num_nodes, batch)
    return Estimate(*map(graph.tensor, diameters(graph, samples)))


def mean_reach(
    graph: Graph, hops: int, samples: int, seed: int, every_hop: bool = True
) -> tuple[Floats, Floats]:
    graphs, samples = graph.graphs, count_of(samples, "samples", 2)
    first = 0 if every_hop else hops
    shape = len(graphs), hops + 1 - first
    if shape[0] * shape[1] > MAX_ENTRIES:
        raise ValueError(f"graphs × hops must be at most {MAX_ENTRIES:,}, not {shape[0]} × {hops}")
    sums, squares = np.zeros(shape), np.zeros(shape)
    for sources in graphs.draws(samples, seed_of(seed)):
        distances = graph.hops_to(sources, hops)
        near = np.flatnonzero(distances <= hops)
        cells = graphs.group_of[near] * shape[1] + (distances[near].astype(int) - first).clip(0)
        reached = np.bincount(cells, minlength=sums.size).reshape(shape).cumsum(1, dtype=float)
        sums += reached
        squares += reached**2
    sizes = graphs.sizes[:, None]
    drawn = sizes.clip(1, samples)
    means = sums / drawn
    return means, half_interval(squares / drawn - means**2, drawn, sizes)


def diameters(graph: Graph, samples: int) -> tuple[Floats, Floats]:
    """Bounds each node's eccentricity by the triangle inequality (Takes & Kosters, 2011)."""
    components = graph.components
    own = components.group_of
    low, high = np.zeros(graph.num_nodes), components.sizes[own].astype(np.float64) - 1
    longest, is_new = np.zeros(graph.num_nodes), np.ones(graph.num_nodes, bool)
    tie_break = degrees(graph.matrix) / (graph.num_nodes + 1)
    for number in range(count_of(samples, "samples", 1)):
        is_open = high > longest
        # Nodes on the rim raise the lower bound, and central ones bring the upper bounds down.
        if number % 2:
            promise = np.where(is_open, high, -np.inf)
        else:
            promise = np.where(is_new & (components.sum(is_open) > 0)[own], -low, -np.inf)
        if len(sources := components.argmax(promise + tie_break)) == 0:
            break
        distances, is_new[sources] = graph.hops_from(sources), False
        searched = np.flatnonzero(distances < np.inf)
        away, farthest = distances[searched], components.max(distances)[own[searched]]
        low[searched] = np.maximum(low[searched], np.maximum(away, farthest - away))
        high[searched] = np.minimum(high[searched], farthest + away)
        longest[searched] = np.maximum(longest[searched], farthest)
    found = graph.graphs.max(longest).clip(0)
    return found, (graph.graphs.max(high) - found).clip(0)
