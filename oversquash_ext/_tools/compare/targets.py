"""A data set's labels, and which rows of a model's output belong to a part of a split."""

from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext._data.packed import runs


class Part(NamedTuple):
    graphs: Tensor  # Those that have a row which counts.
    counts: Tensor  # Whether each row of the labels does.


class Targets:
    """`y` has a row for each graph, or, if `sizes` counts their nodes, for each node."""

    def __init__(self, y: Tensor, sizes: Tensor | None, is_known: Tensor) -> None:
        self.y, self.is_known, self.labels_nodes = y, is_known, sizes is not None
        self.sizes = torch.ones(len(y), dtype=torch.int64) if sizes is None else sizes
        self.starts = self.sizes.cumsum(0) - self.sizes
        self.graph_of = torch.repeat_interleave(self.sizes)

    def rows(self, graphs: Tensor) -> Tensor:
        return runs(self.starts[graphs], self.sizes[graphs])[0] if self.labels_nodes else graphs

    def part(self, members: Tensor, are_nodes: bool) -> Part:
        counts = torch.zeros_like(self.is_known)
        counts[members if are_nodes else self.rows(members)] = True
        counts &= self.is_known
        return Part(self.graph_of[counts].unique(), counts)

    def select(self, part: Part, graphs: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and labels that count, of a batch of these graphs."""
        rows = self.rows(graphs)
        if self.labels_nodes:
            counts = part.counts[rows]
            out, rows = out[counts.to(out.device)], rows[counts]
        return out, self.y[rows].to(out.device)
