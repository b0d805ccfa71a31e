"""The pairs of a mask that differs within a `vmap`, where no value may decide a shape."""

import torch
from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.graph._csr import MeasuredSegments, extents_of, group
from oversquash_ext.graph._pairs import check_pair_count


class PairsOfSlots(Complete):
    """Keeps every slot as a node. The padding of each row is a graph of its own."""

    @classmethod
    def of(cls, mask: Tensor, self_pairs: bool) -> "PairsOfSlots":
        """`mask` is bool [B, N]."""
        rows, length = mask.shape
        row = torch.arange(rows, device=mask.device).unsqueeze(1)
        graphs = group(row.where(mask, row + rows).flatten(), 2 * rows, "mask", "its graphs")
        extents = extents_of(row.int(), length, 0)
        return cls._of(MeasuredSegments(graphs, extents, graphs.ptr.cpu()), self_pairs)

    def _all_pairs(self, limit: int, user: str) -> Tensor:
        """Lists each row's N² pairs. One that touches the padding becomes a loop there."""
        rows = self.num_graphs // 2
        length = self.num_nodes // max(rows, 1)
        check_pair_count(rows * length**2, limit, user)
        row = Complete._of_equal_sizes(rows, length, self.device, self.self_pairs)
        source, target = pairs = row._all_pairs(limit, user)
        is_real = self.batch < rows
        padding = source.where(is_real[target], target)
        return pairs.where(is_real[source] & is_real[target], padding)
