from typing import Self

import torch

from oversquash_ext._compat.tracing import assume
from oversquash_ext.graph._adjacency import Adjacency
from oversquash_ext.graph._checks import as_count
from oversquash_ext.graph._complete import Complete
from oversquash_ext.graph._value import GraphValue, Move


class EdgesAndPairs(GraphValue):
    """The real edges, and all pairs as one more relation beside them. For layers, not for ops.

    A layer without relations sees the two as one list, in which a real edge also counts as a pair.

    Args:
        edges: the real edges. Without edge types they are relation 0.
        pairs: all pairs from the same sources to the same targets.
        pair_type: the relation of the pairs; by default the layer's last one.

    Examples:
        >>> edges = ox.Adjacency(torch.tensor([[0], [1]]), 2)
        >>> both = ox.EdgesAndPairs(edges, ox.Complete.from_sizes([2], self_pairs=False))
        >>> layer = ox.nn.GINConv(torch.nn.Identity())  # xᵢ + Σⱼ xⱼ
        >>> layer(torch.tensor([[1.0], [10.0]]), both).tolist()  # node 1 hears node 0 twice
        [[11.0], [12.0]]
    """

    _FIELDS = ("_edges", "_pairs", "_pair_type")

    def __init__(self, edges: Adjacency, pairs: Complete, *, pair_type: int | None = None) -> None:
        if not (isinstance(edges, Adjacency) and isinstance(pairs, Complete)):
            raise TypeError(
                "EdgesAndPairs takes an Adjacency and a Complete, not "
                f"{type(edges).__name__} and {type(pairs).__name__}"
            )
        if edges.device != pairs.device:
            raise ValueError(f"edges is on {edges.device}, but pairs is on {pairs.device}")
        for count, paired, kind in (
            (edges.num_sources, pairs.num_sources, "sources"),
            (edges.num_targets, pairs.num_targets, "targets"),
        ):
            if torch.compiler.is_compiling():
                assume(count == paired)
            elif count != paired:
                kind = kind if pairs.is_bipartite else "nodes"
                raise ValueError(f"edges has {count} {kind}, but pairs has {paired}")
        self._edges, self._pairs = edges, pairs
        self._pair_type = None if pair_type is None else as_count(pair_type, "pair_type")

    @property
    def edges(self) -> Adjacency:
        """The real edges."""
        return self._edges

    @property
    def pairs(self) -> Complete:
        """All pairs."""
        return self._pairs

    @property
    def pair_type(self) -> int | None:
        """The relation of the pairs, or None for the layer's last one."""
        return self._pair_type

    @property
    def device(self) -> torch.device:
        """Where the graph's arrays lie."""
        return self._pairs.device

    def _map(self, move: Move) -> Self:
        moved = self._copy()
        moved._edges, moved._pairs = self._edges._map(move), self._pairs._map(move)
        return moved

    def _repeated(self, copies: int) -> "EdgesAndPairs":
        parts = self._edges._repeated(copies), self._pairs._repeated(copies)
        return EdgesAndPairs(*parts, pair_type=self._pair_type)

    def _published(self) -> Self:
        self._edges._published()
        self._pairs._published()
        return self

    def _join_stream(self) -> None:
        self._edges._join_stream()
        self._pairs._join_stream()

    def __repr__(self) -> str:
        return f"EdgesAndPairs({self._edges}, {self._pairs}, pair_type={self._pair_type})"
