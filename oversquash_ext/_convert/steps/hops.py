"""Finds the steps in a layer's own code, by watching how far its features have travelled.

A step takes them one edge further. So the reductions of one softmax, or those of several relations
side by side, are one step.
"""

import sys
import traceback
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oversquash_ext._compat.pyg import is_softmax
from oversquash_ext._compat.tensors import tree_leaves, viewed_tensor

_SCATTERS = ("scatter", "segment", "index_add", "index_reduce", "index_put")
_PRODUCTS = ("mm", "bmm", "spmm", "sparse_mm", "addmm", "baddbmm", "matmul", "rmatmul", "einsum")
_GATHERS = ("getitem", "index_select", "gather", "embedding", "take_along_dim")


def op_name(func: Any) -> str:
    return getattr(func, "__name__", "").partition(".")[0].strip("_")


def may_reduce(name: str) -> bool:
    return name in _PRODUCTS or name.startswith(_SCATTERS)


class Layout(NamedTuple):
    """`of_reductions` has the step of each op that `may_reduce`, or None if it is part of none."""

    count: int  # type: ignore[assignment]
    of_reductions: tuple[int | None, ...] = ()


class _Origin(NamedTuple):
    # For features: the edges that they have crossed. Per-edge ones have a count for each end of
    # the edges that they were gathered from, and others one under the key None.
    hops: dict[int | None, int]
    end: int | None = None  # of an index, which holds that row of an edge_index
    is_matrix: bool = False  # of a dense adjacency matrix, and what is made of it


class HopCounter(TorchFunctionMode):
    def __init__(self, features: Iterable[Tensor], matrices: Iterable[Tensor]) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary()
        self.origins.update((own, _Origin({None: 0})) for own in features)
        self.origins.update((own, _Origin({}, is_matrix=True)) for own in matrices)
        self.steps: list[int | None] = []
        self.count = 0
        self.gathering: int | None = None  # the step that the latest gather of features began

    def layout(self) -> Layout:
        steps = (None if step is None or step >= self.count else step for step in self.steps)
        return Layout(self.count, tuple(steps))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        out, name = func(*args, **(kwargs or {})), op_name(func)
        given = [own for own in tree_leaves((args, kwargs)) if isinstance(own, Tensor)]
        origins = [self.origins.get(own) or _Origin({}) for own in given]
        end = next((own.end for own in origins if own.end is not None), None)
        hops: dict[int | None, int] = {}
        for origin in origins:
            if origin.end is None:
                hops |= {key: max(count, hops.get(key, 0)) for key, count in origin.hops.items()}
        has_matrix = any(own.is_matrix for own in origins)
        if may_reduce(name):
            has_sparse = any(own.layout != torch.strided for own in given)
            hops = self._reduced(hops, end, name in _PRODUCTS and (has_matrix or has_sparse))
            if _is_in_softmax():  # Only the edges read its results, and it has a rule as a whole.
                self.steps[-1] = None
        elif name in _GATHERS and end is not None and hops:
            self.gathering = max(hops.values())
            hops = {end: self.gathering}
        for result in given[:1] if name == "setitem" else tree_leaves(out):
            if isinstance(result, Tensor):
                is_square = result.dim() > 1 and result.size(-1) == result.size(-2)
                is_matrix = has_matrix and is_square and not (hops and name in _PRODUCTS)
                self.origins[result] = _Origin(hops, _end_of(result, given, end, name), is_matrix)
                if hops and result is given[0] and (base := viewed_tensor(result)) is not None:
                    self.origins[base] = self.origins[result]  # It was changed through a view.
        return out

    def _reduced(
        self, hops: dict[int | None, int], end: int | None, is_product: bool
    ) -> dict[int | None, int]:
        crossed = [count + (key != end) for key, count in hops.items() if key is not None]
        if is_product and hops:
            crossed = [max(hops.values()) + 1]
        elif end is None or not crossed:  # Such as the count that a mean divides by.
            self.steps.append(None if end is None else self.gathering)
            return hops
        self.steps.append(max(*crossed, 1) - 1)
        self.count = max(self.count, *crossed)
        return {None: max(*crossed, hops.get(None, 0))}


def _is_in_softmax() -> bool:
    return any(is_softmax(frame) for frame, _ in islice(traceback.walk_stack(sys._getframe()), 6))


def _end_of(result: Tensor, given: list[Tensor], end: int | None, name: str) -> int | None:
    """Tells which row of an edge_index a tensor holds, by where that row began in memory."""
    if result.dtype not in (torch.int64, torch.int32) or result.layout != torch.strided:
        return None
    for own in given[:1]:
        is_pair = own.dim() == 2 and 2 in own.shape and own.dtype == result.dtype
        if is_pair and end is None and own.numel() == 2 * result.numel() and 2 not in _rows(result):
            return int(result.storage_offset() != own.storage_offset())
    is_stacked = name == "stack" or (name == "cat" and 2 in _rows(result))
    return None if is_stacked or may_reduce(name) else end


def _rows(index: Tensor) -> tuple[int, ...]:
    return tuple(index.shape[:1]) if index.dim() == 2 else ()
