"""What follows from shortest paths. Each search starts in all graphs of the batch at once."""

import numpy as np
from torch import Tensor

from oversquash_ext._topology.graph import Graph, count_of
from oversquash_ext._topology.matrix import degrees
from oversquash_ext._topology.partition import Floats, Matrix
from oversquash_ext.diagnostics._estimate import Estimate
from oversquash_ext.diagnostics._sample import Reach, Sample

SEARCHES = 1000


def receptive_field(
    edge_index: Tensor,
    num_nodes: int,
    hops: int,
    *,
    batch: Tensor | None = None,
    samples: int = SEARCHES,
    seed: int = 0,
    symmetrize: bool = False,
) -> Estimate:
    """[graphs, hops + 1]: the mean count of nodes that a node hears in 0, 1, ... hops, itself too.

    A graph of more than `samples` nodes is searched from about that many random ones, and `error`
    is then half a 95% interval. Without `batch` there is one graph. A graph without nodes gets 0.
    """
    graph, hops = Graph(edge_index, num_nodes, batch, symmetrize), count_of(hops, "hops")
    sample = Sample(graph, hops, samples, seed)
    reach = Reach(sample, hops)
    for targets in sample.rounds():
        reach.add(targets, graph.hops_to(targets, hops))
    return Estimate(*map(graph.tensor, reach.result()))


def under_reaching(
    edge_index: Tensor,
    num_nodes: int,
    depth: int,
    *,
    batch: Tensor | None = None,
    samples: int = SEARCHES,
    seed: int = 0,
    symmetrize: bool = False,
) -> Estimate:
    """[graphs]: the share of ordered pairs of distinct nodes with no path of at most `depth` hops.

    A graph without a pair gets 0. Sampling and `error` are as in `receptive_field`.
    """
    graph = Graph(edge_index, num_nodes, batch, symmetrize)
    depth, sizes = count_of(depth, "depth"), graph.graphs.sizes
    sample = Sample(graph, depth, samples, seed)
    reach = Reach(sample, min(depth, 1))  # All within the depth counts as one hop.
    for targets in sample.rounds():
        hops = graph.hops_to(targets, depth)
        reach.add(targets, np.where(hops < np.inf, np.sign(hops), np.inf))
    heard, error = (part[:, -1] for part in reach.result())
    others = np.maximum(sizes - 1, 1)
    return Estimate(graph.tensor((sizes - heard) / others), graph.tensor(error / others))


def diameter(
    edge_index: Tensor,
    num_nodes: int,
    *,
    batch: Tensor | None = None,
    samples: int = SEARCHES,
    symmetrize: bool = False,
) -> Estimate:
    """[graphs]: the most hops from one node to another that a path leads to; 0 without edges.

    After `samples` searches in each component, the diameter is certain to lie between `value` and
    `value + error`. It is exact up to `samples` nodes, and usually far beyond.
    """
    graph = Graph(edge_index, num_nodes, batch, symmetrize)
    return Estimate(*map(graph.tensor, diameters(graph, samples)))


def diameters(graph: Graph, samples: int) -> tuple[Floats, Floats]:
    """Bounds how far each node reaches by the triangle inequality (Takes & Kosters, 2011)."""
    components = graph.components
    own = components.group_of
    low, high = np.zeros(graph.num_nodes), components.sizes[own].astype(np.float64) - 1
    longest, is_new = np.zeros(graph.num_nodes), np.ones(graph.num_nodes, bool)
    tie_break = degrees(graph.matrix) / (graph.num_nodes + 1)
    for number in range(count_of(samples, "samples", 1)):
        is_open = high > longest
        # Nodes on the rim raise the lower bound, and central ones bring the upper bounds down.
        if number % 2:
            promise = np.where(is_open, high + (low + tie_break) / graph.num_nodes, -np.inf)
        elif graph.is_directed:  # A search from a settled node may not even meet an open one.
            promise = np.where(is_open, tie_break - low, -np.inf)
        else:
            is_useful = is_new & (components.sum(is_open) > 0)[own]
            promise = np.where(is_useful, tie_break - low, -np.inf)
        if len(sources := components.argmax(promise)) == 0:
            break
        onward, is_new[sources] = graph.hops_from(sources), False
        back = graph.hops_to(sources) if graph.is_directed else onward
        farthest = components.max(np.where(onward < np.inf, onward, 0))[own]
        # A node with a path to the source and back reaches just what the source does.
        is_mutual, away = onward + back < np.inf, np.where(back < np.inf, back, 0)
        low = np.maximum(low, np.maximum(away, np.where(is_mutual, farthest - onward, 0)))
        high = np.where(is_mutual, np.minimum(high, farthest + away), high)
        longest = components.max(low)[own]
        if graph.is_directed:
            high = np.minimum(high, _one_more_than_successors(graph.matrix, high))
    found = graph.graphs.max(longest).clip(0)
    return found, (graph.graphs.max(high) - found).clip(0)


def _one_more_than_successors(matrix: Matrix, values: Floats) -> Floats:
    result, has_any = np.zeros(len(values)), degrees(matrix) > 0
    result[has_any] = np.maximum.reduceat(values[matrix.indices], matrix.indptr[:-1][has_any]) + 1
    return result
