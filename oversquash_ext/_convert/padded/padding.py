"""Between padded [B, N, d] tensors and the rows of their real nodes."""

import torch
from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.graph._checks import check_same_device
from oversquash_ext.graph._complete import check_mask
from oversquash_ext.graph._pairs import check_pair_count


class Padding:
    def __init__(self, x: Tensor, mask: Tensor | None) -> None:
        self.graphs, self.length = x.size(0), x.size(1)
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
            self._pairs = Complete.from_mask(mask)  # One wait gives the number of rows too.
            self.real = mask.flatten().nonzero_static(size=self._pairs.num_nodes).squeeze(1)

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.real is None else rows.index_select(0, self.real)

    def unpack(self, rows: Tensor) -> Tensor:
        """Pads the rows with zeros."""
        if self.real is not None:
            zeros = rows.new_zeros(self.graphs * self.length, *rows.shape[1:])
            rows = zeros.index_put_((self.real,), rows)
        return rows.unflatten(0, (self.graphs, self.length))

    def zeroed(self, padded: Tensor) -> Tensor:
        return self.unpack(self.pack(padded))

    def matrix(self, pairs: Complete, max_pairs: int, label: str) -> Tensor:
        """Returns the bool adjacency matrix [B, N, N] of `pairs`, which join the real nodes."""
        check_pair_count(self.graphs * self.length**2, max_pairs, label)
        graph = self.unpack(pairs.batch + 1)
        joined = (graph.unsqueeze(1) == graph.unsqueeze(2)) & (graph > 0).unsqueeze(1)
        is_loop = torch.eye(self.length, dtype=torch.bool, device=self.device)
        return joined if pairs.self_pairs else joined & ~is_loop

    def complete(self, self_pairs: bool) -> Complete:
        if self._pairs is None:
            return Complete._of_equal_sizes(self.graphs, self.length, self.device, self_pairs)
        return self._pairs._with_self_pairs(self_pairs)
