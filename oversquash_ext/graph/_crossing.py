"""Checks that no edge joins two graphs of a batch, which would show the batch to be wrong."""

import torch
from torch import Tensor

from oversquash_ext import _library, _native
from oversquash_ext.graph._checks import check_range
from oversquash_ext.graph._transfers import Readback

# The verdicts of csrc/common/check_batch.h.
_WITHIN_GRAPH, _CROSSES_GRAPHS, _OUT_OF_RANGE = range(3)
_EDGES_IN_A_PART, _MOST_PARTS = 2048, 512


def _verdicts(batch: Tensor, edge_index: Tensor) -> Tensor:
    if not _native.has_kernels(batch.device):
        is_outside = ((edge_index < 0) | (edge_index >= batch.size(0))).any(0)
        source, target = torch.nn.functional.pad(batch, (0, 1))[edge_index * ~is_outside]
        return torch.nn.functional.pad((source != target) + _OUT_OF_RANGE * is_outside, (0, 1))
    parts = min(edge_index.size(1) // _EDGES_IN_A_PART + 1, _MOST_PARTS)
    verdicts = batch.new_empty(parts, dtype=torch.int32)
    _native.binary.check_batch(verdicts, batch.contiguous(), edge_index.contiguous())
    return verdicts


class CrossingCheck:
    """Starts the check. On a GPU, the host waits only when it asks for the result."""

    def __init__(self, batch: Tensor, edge_index: Tensor) -> None:
        self._nodes, self._edge_index = batch.size(0), edge_index
        self._verdicts = Readback(_verdicts(batch, edge_index))

    def is_ready(self) -> bool:
        return self._verdicts.is_ready()

    def worst_verdict(self) -> int:
        """Returns 0 if all edges lie within the batch's graphs."""
        return max(self._verdicts.wait().tolist())

    def finish(self) -> None:
        verdict = self.worst_verdict()
        for end in (0, 1) if verdict >= _OUT_OF_RANGE else ():
            check_range(self._edge_index[end], f"edge_index[{end}]", self._nodes, "num_nodes")
        if verdict != _WITHIN_GRAPH:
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
