import numpy as np
from torch import Tensor

from oversquash_ext._topology.curvature import curvatures
from oversquash_ext._topology.graph import Graph
from oversquash_ext._topology.matrix import are_joined, distinct_pairs


def balanced_forman_curvature(
    edge_index: Tensor, num_nodes: int, *, edges: Tensor | None = None, symmetrize: bool = False
) -> Tensor:
    """Measures the exact curvature of each edge, as defined by Topping et al. (ICLR 2022).

    It tends to −2 on a bridge between hubs, is 0 on a grid, and is above 1 in a clique. An edge
    to a leaf, and a self loop, get 0.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        edges: [2, P], the edges to measure in place of all. Each costs the sum of its ends'
            neighbours' degrees, so measure a sample of a large dense graph.
        symmetrize: read every edge as going both ways. Without it, a one-way edge is refused.

    Returns:
        [E], or [P] with `edges`.

    Examples:
        >>> triangle = torch.tensor([[0, 1, 2], [1, 2, 0]])
        >>> ox.diagnostics.balanced_forman_curvature(triangle, 3, symmetrize=True).tolist()
        [1.5, 1.5, 1.5]
    """
    graph = Graph(edge_index, num_nodes, symmetrize=symmetrize)
    graph.check_undirected("Curvature")
    asked = graph.listed if edges is None else graph.node_pairs(edges, "edges")
    is_proper = asked[0] != asked[1]
    if len(missing := np.flatnonzero(is_proper & ~are_joined(graph.matrix, asked))):
        raise ValueError(f"edges holds {asked[:, missing[0]].tolist()}, which is not an edge")
    distinct, places = distinct_pairs(asked[:, is_proper], graph.num_nodes)
    result = np.zeros(asked.shape[1])
    result[is_proper] = curvatures(graph.matrix, distinct)[places]
    return graph.tensor(result)
