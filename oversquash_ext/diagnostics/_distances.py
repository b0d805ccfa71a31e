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
    """Counts the nodes that a node hears within each number of hops, itself included.

    A large graph is searched from a sample of its nodes. Those that may hear far more than the
    others, and those that hear nobody, are drawn apart, so a hub is not missed. A sample without
    any spread still gets an error, for rare nodes that it may lack.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        hops: the greatest number of hops.
        batch: [N], the graph of each node. Without it there is one graph.
        samples: a graph of more nodes is searched from about this many.
        seed: decides that sample.
        symmetrize: read every edge as going both ways.

    Returns:
        [graphs, hops + 1], the mean over each graph's nodes. `error` is half a 95% interval.

    Examples:
        >>> path = torch.tensor([[0, 1, 2], [1, 2, 3]])
        >>> ox.diagnostics.receptive_field(path, 4, hops=2).value.tolist()
        [[1.0, 1.75, 2.25]]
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
    """Measures the share of ordered pairs of distinct nodes that `depth` layers cannot join.

    A pair in two components is beyond every depth. A graph without a pair gets 0.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        depth: the most hops that a message may take.
        batch: [N], the graph of each node. Without it there is one graph.
        samples: a graph of more nodes is searched from about this many, as in `receptive_field`.
        seed: decides that sample.
        symmetrize: read every edge as going both ways.

    Returns:
        [graphs]. `error` is half a 95% interval.

    Examples:
        >>> inwards = torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]])  # Only the hub hears anyone.
        >>> ox.diagnostics.under_reaching(inwards, 5, depth=2).value.item()
        0.8
        >>> ox.diagnostics.under_reaching(inwards, 5, depth=2, symmetrize=True).value.item()
        0.0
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
    """Finds the most hops from one node to another that a path leads to; 0 without edges.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        batch: [N], the graph of each node. Without it there is one graph.
        samples: the most searches in each component. The result is exact up to this many nodes,
            and usually far beyond.
        symmetrize: read every edge as going both ways.

    Returns:
        [graphs]. The diameter is certain to lie between `value` and `value + error`.

    Examples:
        >>> edge_index = torch.tensor([[0, 1, 3], [1, 2, 4]])
        >>> batch = torch.tensor([0, 0, 0, 1, 1])
        >>> ox.diagnostics.diameter(edge_index, 5, batch=batch).value.tolist()
        [2.0, 1.0]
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
