import math
from functools import partial

import numpy as np
from scipy import sparse
from torch import Tensor
from tqdm import trange

from oversquash_ext._topology.graph import Graph, seed_of
from oversquash_ext._topology.laplacian import Laplacian
from oversquash_ext._topology.matrix import among, degrees, dense_stack, distinct_pairs, edges_once
from oversquash_ext._topology.partition import (
    BLOCK_ENTRIES,
    DENSE_NODES,
    Floats,
    Integers,
    Matrix,
    Partition,
)
from oversquash_ext.diagnostics._estimate import half_interval
from oversquash_ext.ops._checks import check_finite

# The error of `_energies` is quadratic in the solver's residual, and that of a potential linear.
_EXACT_POTENTIAL, _EXACT_ENERGY, _ROUGH = 1e-11, 1e-7, 1e-4
_COLUMNS = 16
_INVERTED_NODES, _NODES_PER_SOLVE = 4000, 16  # Up to here, one inverse beats many solves.
_FIRST_PROBES, _MOST_PROBES, _GOAL = 16, 256, 0.01
# Exact results for many pairs of a large graph can take hours, which the bar foretells.
_range_with_bar = partial(trange, desc="resistances", delay=10, leave=False)


def effective_resistance(
    edge_index: Tensor,
    num_nodes: int,
    pairs: Tensor,
    *,
    relative_error: float = 0.0,
    seed: int = 0,
    symmetrize: bool = False,
) -> Tensor:
    """Finds the resistance between the two nodes of each pair, when every edge is one ohm.

    In a component of over 1,000 nodes, exact results take a sparse solve for each pair or for
    each of their nodes, whichever are fewer, or one dense inverse up to 4,000 nodes.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        pairs: [2, P], the nodes to measure between.
        relative_error: with e > 0, more than 2 / e² solves give way to that many random
            projections (Spielman & Srivastava, 2008). They have no bias, and a standard deviation
            of at most e times the true value; the worst of thousands is 3 to 4 times as far off.
        seed: decides those projections.
        symmetrize: read every edge as going both ways. Without it, a one-way edge is refused,
            unless every node has as many edges in as out, as on a ring. Every cut is then crossed
            equally often each way, so direction hides no bottleneck.

    Returns:
        [P]. It is 0 from a node to itself and infinite between components, as between graphs.

    Examples:
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> pairs = torch.tensor([[0, 0], [1, 2]])
        >>> ox.diagnostics.effective_resistance(path, 3, pairs).round(decimals=6).tolist()
        [1.0, 2.0]
    """
    graph = Graph(edge_index, num_nodes, symmetrize=symmetrize)
    if graph.is_directed and (degrees(graph.matrix) == degrees(graph.incoming)).all():
        graph = Graph(edge_index, num_nodes, symmetrize=True)
    graph.check_undirected("The effective resistance")
    return graph.tensor(resistances(graph, graph.node_pairs(pairs, "pairs"), relative_error, seed))


def commute_time(
    edge_index: Tensor,
    num_nodes: int,
    pairs: Tensor,
    *,
    relative_error: float = 0.0,
    seed: int = 0,
    symmetrize: bool = False,
) -> Tensor:
    """Finds the expected steps of a random walk from one node of each pair to the other and back.

    That is the resistance times twice the component's edges.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        pairs: [2, P], the ends of each walk.
        relative_error: 0 for exact results, or a bound as in `effective_resistance`.
        seed: decides the draws that a `relative_error` allows.
        symmetrize: read every edge as going both ways. Without it, a one-way edge is refused.

    Returns:
        [P]. It is 0 from a node to itself, and infinite between components.

    Examples:
        >>> path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> round(ox.diagnostics.commute_time(path, 3, torch.tensor([[0], [2]])).item(), 6)
        8.0
    """
    graph = Graph(edge_index, num_nodes, symmetrize=symmetrize)
    graph.check_undirected("The commute time")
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
        result[asked] = _in_large(among(graph.matrix, nodes), ends, relative_error, random)[places]
    return result


