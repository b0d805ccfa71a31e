import numpy as np
from torch import Tensor

from oversquash_ext._topology.curvature import curvatures
from oversquash_ext._topology.graph import Graph, count_of, seed_of
from oversquash_ext._topology.matrix import (
    are_joined,
    both_ways,
    degrees,
    edges_once,
    undirected_matrix,
)
from oversquash_ext._topology.partition import Flags, Floats, Integers, Partition
from oversquash_ext.ops._checks import check_finite
from oversquash_ext.rewiring._rewired import Change, Original, Rewired, as_edges
from oversquash_ext.rewiring._sdrf_support import draw_support


def sdrf(
    edge_index: Tensor,
    num_nodes: int,
    num_edges: int = 10,
    *,
    tau: float = 50.0,
    remove_above: float | None = None,
    batch: Tensor | None = None,
    edge_type: Tensor | None = None,
    num_types: int | None = None,
    seed: int = 0,
    symmetrize: bool = False,
) -> Rewired:
    """Lifts the least curvature by stochastic discrete Ricci flow (Topping et al., ICLR 2022).

    Each step takes a graph's most negatively curved edge, and adds a pair that closes a triangle
    or a 4-cycle over it. Unlike the paper, it draws only among pairs that change that edge's
    curvature, and refuses an edge with more than 2²⁴ of them.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N.
        num_edges: steps for each graph, unless its components become complete first.
        tau: a pair's chance is softmax(tau × the curvature that it gives that edge).
        remove_above: the paper's C⁺. Each step also removes the most curved edge, if its curvature
            exceeds this. It must be at least 0, so that no bridge is removed.
        batch: [N], the graph of each node.
        edge_type: [E], the relation of each given edge; 0 by default.
        num_types: the number of given relations, which becomes the relation of the new edges. By
            default it is the largest `edge_type` plus one.
        seed: decides the draws.
        symmetrize: choose the new edges as if every given edge went both ways. The given edges
            stay as they are. Without it, a one-way edge is refused.

    Returns:
        The given edges that stay, and then each new one in both directions.

    Examples:
        >>> path = torch.tensor([[0, 1, 2], [1, 2, 3]])
        >>> ox.rewiring.sdrf(path, 4, num_edges=1, symmetrize=True).edge_type.tolist()
        [0, 0, 0, 1, 1]
    """
    original = Original(edge_index, num_nodes, batch, edge_type, num_types, symmetrize)
    return original.after(sdrf_change(original.graph, num_edges, tau, remove_above, seed))


def sdrf_change(
    graph: Graph, num_edges: int, tau: float, remove_above: float | None, seed: int
) -> Change:
    graph.check_undirected("SDRF")
    num_edges, random = count_of(num_edges, "num_edges"), np.random.default_rng(seed_of(seed))
    _check_not_negative(tau, "tau")
    if remove_above is not None:
        _check_not_negative(remove_above, "remove_above")
    flow = _Flow(graph)
    for _ in range(num_edges):
        chance = random.random()  # One for all graphs, so that none depends on its batch.
        chosen = flow.highest(np.where(flow.can_be_helped(), -flow.curvature, -np.inf))
        if len(chosen) == 0:
            break
        ends = flow.edges[:, chosen].T
        flow.add(as_edges([draw_support(flow.matrix, i, j, tau, chance) for i, j in ends]))
        if remove_above is not None:
            owners = graph.graphs.group_of[flow.edges[0]]
            may_go = (flow.curvature > remove_above) & np.isin(owners, owners[chosen])
            flow.remove(flow.highest(np.where(may_go, flow.curvature, -np.inf)))
    stays = are_joined(flow.matrix, graph.listed) | (graph.listed[0] == graph.listed[1])
    added = flow.edges[:, ~are_joined(graph.matrix, flow.edges)]
    return Change(both_ways(added), None if stays.all() else np.flatnonzero(stays))


def _check_not_negative(value: float, name: str) -> None:
    check_finite(value, name)
    if value < 0:
        raise ValueError(f"{name} must be at least 0, not {value}")


class _Flow:
    """A changing graph and its curvatures, of which only those near a change are found again."""

    def __init__(self, graph: Graph) -> None:
        self.graphs, self.matrix = graph.graphs, graph.matrix
        self.edges = edges_once(self.matrix)
        self.curvature = curvatures(self.matrix, self.edges)

    def highest(self, values: Floats) -> Integers:
        """An edge of each graph."""
        return Partition(self.graphs.group_of[self.edges[0]], len(self.graphs)).argmax(values)

    def can_be_helped(self) -> Flags:
        """Marks the edges below (d + 1) / d, the curvature where both ends share all neighbours."""
        degree = degrees(self.matrix)[self.edges].max(0)
        return (degree > 1) & (self.curvature < (degree + 1) / degree - 1e-12)

    def add(self, edges: Integers) -> None:
        self.edges = np.concatenate([self.edges, edges], axis=1)
        self.curvature = np.concatenate([self.curvature, np.zeros(edges.shape[1])])
        self._update(edges, 1)

    def remove(self, numbers: Integers) -> None:
        removed = self.edges[:, numbers]
        self.edges = np.delete(self.edges, numbers, axis=1)
        self.curvature = np.delete(self.curvature, numbers)
        self._update(removed, -1)

    def _update(self, changed: Integers, sign: int) -> None:
        size = self.matrix.shape[0]
        self.matrix = self.matrix + sign * undirected_matrix(changed, size)
        first, second = (np.bincount(end, minlength=size) for end in changed)
        near_first, near_second = ((self.matrix @ end)[self.edges] > 0 for end in (first, second))
        stale = (first + second)[self.edges].any(0) | (near_first & near_second[::-1]).any(0)
        self.curvature[stale] = curvatures(self.matrix, self.edges[:, stale])
