"""Solves L x = b on one large connected graph.

A sparse LU fills in on expanders, and plain conjugate gradients crawl on paths and meshes. So
SciPy's conjugate gradients get an approximate Cholesky factor (Kyng & Sachdeva, 2016), in which
eliminating a node leaves a random tree among its neighbours in place of a clique.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from oversquash_ext._topology.matrix import among, degrees
from oversquash_ext._topology.partition import Floats, Integers, Matrix

# Where all degrees are higher, the diameter is small, and the diagonal alone serves well.
_MAX_ELIMINATED_DEGREE = 48
_MAX_ITERATIONS = 20_000


class Laplacian:
    def __init__(self, adjacency: Matrix) -> None:
        self.matrix = (sparse.diags_array(degrees(adjacency).astype(float)) - adjacency).tocsr()
        self._order, bounds, pivots, factor = _eliminate(adjacency)
        self._places = self._order.argsort()
        # The last node to go has no neighbour left. It is the ground.
        self._inverse_pivots = np.divide(1, pivots, np.zeros_like(pivots), where=pivots > 0)
        rounds, transposed = list(map(slice, bounds, bounds[1:])), factor.T.tocsr()
        self._forward = [(rows, transposed[rows]) for rows in rounds[1:]]
        self._backward = [(rows, factor[rows]) for rows in reversed(rounds[:-1])]

    def solve_roughly(self, currents: Floats) -> Floats:
        x = currents.reshape(len(currents), -1)[self._order]
        for rows, earlier in self._forward:
            x[rows] += earlier @ x
        x *= self._inverse_pivots[:, None]
        for rows, later in self._backward:
            x[rows] += later @ x
        return _centred(x[self._places])

    def solve(self, currents: Floats, tolerance: float) -> Floats:
        """Returns the potentials for `currents`, [n, k], whose columns each sum to zero."""
        shape, square = currents.shape, (currents.size, currents.size)
        # Centring keeps rounding errors out of the null space, where they would never shrink.
        product = LinearOperator(
            square, lambda x: _centred(self.matrix @ x.reshape(shape)).ravel(), dtype=float
        )
        rough = LinearOperator(
            square, lambda x: self.solve_roughly(x.reshape(shape)).ravel(), dtype=float
        )
        x, failed = cg(product, currents.ravel(), rtol=tolerance, maxiter=_MAX_ITERATIONS, M=rough)
        if failed:
            raise RuntimeError(f"the Laplacian solver did not converge in {failed:,} iterations")
        return x.reshape(shape)


def _centred(x: Floats) -> Floats:
    x -= x.mean(0)
    return x


def _eliminate(weights: Matrix) -> tuple[Integers, list[int], Floats, Matrix]:
    """The nodes in order, where each round starts, the pivots, and the upper factor."""
    random, size = np.random.default_rng(0), weights.shape[0]
    alive, order, pivots, factor = np.arange(size), [], [], []
    while len(alive) > 1 and len(chosen := _apart_and_light(weights, random)):
        rows = weights[chosen]
        totals = rows.sum(1)
        shares = rows.data / totals.repeat(degrees(rows))
        factor.append(
            sparse.csr_array((shares, alive[rows.indices], rows.indptr), (len(chosen), size))
        )
        order.append(alive[chosen])
        pivots.append(totals)
        rest = np.delete(np.arange(len(alive)), chosen)
        weights, alive = among(weights + _random_trees(rows, shares, random), rest), alive[rest]
    order.append(alive)
    pivots.append(weights.sum(1))
    factor.append(sparse.csr_array((len(alive), size)))
    nodes, bounds = np.concatenate(order), np.cumsum([0, *map(len, order)]).tolist()
    return nodes, bounds, np.concatenate(pivots), sparse.vstack(factor, format="csr")[:, nodes]


def _apart_and_light(weights: Matrix, random: np.random.Generator) -> Integers:
    """Nodes of a lower degree than all their neighbours, so that they can go at once."""
    counts = degrees(weights)
    # The factor lets near ties fall at random, or a mesh would only be peeled from its rim.
    keys = counts * random.uniform(1, 2, len(counts))
    keys[counts > _MAX_ELIMINATED_DEGREE] = np.inf
    return np.flatnonzero(keys < np.minimum.reduceat(keys[weights.indices], weights.indptr[:-1]))


def _random_trees(rows: Matrix, shares: Floats, random: np.random.Generator) -> Matrix:
    """Joins each neighbour to a heavier one. In expectation, that is the exact clique."""
    row_of = np.arange(rows.shape[0]).repeat(degrees(rows))
    by_weight = np.lexsort((shares, row_of))
    nodes, weights, running = rows.indices[by_weight], rows.data[by_weight], shares[by_weight]
    running, last = running.cumsum(), rows.indptr[1:][row_of] - 1
    light = np.flatnonzero(np.arange(len(last)) < last)
    heavier = running[last[light]] - running[light]
    drawn = running.searchsorted(running[light] + heavier * random.random(len(light)))
    ends = nodes[light], nodes[drawn.clip(light + 1, last[light])]
    one_way = sparse.csr_array((weights[light] * heavier, ends), (rows.shape[1],) * 2)
    return one_way + one_way.T
