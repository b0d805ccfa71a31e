"""The ops that compute a message for each edge or pair. Their references serve as they are."""

from typing import Any

from torch import Tensor

from oversquash_ext._library import onnx_form
from oversquash_ext.reference import _messages
from oversquash_ext.reference._film_sum import film_sum
from oversquash_ext.reference._gated_sum import gated_sum

onnx_form("film_sum")(film_sum)
onnx_form("gated_sum")(gated_sum)


@onnx_form("messages")
def messages(*args: Any) -> tuple[Tensor, Tensor]:
    out = _messages.messages(*args)
    return out, out.new_zeros(0)
