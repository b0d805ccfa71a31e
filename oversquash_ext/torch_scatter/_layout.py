"""Turns any `dim`, broadcast index or `indptr` into rows with one group number each."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext._compat.tracing import unbacked_size
from oversquash_ext.graph._checks import check_count, check_elements
from oversquash_ext.graph._csr import Segments, group, group_unchecked


def aligned(index: Tensor, shape: Sequence[int], dim: int, name: str) -> Tensor:
    """Gives `index` the dimensions of `shape`. A 1-D one runs along `dim`."""
    leading = dim if index.dim() == 1 else 0
    sizes = [*[1] * leading, *index.shape, *[1] * (len(shape) - index.dim() - leading)]
    if len(sizes) != len(shape) or any(
        a != b and a != 1 for a, b in zip(sizes, shape, strict=True)
    ):
        raise ValueError(
            f"{name} of shape {list(index.shape)} does not fit src of shape {list(shape)} "
            f"along dimension {dim}"
        )
    return index.view(sizes)


class Layout:
    """Folds into the rows each dimension along which an `aligned` index varies."""

    def __init__(self, index: Tensor, shape: Sequence[int], dim: int) -> None:
        others = [own for own in range(len(shape)) if own != dim]
        outer = [own for own in others if _varies(index, own)]
        inner = [own for own in others if own not in outer]
        for own in inner:
            index = index.narrow(own, 0, 1)
        self._order, self._dim, self._count = [*outer, dim, *inner], dim, shape[dim]
        self._outer, self._inner = [shape[own] for own in outer], [shape[own] for own in inner]
        self._slices = math.prod(self._outer)
        keys = index.permute(self._order).reshape(self._slices, index.size(dim))
        self._keys = keys.expand(self._slices, self._count)

    def groups(self, size: int | None, size_name: str) -> tuple[Segments, int]:
        """Checks the index and sorts by it. Also returns the number of groups along `dim`."""
        check_elements(self._keys.shape, "index")
        groups = group(self._keys.reshape(-1), size, "index", size_name)
        size = groups.size if size is None else size
        if not self._outer:
            return groups, size
        check_elements((self._slices, size), "the result")
        starts = torch.arange(self._slices, device=self._keys.device).unsqueeze(1) * size
        keys = groups.segment_of.view(self._keys.shape) + starts
        return group_unchecked(keys.view(-1), self._slices * size), size

    def rows(self, values: Tensor) -> Tensor:
        count = self._slices * values.size(self._dim)
        return values.permute(self._order).reshape(count, math.prod(self._inner))

    def restored(self, rows: Tensor, length: int) -> Tensor:
        back = sorted(range(len(self._order)), key=self._order.__getitem__)
        return rows.reshape(*self._outer, length, *self._inner).permute(back)

    def places(self, items: Tensor) -> Tensor:
        """Turns numbers of rows into places along `dim`, keeping one past the last for none."""
        if not self._outer:
            return items
        return (items % max(self._count, 1)).where(items < self._slices * self._count, self._count)


def _varies(index: Tensor, dim: int) -> bool:
    return index.size(dim) == 0 or (index.size(dim) != 1 and index.stride(dim) != 0)


def _index_of_offsets(indptr: Tensor, count: int | None) -> Tensor:
    size = max(indptr.size(-1) - 1, 0)
    low = high = step = 0
    if indptr.numel():
        steps = indptr.diff(prepend=indptr[..., :1])
        low, high, step = torch.stack([*indptr.aminmax(), steps.min()]).tolist()
    count = max(high, 0) if count is None else count
    if low < 0 or high > count:
        raise IndexError(f"indptr holds {low if low < 0 else high}, which is outside [0, {count}]")
    if step < 0:
        before, after = (own[steps[..., 1:] < 0][0] for own in (indptr[..., :-1], indptr[..., 1:]))
        raise ValueError(f"indptr must not fall, but goes from {int(before)} to {int(after)}")
    check_count(count, "the last entry of indptr")
    places = torch.arange(count, device=indptr.device).repeat(*indptr.shape[:-1], 1)
    index = torch.searchsorted(indptr.long().contiguous(), places, right=True) - 1
    return index.masked_fill_(index < 0, size)


def _index_of_offsets_fake(indptr: Tensor, count: Any) -> Tensor:
    count = unbacked_size() if count is None else count
    return indptr.new_empty(*indptr.shape[:-1], count, dtype=torch.int64)


# Checks `indptr`, and numbers the segment of each of `count` places, or of all up to its end. A
# place outside every segment gets the number after the last.
index_of_offsets = _library.define(
    "index_of_offsets(Tensor indptr, SymInt? count) -> Tensor",
    _index_of_offsets,
    _index_of_offsets_fake,
    reads_back=True,
)
