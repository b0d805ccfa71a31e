"""What one call asks for, and the rules in which torch_scatter's families differ."""

from typing import NamedTuple

import torch

from oversquash_ext.ops._rows import FLOAT_TYPES
from oversquash_ext.reference import accumulator

KEEPS_SHAPE = ("softmax", "log_softmax")
# By type, and by whether the family is "csr": a maximum must exceed minus this, and a minimum stay
# under it.
LIMITS = {
    (dtype, is_csr): torch.finfo(accumulator(dtype) if is_csr else dtype).max
    for dtype in FLOAT_TYPES
    for is_csr in (False, True)
}


class Request(NamedTuple):
    family: str  # "scatter", "coo" or "csr"
    kind: str  # such as "sum", "gather" or "softmax"
    option: float = 0.0  # `eps`, or `unbiased`

    @property
    def integer_rounding(self) -> str:
        return "floor" if self.family == "scatter" else "trunc"
