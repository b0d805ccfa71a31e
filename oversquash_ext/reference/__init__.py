"""Each op in plain PyTorch: its specification, and the path for devices without kernels.

These functions trust their input, and are not public. Given one of the `blocks`, a function that
lists all pairs computes only those targets, and zeros for the others.
"""

from oversquash_ext.reference import _onnx  # noqa: F401 (It registers each op's ONNX form.)
from oversquash_ext.reference._aggregate import aggregate
from oversquash_ext.reference._attention import Settings, attention, attention_with_lse
from oversquash_ext.reference._film_sum import ACTIVATIONS, film_sum
from oversquash_ext.reference._gated_sum import gated_sum
from oversquash_ext.reference._listing import blocks
from oversquash_ext.reference._messages import MessageForm, messages, result_type
from oversquash_ext.reference._radial_attention import (
    cubics,
    place_on_spline,
    radial_attention,
    spline_of,
)
from oversquash_ext.reference._scatter import accumulator, first_extremes, scatter_rows
from oversquash_ext.reference._typed_linear import typed_linear

__all__ = [
    "ACTIVATIONS",
    "MessageForm",
    "Settings",
    "accumulator",
    "aggregate",
    "attention",
    "attention_with_lse",
    "blocks",
    "cubics",
    "film_sum",
    "first_extremes",
    "gated_sum",
    "messages",
    "place_on_spline",
    "radial_attention",
    "result_type",
    "scatter_rows",
    "spline_of",
    "typed_linear",
]
