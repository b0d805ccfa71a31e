import numpy as np
from scipy import sparse
from torch import Tensor

from oversquash_ext._topology.graph import Graph, count_of
from oversquash_ext._topology.matrix import normalised
from oversquash_ext._topology.partition import BLOCK_ENTRIES, Matrix, Partition


def source_share(
    edge_index: Tensor, num_nodes: int, pairs: Tensor, steps: int, *, symmetrize: bool = False
) -> Tensor:
    """Finds the exact weight of a source in a target after some rounds of GCN's propagation.

    That is an entry of Â^steps, with Â = D^-½ (A + I) D^-½ and the in-degrees in D. The time is
    steps × edges for each distinct source within one component.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        pairs: [2, P], sources above targets.
        steps: the number of rounds.
        symmetrize: read every edge as going both ways.

    Returns:
        [P], with 0 for a pair that is more than `steps` hops apart.

    Examples:
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> ox.diagnostics.source_share(path, 3, torch.tensor([[0], [2]]), steps=2)
        tensor([0.1667], dtype=torch.float64)
    """
    graph = Graph(edge_index, num_nodes, symmetrize=symmetrize)
    sources, targets = graph.node_pairs(pairs, "pairs")
    steps, own = count_of(steps, "steps"), graph.components.group_of
    # Components do not mix, so one column carries a source of each.
    distinct, numbers = np.unique(sources, return_inverse=True)
    columns = Partition(own[distinct], len(graph.components)).position[numbers]
    matrix, shares = propagation_matrix(graph), np.zeros(len(sources))
    count, width = columns.max(initial=-1) + 1, max(BLOCK_ENTRIES // max(graph.num_nodes, 1), 1)
    for first in range(0, count, width):
        now = np.flatnonzero(columns // width == first // width)
        signal = np.zeros((graph.num_nodes, min(width, count - first)))
        signal[sources[now], columns[now] - first] = 1
        for _ in range(steps):
            signal = matrix @ signal
        shares[now] = signal[targets[now], columns[now] - first]
    return graph.tensor(shares * (own[sources] == own[targets]))


def propagation_matrix(graph: Graph) -> Matrix:
    """Â, with a row for each target."""
    return normalised(graph.incoming + sparse.eye_array(graph.num_nodes, format="csr"))
