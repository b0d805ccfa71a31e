"""The edges into chosen targets, with a value for each edge and head."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext.graph._checks import check_range
from oversquash_ext.ops import scatter
from oversquash_ext.reference import accumulator

# A score may take a vector for each edge and head, so only this many are made at once.
_EDGES_AT_ONCE = 2**14


class Rows(NamedTuple):
    """`edge_index` holds the sources and then the targets. `values` is [edges, heads]."""

    edge_index: Tensor
    values: Tensor

    def totals(self) -> Tensor:
        """For each edge, the sum of the values of its target."""
        return self._by_target("sum")

    def softmax(self) -> "Rows":
        terms = Rows(self.edge_index, (self.values - self._by_target("max")).exp())
        return Rows(self.edge_index, terms.values / terms.totals())

    def _by_target(self, reduce: str) -> Tensor:
        targets, index = self.edge_index[1].unique(return_inverse=True)
        return scatter(self.values, index, 0, None, len(targets), reduce)[index]


def computed(edge_index: Tensor, values_of: Callable[[slice], Tensor]) -> Rows:
    """Asks for the values of a few edges at a time, and keeps them in 32 bits or more."""
    starts = range(0, max(edge_index.size(1), 1), _EDGES_AT_ONCE)
    values = torch.cat([values_of(slice(start, start + _EDGES_AT_ONCE)) for start in starts])
    return Rows(edge_index.long(), values.unsqueeze(-1).flatten(1).to(accumulator(values.dtype)))


def joined(parts: Sequence[Rows]) -> Rows:
    """Sorts the parts' edges by target, then by source, then by part."""
    edge_index = torch.cat([part.edge_index for part in parts], 1)
    order = edge_index[0].argsort(stable=True)
    order = order[edge_index[1, order].argsort(stable=True)]
    return Rows(edge_index[:, order], torch.cat([part.values for part in parts])[order])


def as_mask(targets: Tensor, count: int, device: torch.device, label: str) -> Tensor:
    """Marks the `targets` among `count` nodes. `label` names the layer in messages."""
    targets = targets.to(device)
    if targets.dtype == torch.bool:
        if len(targets) != count:
            raise ValueError(f"{label} has {count} targets, but their mask has {len(targets)}")
        return targets
    try:
        check_range(targets, "targets", count, "the number of targets")
    except (IndexError, ValueError) as error:
        raise type(error)(f"{label}: {error}") from None
    return torch.zeros(count, dtype=torch.bool, device=device).index_fill_(0, targets.long(), True)
