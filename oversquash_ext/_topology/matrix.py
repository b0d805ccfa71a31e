"""Builds and reads the sparse matrix of a graph, which has a row for each source."""

import numpy as np
from scipy import sparse

from oversquash_ext._topology.partition import Flags, Floats, Integers, Matrix


def directed_matrix(edges: Integers, num_nodes: int) -> Matrix:
    first, second = edges[:, edges[0] != edges[1]].astype(np.int32)
    return sparse.csr_array((np.ones(len(first)), (first, second)), (num_nodes, num_nodes)).sign()


def undirected_matrix(edges: Integers, num_nodes: int) -> Matrix:
    one_way = directed_matrix(edges, num_nodes)
    return (one_way + one_way.T).sign()


def edges_once(matrix: Matrix) -> Integers:
    """[2, E], the lower node first."""
    upper = sparse.triu(matrix, format="coo")
    return np.stack([upper.row, upper.col]).astype(np.int64)


def both_ways(edges: Integers) -> Integers:
    return np.concatenate([edges, edges[::-1]], axis=1)


def distinct_pairs(pairs: Integers, num_nodes: int) -> tuple[Integers, Integers]:
    """Each unordered pair once, and where among those each given pair is."""
    keys, places = np.unique(pairs.min(0) * num_nodes + pairs.max(0), return_inverse=True)
    return np.stack(np.divmod(keys, num_nodes)), places


def are_joined(matrix: Matrix, pairs: Integers) -> Flags:
    # Without a pair, SciPy would return a sparse array.
    return matrix[pairs[0], pairs[1]] > 0 if pairs.size else np.zeros(0, bool)


def degrees(matrix: Matrix) -> Integers:
    return np.diff(matrix.indptr).astype(np.int64)


def neighbours(matrix: Matrix, node: int) -> Integers:
    return matrix.indices[matrix.indptr[node] : matrix.indptr[node + 1]]


def normalised(matrix: Matrix) -> Matrix:
    """D^-½ A D^-½, with a row of zeros for an isolated node."""
    scale = sparse.diags_array(np.maximum(degrees(matrix), 1) ** -0.5)
    return (scale @ matrix @ scale).tocsr()


def among(matrix: Matrix, nodes: Integers) -> Matrix:
    return matrix[nodes.ravel()][:, nodes.ravel()]


def dense_stack(matrix: Matrix, nodes: Integers) -> Floats:
    """[B, n, n] for the components whose nodes are [B, n]."""
    (count, size), entries = nodes.shape, among(matrix, nodes).tocoo()
    stack = np.zeros((count * size, size))
    stack[entries.row, entries.col % size] = entries.data
    return stack.reshape(count, size, size)
