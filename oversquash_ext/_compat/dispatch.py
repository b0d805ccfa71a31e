"""Talks to torch's dispatcher and to autograd."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function, has_torch_function_unary

from oversquash_ext._compat.tensors import saved_tensor_hook

# Within this context, a registered op skips its autograd kernel.
below_autograd = torch._C._AutoDispatchBelowAutograd
# A context that turns forward-mode derivatives on or off. torch turns them off inside a `jvp`.
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled

# The other names only buy speed. Without one of them, every call goes through the dispatcher.
try:
    _keys_of, _included_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
    is_profiling = torch._C._autograd._profiler_enabled
    _version_of = Tensor._version.__get__  # type: ignore[attr-defined]
    # The dispatch keys that would only pass a call on to our kernel.
    _PLAIN_KEYS = reduce(
        operator.or_,
        (
            torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
            for name in (
                *("CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA"),
                *("ADInplaceOrView", "BackendSelect"),
            )
        ),
    )
except AttributeError:
    _PLAIN_KEYS, is_profiling = 0, lambda: True
_HIDES_LEVEL = not hasattr(forward_ad, "_current_level")
with torch.inference_mode(False):
    _NO_DATA = torch.empty(0, device="cpu")
# Ruling these out is quicker than asking whether they are tensors.
_OPTION_TYPES = frozenset({type(None), str, bool, int, float})


def is_eager(args: tuple[Any, ...]) -> bool:
    """Whether no mode, tracer, transform or special tensor would see a call with `args`.

    It looks inside tuples. A graph's index arrays are made together, so the first stands for all.
    """
    # Asked of a plain tensor, has_torch_function tells whether a mode is on.
    if torch.compiler.is_compiling() or not _PLAIN_KEYS or has_torch_function((_NO_DATA,)):
        return False
    tensors = []
    for arg in args:
        if type(arg) in _OPTION_TYPES:
            continue
        if isinstance(arg, Tensor):
            tensors.append(arg)
        elif isinstance(arg, tuple):
            for part in arg:
                if type(part) not in _OPTION_TYPES and isinstance(part, Tensor):
                    tensors.append(part)
                    if part.dtype is torch.int32:
                        break
    keys = _included_keys().raw_repr()
    for tensor in tensors:
        keys |= _keys_of(tensor).raw_repr()
    return not (keys & ~_PLAIN_KEYS or has_torch_function(tensors))


def is_plain(tensor: Tensor) -> bool:
    """`is_eager` for one tensor that carries no tangent, in a third of the time."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or not _PLAIN_KEYS
        or has_torch_function_unary(tensor)
        or (_included_keys().raw_repr() | _keys_of(tensor).raw_repr()) & ~_PLAIN_KEYS
        or may_carry_tangents()
    )


def is_unobserved(tensor: Tensor) -> bool:
    """`is_plain`, where neither a profiler nor a hook on saved tensors would notice a shortcut.

    Checkpointing is such a hook. Its replay must save what the first run did, under any mode.
    """
    return is_plain(tensor) and not is_profiling() and saved_tensor_hook() is None


def may_carry_tangents() -> bool:
    """False where forward-mode differentiation is known to be off."""
    return _HIDES_LEVEL or forward_ad._current_level >= 0


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply` for eager tensors, which need no unwrapping or binding."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def watch(tensor: Tensor) -> Callable[[], bool] | None:
    """Returns a test of whether `tensor` has been changed in place since, if torch can tell."""
    if not _PLAIN_KEYS or type(tensor) is not Tensor or tensor.is_inference():
        return None
    counter = tensor.detach()
    counter.data = _NO_DATA  # It still shares the version, but holds no memory.
    version = _version_of(counter)
    return lambda: _version_of(counter) != version
