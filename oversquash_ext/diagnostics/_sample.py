"""Means over all nodes, or all pairs, from searches that start at some of the nodes."""

import numpy as np

from oversquash_ext._topology.graph import Graph, count_of, seed_of
from oversquash_ext._topology.matrix import degrees
from oversquash_ext._topology.partition import Floats, Integers, Partition
from oversquash_ext.diagnostics._estimate import half_interval

MAX_ENTRIES = 2**27
_LEVELS, _LEAST_DRAWN, _GUESSED_HOPS = 32, 4, 32


class Sample:
    """About `samples` random nodes of each graph, or all of a graph that has no more.

    A few hubs can make up most of a mean. A plain sample misses them, and its spread does not show
    it. So nodes that may hear far more than others within `hops` are drawn in strata of their own,
    and so are those that hear nobody.
    """

    def __init__(self, graph: Graph, hops: int, samples: int, seed: int) -> None:
        samples, random = count_of(samples, "samples", 2), np.random.default_rng(seed_of(seed))
        self.graphs = graphs = graph.graphs
        is_sampled = graphs.sizes > samples
        weights = _prominence(graph, hops if is_sampled.any() else 0)
        levels = (np.log2(weights) // 2).astype(np.int64) + (degrees(graph.incoming) > 0)
        levels *= is_sampled[graphs.group_of]
        keys, stratum_of = np.unique(graphs.group_of * _LEVELS + levels, return_inverse=True)
        self.strata, self.graph_of = Partition(stratum_of, len(keys)), keys // _LEVELS

        sizes, pulls = self.strata.sizes, self.strata.sum(weights)
        shares = sizes / graphs.sizes[self.graph_of] + pulls / graphs.sum(weights)[self.graph_of]
        wanted = (samples * shares / 2).round().clip(min(_LEAST_DRAWN, samples))
        self.drawn = np.minimum(wanted.astype(np.int64), sizes)
        shuffled = random.permutation(graph.num_nodes)
        own = stratum_of[shuffled]
        self._nodes = shuffled[Partition(own, len(keys)).position < self.drawn[own]]

    def rounds(self) -> list[Integers]:
        """Each has one drawn node of every graph that has one left. One search serves them all."""
        turns = Partition(self.graphs.group_of[self._nodes], len(self.graphs)).position
        rounds = Partition(turns, turns.max(initial=-1) + 1)
        return [self._nodes[rounds.nodes_in(number)] for number in range(len(rounds))]

    def by_hop(self, targets: Integers, hops: Floats, width: int, values: Floats | None) -> Floats:
        """[targets, width]: by hop, the count of nodes in each target's graph, or their sum."""
        near = np.flatnonzero(hops < width)
        rows = np.zeros(len(self.graphs), np.int64)
        rows[self.graphs.group_of[targets]] = np.arange(len(targets))
        cells = rows[self.graphs.group_of[near]] * width + hops[near].astype(np.int64)
        weights = None if values is None else values[near]
        return np.bincount(cells, weights, len(targets) * width).reshape(-1, width).astype(float)


def _prominence(graph: Graph, hops: int) -> Floats:
    """How many times its graph's mean a node may hear, going by the walks that end in it."""
    graphs, components = graph.graphs, graph.components
    walks, highest = np.ones((2, graph.num_nodes))
    for _ in range(min(hops, _GUESSED_HOPS)):
        walks = np.minimum(1 + graph.incoming @ walks, components.sizes[components.group_of])
        means = graphs.sum(walks) / graphs.sizes.clip(1)
        highest = np.maximum(highest, walks / means[graphs.group_of])
    return highest


class Reach:
    """For each graph, the mean count of nodes within 0, 1, ... `hops` hops of a node."""

    def __init__(self, sample: Sample, hops: int) -> None:
        if (graphs := len(sample.graphs)) * (hops + 1) > MAX_ENTRIES:
            raise ValueError(
                f"graphs × hops must be at most {MAX_ENTRIES:,}, not {graphs} × {hops}"
            )
        self._sample, self._moments = sample, np.zeros((2, len(sample.strata), hops + 1))

    def add(self, targets: Integers, hops: Floats) -> None:
        """Adds a round: the hops from each node to the target in its graph."""
        reached = self._sample.by_hop(targets, hops, self._moments.shape[2], None).cumsum(1)
        self._moments[:, self._sample.strata.group_of[targets]] += [reached, reached**2]

    def result(self) -> tuple[Floats, Floats]:
        """The means, and half their 95% intervals."""
        sample = self._sample
        sizes, drawn = sample.strata.sizes[:, None], sample.drawn[:, None]
        means, squares = self._moments / drawn
        errors = half_interval(squares - means**2, drawn, sizes, unseen=means)
        errors[:, 0] = 0
        totals, spreads = np.zeros((2, len(sample.graphs), means.shape[1]))
        np.add.at(totals, sample.graph_of, sizes * means)
        np.add.at(spreads, sample.graph_of, (sizes * errors) ** 2)
        nodes = sample.graphs.sizes.clip(1)[:, None]
        return totals / nodes, np.sqrt(spreads) / nodes


class HopMeans:
    """The mean of a value over the pairs at each distance, in all graphs together."""

    def __init__(self, sample: Sample) -> None:
        self._sample, self._moments = sample, np.zeros((5, len(sample.strata), 0))

    def add(self, targets: Integers, hops: Floats, values: Floats) -> None:
        """Adds a round: each node as seen from the target in its graph. Infinity skips a node."""
        sample, known = self._sample, self._moments.shape[2]
        width = max(int(hops[hops < np.inf].max()) + 1, known)
        sums, counts = (sample.by_hop(targets, hops, width, one) for one in (values, None))
        self._moments = np.pad(self._moments, [(0, 0), (0, 0), (0, width - known)])
        terms = [sums, counts, sums**2, sums * counts, counts**2]
        self._moments[:, sample.strata.group_of[targets]] += terms

    def result(self) -> tuple[Floats, Floats]:
        """The means, and half their 95% intervals: infinite where one drawn node is all we have."""
        sizes, drawn = self._sample.strata.sizes[:, None], self._sample.drawn[:, None]
        sums, counts, sum_squares, products, count_squares = self._moments / drawn
        pairs = (counts * sizes).sum(0)
        means = (sums * sizes).sum(0) / pairs
        squares = sum_squares - 2 * means * products + means**2 * count_squares
        variances = squares - (sums - means * counts) ** 2
        unseen = counts * means * (variances <= 1e-12 * sum_squares)
        # Few targets have a node at the greatest distances, and only those count as a sample.
        witnesses = pairs**2 / (count_squares * sizes**2 / drawn).sum(0)
        errors = sizes * half_interval(variances, drawn, sizes, unseen, witnesses)
        errors = np.linalg.norm(errors, axis=0) / pairs
        return means, np.where((witnesses < 1 + 1e-9) & (errors > 0), np.inf, errors)
