"""Between padded [B, N, d] tensors and the rows of their real nodes."""

import torch
from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.graph._checks import check_same_device
from oversquash_ext.graph._complete import check_mask
from oversquash_ext.graph._csr import can_check_later


class Padding:
    def __init__(self, x: Tensor, mask: Tensor | None) -> None:
        self.graphs, self.slots = x.size(0), x.size(1)
        self.device = x.device
        self.real: Tensor | None = None
        self._pairs: Complete | None = None
        if mask is not None:
            check_mask(mask)
            check_same_device(mask, "mask", x.device, "x")
            if mask.shape != x.shape[:2]:
                raise ValueError(
                    f"mask must have shape {list(x.shape[:2])}, not {list(mask.shape)}"
                )
            if can_check_later(mask):  # One wait for the sizes serves the count of rows too.
                self._pairs = Complete.from_mask(mask)
                self.real = mask.flatten().nonzero_static(size=self._pairs.num_nodes).squeeze(1)
            else:
                self.real = mask.flatten().nonzero().squeeze(1)

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.real is None else rows.index_select(0, self.real)

    def unpack(self, rows: Tensor) -> Tensor:
        """The padding gets zeros."""
        if self.real is not None:
            zeros = rows.new_zeros(self.graphs * self.slots, *rows.shape[1:])
            rows = zeros.index_put_((self.real,), rows)
        return rows.unflatten(0, (self.graphs, self.slots))

    def complete(self, self_pairs: bool) -> Complete:
        if self.real is None:
            return Complete._of_equal_sizes(self.graphs, self.slots, self.device, self_pairs)
        if self._pairs is not None:
            return self._pairs._with_self_pairs(self_pairs)
        numbers = torch.arange(self.graphs, device=self.device).unsqueeze(1)
        batch = self.pack(numbers.expand(self.graphs, self.slots))
        return Complete(batch, self.graphs, self_pairs=self_pairs)
