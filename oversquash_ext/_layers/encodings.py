"""Encodings that tell global attention where a node lies. SciPy loads at the first call."""

import torch
from torch import Tensor


def random_walk_encoding(
    edge_index: Tensor, num_nodes: int, steps: int, *, symmetrize: bool = False
) -> Tensor:
    """Gives each node the chance that a random walk is back there after 1, 2, ... steps.

    Self loops and repeated edges are left out, and each connected component stands alone, so a
    batch needs no `batch`. The time is steps × nodes × directed edges, summed over the components,
    and that may be at most 10¹².

    Args:
        edge_index: [2, E]. The walk goes from source to target.
        num_nodes: N.
        steps: the length of the longest walk.
        symmetrize: read every edge as going both ways.

    Returns:
        [N, steps] in the default dtype. A node on no cycle gets zeros.

    Examples:
        >>> triangle = torch.tensor([[0, 1, 2], [1, 2, 0]])
        >>> ox.nn.random_walk_encoding(triangle, 3, steps=3, symmetrize=True)[0]
        tensor([0.0000, 0.5000, 0.2500])
    """
    from oversquash_ext._topology.encodings import return_probabilities
    from oversquash_ext._topology.graph import Graph

    graph = Graph(edge_index, num_nodes, symmetrize=symmetrize)
    values = return_probabilities(graph, steps)
    return torch.as_tensor(values, dtype=torch.get_default_dtype(), device=graph.device)


def laplacian_encoding(
    edge_index: Tensor, num_nodes: int, k: int, *, symmetrize: bool = False
) -> Tensor:
    """Gives each node its entries in the lowest eigenvectors of the normalised Laplacian.

    Self loops and repeated edges are left out, and each connected component stands alone, so a
    batch needs no `batch`. An eigenvector's sign is arbitrary: ours has its largest entry positive,
    so flip signs at random in training.

    Args:
        edge_index: [2, E]. An edge without its reverse is a `ValueError`.
        num_nodes: N.
        k: the number of eigenvectors after that of eigenvalue 0, at most 100.
        symmetrize: read every edge as going both ways.

    Returns:
        [N, k] in the default dtype. A column has length 1 within a component. A component of n
        nodes has n − 1 of them, and zeros fill the others.

    Examples:
        >>> path = torch.tensor([[0, 1, 2], [1, 2, 3]])
        >>> ox.nn.laplacian_encoding(path, 4, k=1, symmetrize=True).abs().flatten()
        tensor([0.5774, 0.4082, 0.4082, 0.5774])
    """
    from oversquash_ext._topology.encodings import eigenvectors
    from oversquash_ext._topology.graph import Graph

    graph = Graph(edge_index, num_nodes, symmetrize=symmetrize)
    values = eigenvectors(graph, k)
    return torch.as_tensor(values, dtype=torch.get_default_dtype(), device=graph.device)
