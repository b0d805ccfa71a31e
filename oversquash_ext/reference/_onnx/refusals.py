"""The ops that have no ONNX form, each with the reason in its user's terms."""

from functools import partial
from typing import Any, NoReturn

from oversquash_ext._library import onnx_form

_PADDED = "a fully-adjacent layer on a matrix `adj` searches that matrix for padding and for blocks"
_TYPED = "a relational layer on typed edges loops over the relations that the edges have"
_REASONS = {"real_nodes": _PADDED, "checked_blocks": _PADDED, "unique_keys": _TYPED}


def _refuse(reason: str, *args: Any) -> NoReturn:
    raise NotImplementedError(
        f"The model cannot be exported to ONNX: {reason}. Use torch.export, which can keep that."
    )


for name, reason in _REASONS.items():
    onnx_form(name)(partial(_refuse, reason))
