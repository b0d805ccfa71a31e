"""Reads the mask that tells the real nodes of a padded batch from its padding."""

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext.graph._checks import check_dense
from oversquash_ext.graph._transfers import Readback


def as_bool_mask(mask: Tensor) -> Tensor:
    """Takes bools, or zeros and ones of any type."""
    check_dense(mask, "mask")
    return mask if mask.dtype == torch.bool else _checked_mask_op(mask.detach())


def _checked_mask(mask: Tensor) -> Tensor:
    is_real = (mask != 0).contiguous()
    is_other = is_real & (mask != 1)
    if Readback(is_other.any()).wait():
        raise ValueError(
            f"mask must hold 1 for a real node and 0 for padding, but holds "
            f"{mask[is_other][0].item()}. For an additive mask, pass mask == 0."
        )
    return is_real


_checked_mask_op = _library.define(
    "checked_mask(Tensor mask) -> Tensor",
    _checked_mask,
    lambda mask: mask.new_empty(mask.shape, dtype=torch.bool),
    reads_back=True,
)
