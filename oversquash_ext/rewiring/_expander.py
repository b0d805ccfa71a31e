import numpy as np
from torch import Tensor

from oversquash_ext._native import MAX_COUNT
from oversquash_ext._topology.graph import Graph, count_of, seed_of
from oversquash_ext._topology.matrix import are_joined, both_ways, edges_once, undirected_matrix
from oversquash_ext.rewiring._rewired import Change, Original, Rewired


def expander(
    edge_index: Tensor,
    num_nodes: int,
    degree: int = 4,
    *,
    batch: Tensor | None = None,
    edge_type: Tensor | None = None,
    num_types: int | None = None,
    seed: int = 0,
    symmetrize: bool = False,
) -> Rewired:
    """Lays a random expander over each graph, which brings its diameter down to O(log n).

    The expander is random cycles through all nodes, as in Exphormer (Shirzad et al., ICML 2023).

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        degree: twice the number of cycles.
        batch: [N], the graph of each node.
        edge_type: [E], the relation of each given edge; 0 by default.
        num_types: the number of given relations, which becomes the relation of the new edges. By
            default it is the largest `edge_type` plus one.
        seed: decides the cycles.
        symmetrize: take every given edge to go both ways, so that none gets its reverse added.

    Returns:
        The given edges, and then each step of the cycles, in the directions that the graph lacks.

    Examples:
        >>> no_edges = torch.zeros(2, 0, dtype=torch.int64)
        >>> ox.rewiring.expander(no_edges, 5, degree=2).edge_index[0].bincount().tolist()
        [2, 2, 2, 2, 2]
    """
    original = Original(edge_index, num_nodes, batch, edge_type, num_types, symmetrize)
    return original.after(expander_change(original.graph, degree, seed))


def expander_change(graph: Graph, degree: int, seed: int) -> Change:
    degree, seed = count_of(degree, "degree", 2), seed_of(seed)
    if degree % 2:
        raise ValueError(f"degree must be even, since each cycle adds 2, not {degree}")
    if degree * max(graph.num_nodes, 1) > MAX_COUNT:
        raise ValueError(f"degree × num_nodes must be at most {MAX_COUNT:,}")
    steps = [np.zeros((2, 0), np.int64)]
    for nodes in graph.graphs.stacks(graph.graphs.sizes > 1):
        size = nodes.shape[1]
        places = np.tile(np.arange(size), (degree // 2, 1))
        cycles = nodes[:, np.random.default_rng([seed, size]).permuted(places, axis=1)]
        steps.append(np.stack([cycles.ravel(), np.roll(cycles, 1, axis=2).ravel()]))
    edges = both_ways(edges_once(undirected_matrix(np.concatenate(steps, axis=1), graph.num_nodes)))
    return Change(edges[:, ~are_joined(graph.matrix, edges)])
