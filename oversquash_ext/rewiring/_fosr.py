import numpy as np
from scipy import sparse
from torch import Tensor

from oversquash_ext._topology.graph import Graph, count_of, seed_of
from oversquash_ext._topology.matrix import (
    both_ways,
    degrees,
    neighbours,
    normalised,
    undirected_matrix,
)
from oversquash_ext._topology.partition import Floats, Integers, Matrix, Partition
from oversquash_ext.rewiring._rewired import Change, Original, Rewired, as_edges


def fosr(
    edge_index: Tensor,
    num_nodes: int,
    num_edges: int = 10,
    *,
    power_steps: int = 50,
    batch: Tensor | None = None,
    edge_type: Tensor | None = None,
    num_types: int | None = None,
    seed: int = 0,
    symmetrize: bool = False,
) -> Rewired:
    """Widens the spectral gap by first-order spectral rewiring (Karhadkar et al., ICLR 2023).

    Each new edge is the missing pair with the least xᵤ xᵥ / √((1 + dᵤ)(1 + dᵥ)), where x estimates
    the second eigenvector of the normalised adjacency matrix. Unlike the paper's, the power
    iteration is shifted, so that a bipartite graph does not lead it to the eigenvalue −1.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        num_edges: undirected edges to add to each graph, unless it becomes complete first.
        power_steps: of the iteration before each edge. Raise it on graphs with a very small gap.
        batch: [N], the graph of each node.
        edge_type: [E], the relation of each given edge; 0 by default.
        num_types: the number of given relations, which becomes the relation of the new edges. By
            default it is the largest `edge_type` plus one.
        seed: decides where the iteration starts.
        symmetrize: choose the new edges as if every given edge went both ways. The given edges
            stay as they are. Without it, a one-way edge is refused.

    Returns:
        The given edges, and then each new one in both directions.

    Examples:
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> ox.rewiring.fosr(path, 3, num_edges=1).edge_index.shape
        torch.Size([2, 6])
    """
    original = Original(edge_index, num_nodes, batch, edge_type, num_types, symmetrize)
    return original.after(fosr_change(original.graph, num_edges, power_steps, seed))


def fosr_change(graph: Graph, num_edges: int, power_steps: int, seed: int) -> Change:
    graph.check_undirected("FoSR")
    num_edges = count_of(num_edges, "num_edges")
    power_steps = count_of(power_steps, "power_steps", 1)
    matrix, graphs, added = graph.matrix, graph.graphs, []
    start = np.random.default_rng(seed_of(seed)).normal(size=graph.num_nodes)[graphs.position]
    x = np.zeros_like(start)
    for _ in range(num_edges):
        counts = degrees(matrix)
        incomplete = np.flatnonzero(graphs.sum(counts) < graphs.sizes * (graphs.sizes - 1)).tolist()
        if len(incomplete) == 0:
            break
        # A new edge can promote a mode that x has lost, so a little of every mode is put back.
        x = _second_eigenvector(matrix, graphs, x + 1e-3 * start, power_steps)
        scores = x / np.sqrt(1 + counts)
        new = [_least_product(matrix, graphs, graphs.nodes_in(one), scores) for one in incomplete]
        matrix = matrix + undirected_matrix(as_edges(new), graph.num_nodes)
        added += new
    return Change(both_ways(as_edges(added)))


def _second_eigenvector(matrix: Matrix, graphs: Partition, x: Floats, steps: int) -> Floats:
    def unit(vector: Floats) -> Floats:
        lengths = np.sqrt(graphs.sum(vector**2))
        return vector / np.where(lengths > 0, lengths, 1)[graphs.group_of]

    # Without the shift, a bipartite graph would lead to the eigenvalue −1. An isolated node is a
    # component like any other, with the eigenvalue 1.
    counts = degrees(matrix)
    shifted = normalised(matrix) + sparse.diags_array(1.0 + (counts == 0))
    first = unit(np.sqrt(np.maximum(counts, 1)))
    for _ in range(steps):
        x = shifted @ x
        x = unit(x - first * graphs.sum(first * x)[graphs.group_of])
    return x


def _least_product(
    matrix: Matrix, graphs: Partition, nodes: Integers, scores: Floats
) -> tuple[int, int]:
    """Tries the most promising nodes first, and rarely needs a second."""
    own = scores[nodes]
    bounds = np.minimum(own * own.max(), own * own.min())
    least, best = np.inf, (0, 0)
    for place in bounds.argsort(kind="stable"):
        if bounds[place] >= least:
            break
        products = own[place] * own
        products[place] = products[graphs.position[neighbours(matrix, nodes[place])]] = np.inf
        if products[other := products.argmin()] < least:
            least, best = products[other], (nodes[place], nodes[other])
    return best
