"""Decides whether listed edges are directed, and turns them into the edges that messages take."""

from pathlib import Path

import numpy as np

from oversquash_ext._common.errors import UserError
from oversquash_ext._topology.partition import Integers

_HALF = 32  # Bits of a key that hold the higher node and the edge's way.


class Pairs:
    """The distinct edges between different nodes, sorted so that an edge meets its reverse."""

    def __init__(self, source: Integers, target: Integers) -> None:
        keys = np.minimum(source, target, dtype=np.int64)
        keys <<= _HALF - 1
        keys |= np.maximum(source, target)
        keys <<= 1
        keys |= source > target
        self.loops = np.count_nonzero(is_loop := source == target)
        keys[is_loop] = -1
        keys.sort()
        keys = keys[self.loops :]
        steps = keys[1:] ^ keys[:-1]
        self.repeats, self.mutual = (np.count_nonzero(steps == step) for step in (0, 1))
        self.one_way = len(keys) - self.repeats - 2 * self.mutual
        self._keys, self._steps = keys, steps

    def is_directed(self, path: Path, declared: str | None) -> bool:
        """Without a declaration, edges that all have a reverse, or all lack it, are undirected."""
        if declared is None and self.mutual and self.one_way:
            raise UserError(
                f"{path} lists {self.mutual:,} pairs of nodes in both directions and "
                f"{self.one_way:,} in one only, so it may be directed or not. Pass --direction "
                "directed or --direction undirected"
            )
        return declared == "directed"

    def edge_index(self, is_directed: bool) -> Integers:
        """Each edge once, and in both directions if the graph is undirected."""
        keys = self._keys
        if self.repeats or (self.mutual and not is_directed):
            keys = keys[np.append(True, self._steps > (not is_directed))]
        edges = np.empty((2, 2 - is_directed, len(keys)), np.int64)
        lower, higher = edges[:, 0]
        np.right_shift(keys, _HALF, out=lower)
        np.right_shift(keys, 1, out=higher)
        higher &= 2 ** (_HALF - 1) - 1
        if is_directed:
            return np.where(keys & 1, edges[::-1, 0], edges[:, 0])
        edges[0, 1], edges[1, 1] = higher, lower
        return edges.reshape(2, -1)
