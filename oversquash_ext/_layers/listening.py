"""Lets `attention_weights` see what an attention layer hands to its kernels."""

import threading
from collections.abc import Callable
from typing import Any

import torch


class _Listener(threading.local):
    hear: Callable[..., None] | None = None


LISTENER = _Listener()


def announce(*args: Any, **options: Any) -> None:
    """Takes the arguments of `attend_parts`."""
    if not torch.compiler.is_compiling() and LISTENER.hear is not None:
        LISTENER.hear(*args, options)