def total_resistances(graph: Graph, random: np.random.Generator) -> tuple[Floats, Floats]:
    """For each component, the sum over all its pairs, and half its 95% interval.

    The sum is n times the trace of the Laplacian's pseudo-inverse. Random currents estimate a large
    one's (Hutchinson, 1989). Unlike a sample of pairs, they cannot miss a few remote nodes.
    """
    components = graph.components
    traces, errors = np.zeros((2, len(components)))
    most = _MOST_PROBES // max((components.sizes > DENSE_NODES).sum(), 1)
    for nodes in components.stacks(components.sizes > 1):
        stacked = components.group_of[nodes[:, 0]]
        if nodes.shape[1] <= DENSE_NODES:
            traces[stacked] = np.einsum("bii->b", _inverse(dense_stack(graph.matrix, nodes))) - 1
        else:
            traces[stacked], errors[stacked] = _trace(among(graph.matrix, nodes), most, random)
    return traces * components.sizes, errors * components.sizes


def _trace(adjacency: Matrix, most: int, random: np.random.Generator) -> tuple[float, float]:
    laplacian, size, found = Laplacian(adjacency), adjacency.shape[0], np.zeros(0)
    while True:
        currents = random.choice([-1.0, 1.0], (size, _width(size)))
        found = np.append(found, _energies(laplacian, currents - currents.mean(0), _ROUGH))
        error = float(half_interval(found.var(), len(found)))
        if len(found) >= _FIRST_PROBES and (len(found) >= most or error <= _GOAL * found.mean()):
            return found.mean(), error


def _in_large(
    adjacency: Matrix, pairs: Integers, relative_error: float, random: np.random.Generator
) -> Floats:
    size, nodes = adjacency.shape[0], np.unique(pairs)
    solves = min(len(nodes), pairs.shape[1])
    if solves * relative_error**2 > 2 + 1e-9:
        return _by_projecting(adjacency, pairs, math.ceil(2 / relative_error**2), random)
    if size <= min(_INVERTED_NODES, _NODES_PER_SOLVE * solves):
        return _by_inverse(adjacency.toarray()[None], np.zeros_like(pairs[0]), *pairs)
    if len(nodes) < pairs.shape[1]:
        return _by_nodes(adjacency, pairs, nodes)
    return _by_pairs(adjacency, pairs)


def _inverse(adjacency: Floats) -> Floats:
    """The Laplacian's pseudo-inverse plus 1 / n, which cancels in any difference of potentials."""
    size = adjacency.shape[1]
    laplacian = 1 / size - adjacency
    laplacian[:, range(size), range(size)] += adjacency.sum(2)
    return np.linalg.inv(laplacian)


def _by_inverse(adjacency: Floats, rows: Integers, first: Integers, second: Integers) -> Floats:
    inverse = _inverse(adjacency)
    return (
        inverse[rows, first, first]
        + inverse[rows, second, second]
        - 2 * inverse[rows, first, second]
    )


def _unit_currents(pairs: Integers, size: int) -> Matrix:
    """[nodes, pairs]: in at one end and out at the other."""
    signs, columns = np.repeat([1.0, -1.0], pairs.shape[1]), np.tile(np.arange(pairs.shape[1]), 2)
    return sparse.csc_array((signs, (pairs.ravel(), columns)), (size, pairs.shape[1]))


def _energies(laplacian: Laplacian, currents: Floats, tolerance: float) -> Floats:
    potentials = laplacian.solve(currents, tolerance)
    return (potentials * (2 * currents - laplacian.matrix @ potentials)).sum(0)


def _by_pairs(adjacency: Matrix, pairs: Integers) -> Floats:
    laplacian, currents = Laplacian(adjacency), _unit_currents(pairs, adjacency.shape[0])
    width, found = _width(adjacency.shape[0]), []
    for first in _range_with_bar(0, pairs.shape[1], width):
        some = currents[:, first : first + width].toarray(order="C")
        found.append(_energies(laplacian, some, _EXACT_ENERGY))
    return np.concatenate(found)


def _by_nodes(adjacency: Matrix, pairs: Integers, nodes: Integers) -> Floats:
    """Solves for a column of the pseudo-inverse for each node. Each end of a pair adds its part."""
    laplacian, size = Laplacian(adjacency), adjacency.shape[0]
    ends, others, width = pairs.ravel(), pairs[::-1].ravel(), _width(size)
    blocks, columns = np.divmod(nodes.searchsorted(ends), width)
    by_block, parts = Partition(blocks, blocks.max() + 1), np.zeros(len(ends))
    for block in _range_with_bar(len(by_block)):
        currents = (np.arange(size)[:, None] == nodes[block * width :][:width]) - 1 / size
        potentials, now = laplacian.solve(currents, _EXACT_POTENTIAL), by_block.nodes_in(block)
        parts[now] = potentials[ends[now], columns[now]] - potentials[others[now], columns[now]]
    return parts.reshape(2, -1).sum(0)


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
