import numpy as np
from torch import Tensor

from oversquash_ext._topology.graph import Graph
from oversquash_ext._topology.partition import Flags, Floats
from oversquash_ext._topology.spectrum import lowest_modes
from oversquash_ext.diagnostics._estimate import Estimate

_TOLERANCE = 1e-3


def spectral_gap(
    edge_index: Tensor, num_nodes: int, *, batch: Tensor | None = None, symmetrize: bool = False
) -> Estimate:
    """Finds the second eigenvalue of the normalised Laplacian. A small one means a thin cut.

    It is 0 for a graph that is disconnected, if only by an isolated node, or has under two nodes.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        batch: [N], the graph of each node. Without it there is one graph.
        symmetrize: read every edge as going both ways. Without it, a one-way edge is refused.

    Returns:
        [graphs], exact up to 1,000 nodes. Above that, `value` is an upper bound, and an eigenvalue
            lies within `error` of it. The iteration aims for a thousandth of `value`.

    Examples:
        >>> path = torch.tensor([[0, 1, 2], [1, 2, 3]])
        >>> ox.diagnostics.spectral_gap(path, 4, symmetrize=True).value
        tensor([0.5000], dtype=torch.float64)
    """
    graph = Graph(edge_index, num_nodes, batch, symmetrize)
    graph.check_undirected("The spectral gap")
    is_whole = graph.components.sizes == graph.graphs.sizes[graph.graph_of_components()]
    return Estimate(*map(graph.tensor, gaps(graph, is_whole)))


def gaps(graph: Graph, wanted: Flags) -> tuple[Floats, Floats]:
    """Returns the gap and its error for the one wanted component of each graph."""
    values, errors = np.zeros((2, len(graph.graphs)))
    for modes in lowest_modes(graph, wanted, 1, _TOLERANCE, with_vectors=False):
        owners = graph.graphs.group_of[modes.nodes[:, 0]]
        values[owners], errors[owners] = modes.values[:, 0], modes.residuals[:, 0]
    return values, errors
