"""Encodings that tell global attention where a node lies. SciPy loads at the first call.

Both read the graph as undirected, without self loops or repeated edges, and treat each connected
component on its own. So a batch needs no `batch`.
"""

import torch
from torch import Tensor


def random_walk_encoding(edge_index: Tensor, num_nodes: int, steps: int) -> Tensor:
    """[N, steps]: the chance that a random walk is back at its start after 1, 2, ... steps.

    An isolated node gets zeros. The time is steps × nodes × edges for each component.
    """
    from oversquash_ext._topology import encodings, undirected

    graph = undirected.Undirected(edge_index, num_nodes)
    values = encodings.return_probabilities(graph, steps)
    return torch.as_tensor(values, dtype=torch.get_default_dtype(), device=graph.device)


def laplacian_encoding(edge_index: Tensor, num_nodes: int, k: int) -> Tensor:
    """[N, k]: the lowest eigenvectors of the normalised Laplacian, after that of eigenvalue 0.

    Each has unit length within a component, and its largest entry is positive. A component of n
    nodes has n − 1 of them, and zeros fill the other columns.
    """
    from oversquash_ext._topology import encodings, undirected

    graph = undirected.Undirected(edge_index, num_nodes)
    values = encodings.eigenvectors(graph, k)
    return torch.as_tensor(values, dtype=torch.get_default_dtype(), device=graph.device)
