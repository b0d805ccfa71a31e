import math

import numpy as np
from scipy import sparse
from torch import Tensor

from oversquash_ext._topology.graph import Graph, seed_of
from oversquash_ext._topology.laplacian import Laplacian
from oversquash_ext._topology.matrix import among, degrees, dense_stack, distinct_pairs, edges_once
from oversquash_ext._topology.partition import BLOCK_ENTRIES, DENSE_NODES, Floats, Integers, Matrix
from oversquash_ext.ops._checks import check_finite

# The error of a resistance is quadratic in the solver's residual.
_EXACT, _ROUGH = 1e-7, 1e-4
_COLUMNS = 16


def effective_resistance(
    edge_index: Tensor,
    num_nodes: int,
    pairs: Tensor,
    *,
    relative_error: float = 0.05,
    seed: int = 0,
) -> Tensor:
    """[P]: the resistance between the two nodes of each pair, when every edge is one ohm.

    It is 0 from a node to itself, and infinite between components, so a batch needs no `batch`.

    Results are exact in components of up to 1,000 nodes, and in a larger one for up to
    2 / relative_error² pairs, which is 800 by default. More pairs are estimated from that many
    random projections (Spielman & Srivastava, 2008), without bias and with a standard deviation of
    at most `relative_error` times the true value. With `relative_error=0`, all are exact.
    """
    graph = Graph(edge_index, num_nodes)
    return graph.tensor(resistances(graph, graph.node_pairs(pairs, "pairs"), relative_error, seed))


def commute_time(
    edge_index: Tensor,
    num_nodes: int,
    pairs: Tensor,
    *,
    relative_error: float = 0.05,
    seed: int = 0,
) -> Tensor:
    """[P]: the expected steps of a random walk from one node of each pair to the other and back.

    That is the resistance times twice the component's edges. See `effective_resistance`.
    """
    graph = Graph(edge_index, num_nodes)
    ends = graph.node_pairs(pairs, "pairs")
    return graph.tensor(resistances(graph, ends, relative_error, seed) * volumes(graph)[ends[0]])


def volumes(graph: Graph) -> Floats:
    """For each node, the sum of its component's degrees; 1 if it is isolated."""
    components = graph.components
    return components.sum(degrees(graph.matrix)).clip(1)[components.group_of]


def resistances(graph: Graph, pairs: Integers, relative_error: float, seed: int) -> Floats:
    check_finite(relative_error, "relative_error")
    if not 0 <= relative_error <= 1:
        raise ValueError(f"relative_error must lie between 0 and 1, not {relative_error}")
    components, random = graph.components, np.random.default_rng(seed_of(seed))
    own, other = components.group_of[pairs]
    result = np.where(own == other, 0, np.inf)
    is_asked = (own == other) & (pairs[0] != pairs[1])
    for nodes in components.stacks(np.bincount(own[is_asked], minlength=len(components)) > 0):
        stacked = components.group_of[nodes[:, 0]]
        asked = np.flatnonzero(is_asked & np.isin(own, stacked))
        ends = components.position[pairs[:, asked]]
        if nodes.shape[1] <= DENSE_NODES:
            rows = stacked.searchsorted(own[asked])
            result[asked] = _by_inverse(dense_stack(graph.matrix, nodes), rows, *ends)
            continue
        ends, places = distinct_pairs(ends, nodes.size)
        if ends.shape[1] * relative_error**2 <= 2 + 1e-9:
            found = _by_solving(among(graph.matrix, nodes), ends)
        else:
            projections = math.ceil(2 / relative_error**2)
            found = _by_projecting(among(graph.matrix, nodes), ends, projections, random)
        result[asked] = found[places]
    return result


def _by_inverse(adjacency: Floats, rows: Integers, first: Integers, second: Integers) -> Floats:
    # A constant makes the Laplacian invertible, and cancels in every difference of potentials.
    size = adjacency.shape[1]
    inverse = np.linalg.inv(np.eye(size) * adjacency.sum(2, keepdims=True) - adjacency + 1 / size)
    return (
        inverse[rows, first, first]
        + inverse[rows, second, second]
        - 2 * inverse[rows, first, second]
    )


def _unit_currents(pairs: Integers, size: int) -> Matrix:
    """[nodes, pairs]: in at one end and out at the other."""
    signs, columns = np.repeat([1.0, -1.0], pairs.shape[1]), np.tile(np.arange(pairs.shape[1]), 2)
    return sparse.csc_array((signs, (pairs.ravel(), columns)), (size, pairs.shape[1]))


def _by_solving(adjacency: Matrix, pairs: Integers) -> Floats:
    laplacian, currents = Laplacian(adjacency), _unit_currents(pairs, adjacency.shape[0])
    width, found = _width(adjacency.shape[0]), []
    for first in range(0, pairs.shape[1], width):
        some = currents[:, first : first + width].toarray(order="C")
        potentials = laplacian.solve(some, _EXACT)
        found.append((potentials * (2 * some - laplacian.matrix @ potentials)).sum(0))
    return np.concatenate(found)


def _by_projecting(
    adjacency: Matrix, pairs: Integers, projections: int, random: np.random.Generator
) -> Floats:
    laplacian = Laplacian(adjacency)
    incidence = _unit_currents(edges_once(adjacency), adjacency.shape[0])
    width, total = _width(max(incidence.shape)), np.zeros(pairs.shape[1])
    for first in range(0, projections, width):
        signs = random.choice([-1.0, 1.0], (incidence.shape[1], min(width, projections - first)))
        for potentials in laplacian.solve(incidence @ signs, _ROUGH).T:
            total += (potentials[pairs[0]] - potentials[pairs[1]]) ** 2
    return total / projections


def _width(rows: int) -> int:
    return min(max(BLOCK_ENTRIES // rows, 1), _COLUMNS)
