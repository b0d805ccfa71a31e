"""Encodings that tell global attention where a node lies. SciPy loads at the first call.

Both leave out self loops and repeated edges, and treat each connected component on its own. So a
batch needs no `batch`.
"""

import torch
from torch import Tensor


def random_walk_encoding(
    edge_index: Tensor, num_nodes: int, steps: int, *, symmetrize: bool = False
) -> Tensor:
    """[N, steps]: the chance that a random walk is back at its start after 1, 2, ... steps.

    The walk goes from source to target, or either way with `symmetrize`. A node on no cycle gets
    zeros. The time is steps × nodes × edges for each component.
    """
    from oversquash_ext._topology.encodings import return_probabilities
    from oversquash_ext._topology.graph import Graph

    graph = Graph(edge_index, num_nodes, symmetrize=symmetrize)
    values = return_probabilities(graph, steps)
    return torch.as_tensor(values, dtype=torch.get_default_dtype(), device=graph.device)


def laplacian_encoding(
    edge_index: Tensor, num_nodes: int, k: int, *, symmetrize: bool = False
) -> Tensor:
    """[N, k]: the lowest eigenvectors of the normalised Laplacian, after that of eigenvalue 0.

    Each has unit length within a component, and its largest entry is positive. A component of n
    nodes has n − 1 of them, and zeros fill the other columns. An edge without its reverse is a
    `ValueError`, unless `symmetrize` reads every edge as going both ways.
    """
    from oversquash_ext._topology.encodings import eigenvectors
    from oversquash_ext._topology.graph import Graph

    graph = Graph(edge_index, num_nodes, symmetrize=symmetrize)
    values = eigenvectors(graph, k)
    return torch.as_tensor(values, dtype=torch.get_default_dtype(), device=graph.device)
