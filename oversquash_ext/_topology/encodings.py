"""The work behind the encodings of `oversquash_ext.nn`."""

import warnings

import numpy as np
from scipy import sparse

from oversquash_ext._topology.graph import Graph, count_of
from oversquash_ext._topology.matrix import among, degrees, normalised
from oversquash_ext._topology.partition import BLOCK_ENTRIES, Floats
from oversquash_ext._topology.spectrum import MAX_MODES, lowest_modes

MAX_WALK_WORK = 10**12
_TOLERANCE = 1e-5


def return_probabilities(graph: Graph, steps: int) -> Floats:
    """Walks from the k-th node of all components of one size at once."""
    components, steps = graph.strong_components, count_of(steps, "steps", 1)
    work = steps * components.sizes @ components.sum(degrees(graph.matrix))
    if work > MAX_WALK_WORK:
        raise ValueError(
            f"steps × nodes × directed edges is {work:.1e}, summed over the components, and the "
            f"limit is {MAX_WALK_WORK:.0e}. Use laplacian_encoding on graphs of this size."
        )
    result = np.zeros((graph.num_nodes, steps))
    if graph.is_directed:
        moves = sparse.diags_array(1 / degrees(graph.matrix).clip(1)) @ graph.matrix
    else:  # This is similar to D⁻¹A and symmetric, so half a walk times itself gives the whole.
        moves = normalised(graph.matrix)
    for nodes in components.stacks(components.sizes > 1):
        (count, size), walk = nodes.shape, among(moves, nodes)
        # A walk that leaves its component never returns, and must not meet the next one's.
        entries = walk.tocoo()
        walk.data[entries.row // size != entries.col // size] = 0
        width = max(BLOCK_ENTRIES // nodes.size, 1)
        for first in range(0, size, width):
            starts = nodes[:, first : first + width]
            behind = ahead = np.tile(np.eye(size, starts.shape[1], -first), (count, 1, 1))
            for step in range(steps):
                if not graph.is_directed:
                    behind = ahead
                if graph.is_directed or step % 2 == 0:
                    ahead = (walk @ ahead.reshape(nodes.size, -1)).reshape(ahead.shape)
                result[starts, step] = np.einsum("bns,bns->bs", ahead, behind)
    return result


def eigenvectors(graph: Graph, k: int) -> Floats:
    graph.check_undirected("laplacian_encoding")
    k = count_of(k, "k", 1)
    if k > MAX_MODES:
        raise ValueError(f"k must be at most {MAX_MODES}, not {k}")
    result = np.zeros((graph.num_nodes, k))
    for modes in lowest_modes(graph, graph.components.sizes > 1, k, _TOLERANCE):
        if (worst := (modes.residuals / modes.values).max()) > 100 * _TOLERANCE:
            warnings.warn(
                f"The eigenvectors of a component of {modes.nodes.size:,} nodes are rough: a "
                f"residual is {worst:.1e} of its eigenvalue.",
                stacklevel=3,
            )
        largest = np.abs(modes.vectors).round(9).argmax(1, keepdims=True)
        signs = np.sign(np.take_along_axis(modes.vectors, largest, 1))
        result[modes.nodes, : signs.shape[2]] = modes.vectors * signs
    return result
