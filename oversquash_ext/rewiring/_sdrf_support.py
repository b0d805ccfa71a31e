"""SDRF's choice of a pair that closes a triangle or a 4-cycle over one edge."""

import numpy as np

from oversquash_ext._topology.curvature import from_counts
from oversquash_ext._topology.matrix import neighbours
from oversquash_ext._topology.partition import Floats, Integers, Matrix

MAX_CANDIDATES = 2**24


def draw_support(matrix: Matrix, i: int, j: int, tau: float, chance: float) -> tuple[int, int]:
    near_i, near_j = set(neighbours(matrix, i).tolist()), set(neighbours(matrix, j).tolist())
    rows = np.array([*sorted(near_i - near_j - {j}), i])
    columns = np.array([*sorted(near_j - near_i - {i}), j])
    if len(rows) * len(columns) > MAX_CANDIDATES:
        raise ValueError(
            f"the edge between nodes {i} and {j} has {len(rows) * len(columns):,} candidate pairs, "
            f"and the limit is {MAX_CANDIDATES:,}. Use fosr or expander on graphs with such hubs."
        )
    links = _links(matrix, rows[:-1], columns[:-1])
    outcomes = _curvature_after(links, len(near_i), len(near_j), len(near_i & near_j)).ravel()
    open_pairs = np.flatnonzero(outcomes > -np.inf)
    with np.errstate(over="ignore"):
        running = np.exp(tau * (outcomes[open_pairs] - outcomes.max())).cumsum()
    drawn = open_pairs[running.searchsorted(chance * running[-1], side="right")]
    return rows[drawn // len(columns)], columns[drawn % len(columns)]


def _links(matrix: Matrix, rows: Integers, columns: Integers) -> Integers:
    """A dense block of the matrix. SciPy's indexing would take time in the size of the batch."""
    links = np.zeros((len(rows), len(columns)), np.int64)
    for row, node in zip(links, rows, strict=True):
        others = neighbours(matrix, node)
        row[:] = others[others.searchsorted(columns).clip(max=len(others) - 1)] == columns
    return links


def _curvature_after(links: Integers, degree_i: int, degree_j: int, triangles: int) -> Floats:
    """The curvature of (i, j) with each pair added, or minus infinity where it is an edge already.

    `links` joins the neighbours of i alone to those of j alone. The result has one more row, for
    i, and one more column, for j.
    """
    rows, columns = links.sum(1)[:, None], links.sum(0)
    corners = np.count_nonzero(rows) + np.count_nonzero(columns) + (rows == 0) + (columns == 0)
    busiest = np.maximum(
        np.maximum(rows, columns) + 1, max(rows.max(initial=0), columns.max(initial=0))
    )
    result = np.full((len(rows) + 1, len(columns) + 1), -np.inf)
    result[:-1, :-1] = np.where(
        links, -np.inf, from_counts(degree_i, degree_j, triangles, corners, busiest)
    )
    result[-1, :-1] = from_counts(
        degree_i + 1, degree_j, triangles + 1, *_without_each_column(links)
    )
    result[:-1, -1] = from_counts(
        degree_i, degree_j + 1, triangles + 1, *_without_each_column(links.T)
    )
    return result


def _without_each_column(links: Integers) -> tuple[Integers, Integers]:
    """The corners and the busiest one, once a column's node neighbours both ends."""
    rows, columns = links.sum(1)[:, None] - links, links.sum(0)
    corners = (rows > 0).sum(0) + np.count_nonzero(columns) - (columns > 0)
    second, first = np.sort(np.append(columns, [0, 0]))[-2:]
    return corners, np.maximum(rows.max(0, initial=0), np.where(columns == first, second, first))
