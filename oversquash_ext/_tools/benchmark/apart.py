"""Keeps the user's model out of the race, though its copies' closures may still reach it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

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
    """Raises before a part of it runs that a change could matter to: both sides would time that."""
    names = {
        id(module): name or type(module).__name__
        for name, module in model.named_modules()
        if list(module.parameters()) or hasattr(module, "propagate")
    }

    def refuse(module: nn.Module, args: Any) -> None:
        if id(module) in names:
            raise ValueError(
                f"A copy of the model still calls '{names[id(module)]}' of the original, most "
                "likely from a lambda or a nested function, which cannot be copied. Make that a "
                "method of the model."
            )

    with register_module_forward_pre_hook(refuse):
        yield
