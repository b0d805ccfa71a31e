"""Between padded [..., N, d] tensors and the rows of their real nodes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import assume, is_exporting_onnx, is_mapped, is_traced
from oversquash_ext._convert.padded.mapped import PairsOfSlots
from oversquash_ext.graph import Complete
from oversquash_ext.graph._checks import check_same_device


class Padding:
    """The slots [..., N] of a padded batch.

    Attributes:
        mask: bool, true for a real node. It broadcasts to the slots.
        batch: [N], the graph of each slot, if every row holds several graphs.
        is_mapped: the mask differs within a `vmap`, so that no rows can be dropped.
        given_mask: the mask as the caller of `FullyAdjacent` wrote it.
        has_loops: whether the model's matrix has a self loop on each slot of padding.
    """

    given_mask: Tensor | None = None
    has_loops: Tensor | None = None

    def __init__(
        self,
        shape: Sequence[int],
        device: torch.device,
        mask: Tensor | None,
        batch: Tensor | None = None,
    ) -> None:
        self.shape, self.device, self.mask, self.batch = tuple(shape), device, mask, batch
        self.rows, self.length = math.prod(self.shape[:-1]), self.shape[-1]
        self.is_mapped = mask is not None and is_mapped(mask)
        self._real: Tensor | None = None
        self._pairs: Complete | None = None
        if mask is None:
            return
        check_same_device(mask, "mask", device, "x")
        if not self.is_mapped:
            mask = mask.expand(self.shape).reshape(self.rows, self.length)
            self._pairs = Complete.from_mask(mask)  # One wait gives the number of rows too.
            count = self._pairs.num_nodes
            if (traced := is_traced()) and is_exporting_onnx():  # It lacks nonzero_static.
                self._real = mask.flatten().nonzero().squeeze(1)
                assume(self._real.size(0) == count)
            elif traced or count < mask.numel():
                self._real = mask.flatten().nonzero_static(size=count).squeeze(1)
            else:
                self.mask = None

    def pack(self, padded: Tensor) -> Tensor:
        rows = (self.zeroed(padded) if self.is_mapped else padded).flatten(0, len(self.shape) - 1)
        return rows if self._real is None else rows.index_select(0, self._real)

    def unpack(self, rows: Tensor) -> Tensor:
        """Pads the rows with zeros."""
        if self._real is not None:
            zeros = rows.new_zeros(self.rows * self.length, *rows.shape[1:])
            rows = zeros.index_put_((self._real,), rows)
        padded = rows.unflatten(0, self.shape)
        return self.zeroed(padded) if self.is_mapped else padded

    def zeroed(self, padded: Tensor) -> Tensor:
        if self.mask is None:
            return padded
        channels = [1] * (padded.dim() - len(self.shape))
        return padded.masked_fill(~self.mask.reshape(*self.mask.shape, *channels), 0)

    def complete(self, self_pairs: bool) -> Complete:
        """Returns the pairs of the rows that `pack` gives."""
        if self.mask is not None and self.is_mapped:
            if self.batch is not None:
                raise ValueError("vmap cannot map over the masks of a matrix with several graphs")
            return PairsOfSlots.of(self.mask.expand(self.shape).reshape(self.rows, -1), self_pairs)
        if self.batch is not None:
            row = torch.arange(self.rows, device=self.device).reshape(*self.shape[:-1], 1)
            step = torch.nn.functional.pad(self.batch, (0, 1)).max() + 1
            return Complete(self.pack(row * step + self.batch), self_pairs=self_pairs)
        if self._pairs is None:
            return Complete._of_equal_sizes(self.rows, self.length, self.device, self_pairs)
        return self._pairs._with_self_pairs(self_pairs)


def aligned(mask: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Gives a mask the dimensions of the slots [..., N]. None if it fits in no way, or in two."""
    *leading, length = shape
    sizes = list(mask.shape)
    if len(sizes) > min(2, len(shape)) and sizes[-1] == 1 and sizes[-2] == length:
        sizes.pop()
    if not sizes or sizes.pop() != length:
        return None
    while len(sizes) > len(leading):
        ones = [place for place, size in enumerate(sizes) if size == 1]
        if not ones:
            return None
        sizes.pop(ones[0])
    missing = [1] * (len(leading) - len(sizes))
    fitting = [
        own
        for own in (sizes + missing, missing + sizes)
        if all(size == 1 or size == full for size, full in zip(own, leading, strict=True))
    ]
    if not fitting or any(one != other for one, other in zip(fitting[0], fitting[-1], strict=True)):
        return None
    return mask.reshape(*fitting[0], length)


def misfit(mask: Tensor, shape: Sequence[int]) -> ValueError:
    hint = ". Give it a dimension of size 1 for each that shares it." * (len(shape) > 2)
    return ValueError(f"mask must have shape {list(shape)}, not {list(mask.shape)}{hint}")


def on_first(change: Callable[[Tensor], Tensor], out: Any) -> Any:
    """Changes the nodes in a layer's result: all of it, or the first of several."""
    if type(out) in (tuple, list) and out:
        return type(out)([on_first(change, out[0]), *out[1:]])
    return change(out) if isinstance(out, Tensor) else out
