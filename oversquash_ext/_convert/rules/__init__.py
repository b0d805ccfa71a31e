"""The ops of torch that lazy tensors answer without being computed, in a file for each kind."""

from oversquash_ext._convert.rules import (  # noqa: F401 (Each adds to RULES.)
    channels,
    factories,
    indexing,
    linear,
    pointwise,
    scatter,
    softmax,
    torch_scatter,
    training,
    views,
)
from oversquash_ext._convert.rules.common import RULES

__all__ = ["RULES"]
