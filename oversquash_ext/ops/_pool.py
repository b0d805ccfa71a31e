"""Between items and their groups: the two halves of a reduction over all pairs."""

from torch import Tensor

from oversquash_ext import _native, reference
from oversquash_ext.graph._csr import Segments
from oversquash_ext.ops._aggregate_csr import aggregate_csr


def pool(x: Tensor, groups: Segments, reduce: str) -> Tensor:
    """Reduces [items, C] to [groups, C]."""
    if _native.needs_reference(x.device):
        return reference.scatter_rows(x, groups.segment_of, groups.size, reduce)
    return aggregate_csr(x, None, reduce, False, groups.as_csr(), None)


def broadcast(pooled: Tensor, groups: Segments) -> Tensor:
    """Gives each item its group's row. Unlike indexing, its gradient is bitwise repeatable."""
    if _native.needs_reference(pooled.device):
        return pooled.to(reference.accumulator(pooled.dtype))[groups.segment_of].to(pooled.dtype)
    return aggregate_csr(pooled, None, "sum", True, groups.as_csr(), None)
