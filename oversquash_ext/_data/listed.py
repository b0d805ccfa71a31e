"""One graph as its file lists it, which the reader of each format returns."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oversquash_ext._common.errors import UserError
from oversquash_ext._topology.partition import Integers

MAX_DECLARED_NODES = 2**27  # A count costs a file a few bytes, and us memory for each node.


class Listed(NamedTuple):
    format: str  # In words, for the user.
    source: Integers
    target: Integers
    num_nodes: int
    node_name: Callable[[int], str]
    direction: str | None  # As the file declares it.

    def without(self, has_no_weight: np.ndarray, notes: list[str]) -> "Listed":
        """Drops the entries of weight 0, and keeps their nodes."""
        if not (count := np.count_nonzero(has_no_weight)):
            return self
        notes.append(f"a weight of 0 is no edge, so {count:,} entries were left out")
        return self._replace(source=self.source[~has_no_weight], target=self.target[~has_no_weight])

    def mixed(self, is_directed: np.ndarray) -> "Listed":
        """For a file that declares each edge's direction. Beside arcs, an edge is two arcs."""
        if not is_directed.any():
            return self._replace(direction="undirected")
        return self._replace(
            source=np.concatenate([self.source, self.target[~is_directed]]),
            target=np.concatenate([self.target, self.source[~is_directed]]),
            direction="directed",
        )


def from_one(node: int) -> str:
    return str(node + 1)


def check_nodes(path: Path, count: int) -> None:
    if count > MAX_DECLARED_NODES:
        raise UserError(f"{path} declares {count:,} nodes, and the limit is {MAX_DECLARED_NODES:,}")


def check_whole(path: Path, found: int, declared: int, items: str = "edges") -> None:
    if found < declared:
        raise UserError(
            f"{path} is cut short: it declares {declared:,} {items}, and lists {found:,}. Fetch or "
            "save it again, or correct the count"
        )
