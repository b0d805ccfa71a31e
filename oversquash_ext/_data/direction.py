"""Decides whether listed edges are directed, and turns them into the edges that messages take."""

from pathlib import Path

import numpy as np

from oversquash_ext._common.errors import UserError
from oversquash_ext._topology.partition import Integers

UNDIRECTED_NOTE = "no edge is listed both ways, so all are undirected; if not, pass --direction"
_HALF = 32  # Bits of a key that hold the higher node and the edge's way.
_STEP = 2**15  # Edges at a time, so that temporary arrays stay in the cache.


class Pairs:
    """The distinct edges between different nodes, sorted so that an edge meets its reverse."""

    def __init__(self, source: Integers, target: Integers) -> None:
        keys = np.empty(len(source), np.int64)
        for part in _parts(len(keys)):
            first, second, own = source[part], target[part], keys[part]
            own[:] = np.minimum(first, second)
            own <<= _HALF - 1
            own |= np.maximum(first, second)
            own <<= 1
            own |= first > second
            own[first == second] = -1
        keys.sort()
        self.loops = int(keys.searchsorted(0))
        self._keys = keys = keys[self.loops :]
        # 0 for a repeat of the key before, 1 for its reverse, and 2 for another pair.
        self._steps = steps = np.full(len(keys), 2, np.int8)
        for part in _parts(len(keys) - 1):
            steps[1:][part] = np.minimum(keys[1:][part] ^ keys[:-1][part], 2)
        self.repeats, self.mutual = (int(np.count_nonzero(steps == step)) for step in (0, 1))
        self.one_way = len(keys) - self.repeats - 2 * self.mutual

    def is_directed(self, path: Path, declared: str | None) -> bool:
        """Edges that all have a reverse are undirected; unless declared, so are those with none."""
        if declared is None and self.mutual and self.one_way:
            raise UserError(
                f"{path} lists {self.mutual:,} pairs of nodes in both directions and "
                f"{self.one_way:,} in one only, so it may be directed or not. Pass --direction "
                "directed or --direction undirected"
            )
        return declared == "directed" and self.one_way > 0

    def notes(self, declared: str | None) -> list[str]:
        counted = [
            (self.loops, "dropped {:,} self loops"),
            (self.repeats, "merged {:,} repeated edges"),
        ]
        notes = [note.format(count) for count, note in counted if count]
        if declared is None and self.one_way:
            notes.append(UNDIRECTED_NOTE)
        return notes

    def edge_index(self, is_directed: bool) -> Integers:
        """Each edge once, and in both directions if the graph is undirected."""
        count = self.one_way + self.mutual * (1 + is_directed)
        edges, done = np.empty((2, 2 - is_directed, count), np.int64), 0
        for part in _parts(len(self._keys)):
            keys = self._keys[part]
            if count < len(self._keys):
                keys = keys[self._steps[part] > (not is_directed)]
            lower, higher = keys >> _HALF, (keys >> 1) & (2 ** (_HALF - 1) - 1)
            own, done = edges[..., done : done + len(keys)], done + len(keys)
            if is_directed:
                own[:, 0] = np.where(keys & 1, (higher, lower), (lower, higher))
            else:
                own[0, 0], own[0, 1], own[1, 0], own[1, 1] = lower, higher, higher, lower
        return edges.reshape(2, -1)


def _parts(count: int) -> list[slice]:
    return [slice(start, start + _STEP) for start in range(0, count, _STEP)]
