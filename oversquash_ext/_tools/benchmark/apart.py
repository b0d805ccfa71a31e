"""Keeps the user's model out of the race, though its copies' closures may still reach it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from oversquash_ext._convert.copying import trial_copy
from oversquash_ext._convert.state.attributes import preserved
from oversquash_ext._convert.state.trials import kept_out_of_copies


def copy_of(model: nn.Module) -> nn.Module:
    return trial_copy(model, kept_out_of_copies(model, keeps_runners=True, keeps_hooks=True))


@contextmanager
def left_as_it_is(model: nn.Module) -> Iterator[None]:
    """Puts back its gradients, buffers and attributes."""
    grads = [(own, own.grad) for own in model.parameters() if not nn.parameter.is_lazy(own)]
    try:
        for parameter, _ in grads:
            parameter.grad = None
        with preserved(model):
            yield
    finally:
        for parameter, grad in grads:
            parameter.grad = grad


@contextmanager
def never_called(model: nn.Module) -> Iterator[None]:
    """Raises before a part of it runs that a change could matter to: both sides would time that.

    A global hook would do, but takes the copy's layers off their fast forms.
    """
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            matters = list(module.parameters()) or hasattr(module, "propagate")
            if matters and not isinstance(module, ScriptModule):  # That takes no hooks.
                refuse = partial(_refuse, name or type(module).__name__)
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield


def _refuse(name: str, module: nn.Module, args: Any) -> None:
    raise ValueError(
        f"A copy of the model still calls '{name}' of the original, most likely from a lambda or "
        "a nested function, which cannot be copied. Make that a method of the model."
    )
