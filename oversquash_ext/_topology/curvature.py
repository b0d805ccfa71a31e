"""Balanced Forman curvature (Topping et al., ICLR 2022)."""

from typing import Any

import numpy as np
from scipy import sparse

from oversquash_ext._topology.matrix import degrees
from oversquash_ext._topology.partition import BLOCK_ENTRIES, Floats, Integers, Matrix


def from_counts(first: Any, second: Any, triangles: Any, corners: Any, busiest: Any) -> Floats:
    """Takes the degrees of an edge's ends, and what lies on it.

    `corners` counts the ends' neighbours on a 4-cycle without a diagonal, and `busiest` is the
    most such cycles through one of them.
    """
    low, high = np.minimum(first, second), np.maximum(first, second)
    cycles = (2 / high + 1 / low) * triangles + corners / (np.maximum(busiest, 1) * high)
    # Rounding makes a flat edge exactly 0, and lets equal curvatures tie.
    return np.where(low > 1, 2 / low + 2 / high - 2 + cycles, 0).round(14) + 0.0


def work_of(matrix: Matrix, edges: Integers) -> Floats:
    """The entries that the curvature of each edge has to read, at most."""
    counts = degrees(matrix)
    return (matrix @ counts)[edges].sum(0) * (counts[edges].min(0) > 1)


def curvatures(matrix: Matrix, edges: Integers) -> Floats:
    """Returns the curvature of `edges`, [2, E], each of which is an edge of `matrix`."""
    result, work = np.zeros(edges.shape[1]), work_of(matrix, edges)
    inner = np.flatnonzero(work)
    # Starting from the end with fewer nodes two hops away spares most of a hub's surroundings.
    reach = (matrix @ degrees(matrix))[edges]
    edges = np.where(reach[0] <= reach[1], edges, edges[::-1])
    cuts = np.flatnonzero(np.diff(work[inner].cumsum() // (2 * BLOCK_ENTRIES))) + 1
    for part in np.split(inner, cuts) if len(inner) else ():
        result[part] = _block_curvatures(matrix, *edges[:, part])
    return result


def _block_curvatures(matrix: Matrix, near: Integers, far: Integers) -> Floats:
    def marks(nodes: Integers) -> Matrix:
        rows = np.arange(len(nodes) + 1)
        return sparse.csr_array((np.ones(len(nodes)), nodes, rows), near_rows.shape)

    near_rows, far_rows = matrix[near], matrix[far]
    common = near_rows * far_rows
    only_near, only_far = near_rows - common - marks(far), far_rows - common - marks(near)
    far_corners = (only_near @ matrix) * only_far
    near_corners = (far_corners.sign() @ matrix) * only_near
    corners = near_corners + far_corners
    busiest = corners.max(axis=1).toarray().ravel()
    ends = degrees(near_rows), degrees(far_rows)
    return from_counts(*ends, degrees(common), degrees(corners), busiest)
