"""One layer's graph, from the rows before the layer to the rows after it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from oversquash_ext.graph import Adjacency


@dataclass(frozen=True)
class Lower:
    """The part below the roots, which no batch changes."""

    # For each height, [new rows, sources]: a row's own earlier row, then its neighbours'.
    blocks: Sequence[Tensor]

    @cached_property
    def rows(self) -> int:
        return sum(map(len, self.blocks))

    @cached_property
    def triples(self) -> list[Tensor]:
        return [*map(_as_triples, self.blocks)]


@dataclass(frozen=True)
class Hop:
    """Each form of the graph is built at its first use, and then kept."""

    lower: Lower
    roots: Tensor  # One more block, whose width is any if the layer is FA.
    num_sources: int
    fa: str  # Of this layer.
    _weights: dict[torch.dtype, Tensor] = field(default_factory=dict)

    @property
    def blocks(self) -> list[Tensor]:
        return [*self.lower.blocks, self.roots]

    @cached_property
    def graph(self) -> Adjacency:
        """With self loops."""
        return graph_of(self.blocks, self.num_sources)

    @cached_property
    def own(self) -> Tensor:
        """Each new row's earlier row."""
        return torch.cat([block[:, 0] for block in self.blocks])

    @cached_property
    def triples(self) -> Tensor:
        """Each new row's own row and two children in turn, with -1 for a missing one."""
        return torch.cat([*self.lower.triples, _as_triples(self.roots)])

    def gcn_weight(self, dtype: torch.dtype) -> Tensor:
        """PyG 1.4 normalises by the edges that leave a node: one for the root, two for the rest."""
        if dtype not in self._weights:
            below = sum(block.numel() for block in self.lower.blocks)
            weight = self.roots.new_full((below + self.roots.numel(),), 0.5, dtype=dtype)
            into_roots = weight[below:].view_as(self.roots)
            if self.fa == "all":
                into_roots.fill_(1 / self.roots.size(1))
            else:
                into_roots.fill_(math.sqrt(0.5))[:, 0] = 1
            self._weights[dtype] = weight
        return self._weights[dtype]


def _as_triples(block: Tensor) -> Tensor:
    missing = 3 - block.size(1)
    return (pad(block, (0, missing), value=-1) if missing else block).int().view(-1)


def graph_of(blocks: Sequence[Tensor], num_sources: int) -> Adjacency:
    """Each row of the blocks is a target, and lists its sources."""
    targets, start = [], 0
    for block in blocks:
        rows = torch.arange(start, start + len(block), device=block.device)
        targets.append(rows.unsqueeze(1).expand_as(block).flatten())
        start += len(block)
    edges = torch.cat([*(block.flatten() for block in blocks), *targets]).view(2, -1)
    return Adjacency._unchecked(edges, num_sources, start)
