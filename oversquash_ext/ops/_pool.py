"""Between items and their groups: the two halves of a reduction over all pairs."""

from torch import Tensor

from oversquash_ext import _native, reference
from oversquash_ext.graph._links import Groups
from oversquash_ext.ops._aggregate_links import aggregate_links


def pool(x: Tensor, groups: Groups, reduce: str) -> Tensor:
    """Reduces [items, C] to [groups, C]."""
    if _native.needs_reference(x.device):
        return reference.scatter_rows(x, groups.group_of, groups.size, reduce)
    return aggregate_links(x, groups.links(), reduce)


def broadcast(pooled: Tensor, groups: Groups) -> Tensor:
    """Gives each item its group's row. Unlike indexing, its gradient is bitwise repeatable."""
    if _native.needs_reference(pooled.device):
        return pooled.to(reference.accumulator(pooled.dtype))[groups.group_of].to(pooled.dtype)
    return aggregate_links(pooled, groups.links(), "sum", transposed=True)
