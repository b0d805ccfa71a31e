"""Checks that no edge joins two graphs of a batch, which would show the batch to be wrong."""

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext.graph._checks import check_range
from oversquash_ext.graph._transfers import Readback


class CrossingCheck:
    """Starts the check. On a GPU, the host waits only in `finish`."""

    def __init__(self, batch: Tensor, edge_index: Tensor) -> None:
        self._verdict: Readback | bool = False
        nodes, edges = batch.size(0), edge_index.size(1)
        if nodes > 0 and edges > 0 and batch.is_cpu:
            try:
                graphs = batch.index_select(0, edge_index.reshape(-1))
            except (IndexError, RuntimeError):
                for end in (0, 1):
                    check_range(edge_index[end], f"edge_index[{end}]", nodes, "num_nodes")
                raise
            self._verdict = not torch.equal(*graphs.chunk(2))
        elif nodes > 0 and edges > 0:
            source, target = batch[edge_index.clamp(0, nodes - 1)].unbind()
            self._verdict = Readback((source != target).any())

    def is_ready(self) -> bool:
        return isinstance(self._verdict, bool) or self._verdict.is_ready()

    def crosses(self) -> bool:
        return self._verdict if isinstance(self._verdict, bool) else bool(self._verdict.wait())

    def finish(self) -> None:
        if self.crosses():
            raise ValueError(
                "A real edge of the fully-adjacent layer joins two graphs of the batch, so that "
                "batch does not describe the layer's nodes: they may be another encoder's, or have "
                "been reordered or pooled. Call oversquash_ext.nn.FullyAdjacent(conv)(x, batch) "
                "there with their own batch. If you chose these groups on purpose, pass "
                "check_batch=False."
            )


def _checked_batch(batch: Tensor, edge_index: Tensor) -> Tensor:
    CrossingCheck(batch, edge_index).finish()
    return batch.clone()


# For traced code. It returns a copy of the batch to go on with, or the compiler would drop it.
checked_batch = _library.define(
    "checked_batch(Tensor batch, Tensor edge_index) -> Tensor",
    _checked_batch,
    lambda batch, edge_index: torch.empty_like(batch),
    reads_back=True,
)
