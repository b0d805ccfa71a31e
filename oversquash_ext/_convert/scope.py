"""State that lives while `model(...)` runs, and only in that thread."""

import threading
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


class Scope(ABC):
    """Shared by a model's hooks and its changed layers, and copied and pickled along with them.

    State left on a module would be read by a checkpointed layer that is recomputed after another
    batch has passed through.
    """

    def __init__(self) -> None:
        self.local = threading.local()
        self.handles: list[RemovableHandle] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, local=threading.local())

    def attach(self, model: torch.nn.Module) -> None:
        self.handles.append(model.register_forward_pre_hook(self.enter, with_kwargs=True))
        self.handles.append(model.register_forward_hook(self.leave, always_call=True))

    def detach(self) -> None:
        for handle in self.handles:
            handle.remove()

    @abstractmethod
    def enter(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's pre-hook. It sets `local.call`."""

    def leave(self, model: torch.nn.Module, args: Any, output: Any) -> None:
        self.local.call = None

    def current(self) -> Any:
        return getattr(self.local, "call", None)


def scopes_of(model: torch.nn.Module, nested: bool = True) -> list[Scope]:
    """Those attached to the model and, if `nested`, to any part of it."""
    modules = model.modules() if nested else [model]
    hooks = (hook for module in modules for hook in module._forward_pre_hooks.values())
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    return [owner for owner in owners if isinstance(owner, Scope)]
