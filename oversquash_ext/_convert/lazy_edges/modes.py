"""Sets torch's modes for work that runs later than the user's code asked for it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from oversquash_ext._convert.lazy_edges.expression import is_autocasting


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def recording(has_gradient: bool) -> AbstractContextManager[Any]:
    """Has autograd record a value that is kept, whatever mode its first reader is in."""
    if not has_gradient or torch.is_grad_enabled():
        return nullcontext()
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad()
