"""The low end of the spectrum of I − D^-½ A D^-½, without the eigenvalue 0."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import lobpcg

from oversquash_ext._topology.graph import Graph
from oversquash_ext._topology.laplacian import Laplacian
from oversquash_ext._topology.matrix import among, degrees, dense_stack, normalised
from oversquash_ext._topology.partition import DENSE_NODES, Flags, Floats, Integers, Matrix

MAX_MODES = DENSE_NODES // 10  # LOBPCG turns to a dense matrix when asked for a fifth of them.
_ROUNDS, _ITERATIONS = 8, 60


class Modes(NamedTuple):
    """The lowest modes of B components with n nodes each; fewer than asked if n is small."""

    nodes: Integers  # [B, n]
    values: Floats  # [B, k], rising.
    vectors: Floats  # [B, n, k], but may be empty if they were not asked for.
    residuals: Floats  # [B, k]. An eigenvalue lies this close to each value.


def lowest_modes(
    graph: Graph, wanted: Flags, count: int, tolerance: float, with_vectors: bool = True
) -> Iterator[Modes]:
    """Yields the modes of the wanted components, to a `tolerance` relative to the lowest."""
    components, smoothing = graph.components, normalised(graph.matrix)
    for nodes in components.stacks(wanted & (components.sizes > 1)):
        size, kept = nodes.shape[1], slice(1, count + 1)
        if size <= DENSE_NODES:
            laplacians = np.eye(size) - dense_stack(smoothing, nodes)
            if with_vectors:
                values, vectors = np.linalg.eigh(laplacians)
            else:
                values, vectors = np.linalg.eigvalsh(laplacians), np.zeros((*nodes.shape, 0))
            yield Modes(nodes, values[:, kept], vectors[..., kept], np.zeros_like(values[:, kept]))
        else:
            found = _iterate(among(graph.matrix, nodes), count, tolerance)
            yield Modes(nodes, *(part[None] for part in found))


def _iterate(adjacency: Matrix, count: int, tolerance: float) -> tuple[Floats, Floats, Floats]:
    laplacian, roots = Laplacian(adjacency), np.sqrt(degrees(adjacency))[:, None]

    def product(x: Floats) -> Floats:
        return laplacian.matrix @ (x / roots) / roots

    def rough_inverse(x: Floats) -> Floats:
        return laplacian.solve_roughly(x * roots) * roots

    # Spare vectors speed up the last wanted one when the next eigenvalue is close to it.
    vectors = rough_inverse(np.random.default_rng(0).normal(size=(len(roots), count + 2)))
    goal = tolerance
    for _ in range(_ROUNDS):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of each unmet goal. We return residuals.
            values, vectors = lobpcg(
                product,
                vectors,
                M=rough_inverse,
                Y=roots,
                tol=goal,
                maxiter=_ITERATIONS,
                largest=False,
            )
        lowest = values.argsort()[:count]
        values, found = values[lowest], vectors[:, lowest]
        residuals = np.linalg.norm(product(found) - found * values, axis=0)
        goal = tolerance * values[0]
        if residuals.max() <= goal:
            break
    return values, found, residuals
