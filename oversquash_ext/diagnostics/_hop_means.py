import numpy as np

from oversquash_ext._topology.partition import Floats, Partition
from oversquash_ext.diagnostics._estimate import half_interval


class HopMeans:
    """The mean of a value over the pairs at each distance, from the rounds of `Partition.draws`.

    It is a ratio of two totals over all graphs, each scaled up from the graph's own sample.
    """

    def __init__(self, graphs: Partition) -> None:
        self._graphs, self._rounds = graphs, 0
        self._moments = np.zeros((5, len(graphs), 0))

    def add(self, values: Floats, distances: Floats) -> None:
        """Adds a round: each node as seen from its graph's drawn one. Infinity skips a node."""
        graphs, reached = self._graphs, distances < np.inf
        hops = max(int(distances[reached].max()) + 1, self._moments.shape[2])
        cells = graphs.group_of[reached] * hops + distances[reached].astype(int)
        sums, counts = (
            np.bincount(cells, weights, len(graphs) * hops).reshape(-1, hops)
            for weights in (values[reached], None)
        )
        self._moments = np.pad(self._moments, [(0, 0), (0, 0), (0, hops - self._moments.shape[2])])
        self._moments += [sums, counts, sums**2, sums * counts, counts**2]
        self._rounds += 1

    def result(self) -> tuple[Floats, Floats]:
        """The means, and half their 95% intervals."""
        sizes = self._graphs.sizes[:, None]
        drawn = sizes.clip(1, max(self._rounds, 1))
        sums, counts, sum_squares, products, count_squares = self._moments / drawn
        pairs = (counts * sizes).sum(0)
        means = (sums * sizes).sum(0) / pairs
        squares = sum_squares - 2 * means * products + means**2 * count_squares
        errors = sizes * half_interval(squares - (sums - means * counts) ** 2, drawn, sizes)
        return means, np.linalg.norm(errors, axis=0) / pairs
