from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Matrix: TypeAlias = Any  # A SciPy array in CSR form.

DENSE_NODES = 1000  # Components up to this size are worked on as dense matrices.
BLOCK_ENTRIES = 2**23  # Bounds each dense scratch array.


class Partition:
    """Nodes in groups: the graphs of a batch, or the connected components."""

    def __init__(self, group_of: Integers, count: int) -> None:
        self.group_of = group_of
        self.sizes = np.bincount(group_of, minlength=count)
        self.starts = self.sizes.cumsum() - self.sizes
        self.perm = group_of.argsort(kind="stable")
        self.position = np.empty_like(self.perm)  # Of each node, within its group.
        self.position[self.perm] = np.arange(len(group_of)) - self.starts.repeat(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def nodes_in(self, group: int) -> Integers:
        return self.perm[self.starts[group] :][: self.sizes[group]]

    def sum(self, values: NDArray[np.number] | Flags) -> Floats:
        return np.bincount(self.group_of, values, len(self)).astype(np.float64, copy=False)

    def max(self, values: Floats) -> Floats:
        """Minus infinity for an empty group."""
        highest = np.full(len(self), -np.inf)
        np.maximum.at(highest, self.group_of, values)
        return highest

    def argmax(self, values: Floats) -> Integers:
        """A node of each group that has a value above minus infinity."""
        highest = self.max(values)[self.group_of]
        winners = np.flatnonzero((values == highest) & (values > -np.inf))
        return winners[np.unique(self.group_of[winners], return_index=True)[1]]

    def stacks(self, wanted: Flags) -> Iterator[Integers]:
        """The nodes [B, n] of the wanted groups, equal sizes together and large groups alone."""
        for size in np.unique(self.sizes[wanted & (self.sizes > 0)]):
            starts = self.starts[wanted & (self.sizes == size)]
            step = BLOCK_ENTRIES // size**2 if size <= DENSE_NODES else 1
            for first in range(0, len(starts), step):
                yield self.perm[starts[first : first + step, None] + np.arange(size)]
