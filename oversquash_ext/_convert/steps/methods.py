"""Makes a model's methods open and end a pass, as its call does, which counting steps needs.

As for a layer, the model's class is swapped for a subclass.
"""

import inspect
from collections.abc import Sequence
from functools import cache, wraps
from typing import Any

from torch import nn

from oversquash_ext._convert.bytecode import calls_itself, names_in_method
from oversquash_ext._convert.state.attributes import is_users_code

# A method that mentions one of these makes its passes through other methods, or trains.
_ORCHESTRATES = {"forward", "__call__", "backward", "zero_grad", "manual_backward"}


def methods_reaching(model: nn.Module, layers: Sequence[str]) -> tuple[str, ...]:
    """Names `forward`, and the other methods that may run one of the `layers`."""
    kinds = [kind for kind in type(model).__mro__ if _has_methods_of_a_model(kind)]
    holders = {name.partition(".")[0] for name in layers}
    found = []
    for name in sorted({name for kind in kinds for name in vars(kind)}):
        method = inspect.getattr_static(type(model), name)
        if not inspect.isfunction(method) or inspect.isgeneratorfunction(method):
            continue
        mentions = names_in_method(method, kinds)
        runs_layers = holders & mentions and not (_ORCHESTRATES & mentions or calls_itself(method))
        is_usual = name.startswith("__") or hasattr(nn.Module, name) or name == "reset_parameters"
        if name == "forward" or (runs_layers and not is_usual):
            found.append(name)
    return tuple(found)


def _has_methods_of_a_model(kind: type) -> bool:
    return is_users_code(kind.__module__) or kind.__module__.startswith("torch_geometric.nn.models")


def apply(model: nn.Module, methods: tuple[str, ...], context: Any) -> None:
    if methods:
        vars(model)["_oversquash_context"] = context
        model.__class__ = _subclass(type(model), methods)  # type: ignore[arg-type]


def undo(model: nn.Module) -> None:
    if vars(model).pop("_oversquash_context", None) is not None:
        model.__class__ = type(model).__base__  # type: ignore[assignment]


def _in_a_pass(name: str, method: Any) -> Any:
    @wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._oversquash_context is None:  # type(model)(...) has built a new one.
            return method(self, *args, **kwargs)
        return self._oversquash_context.run_method(self, name, method, args, kwargs)

    return run


def _blank_instance(original: type, methods: tuple[str, ...]) -> Any:
    return object.__new__(_subclass(original, methods))


@cache
def _subclass(original: Any, methods: tuple[str, ...]) -> type:
    def reduce_ex(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank_instance, (original, methods), self.__getstate__()

    members = {name: _in_a_pass(name, getattr(original, name)) for name in methods}
    members |= {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original)(
        original.__name__,
        (original,),
        members | {"__reduce_ex__": reduce_ex, "_oversquash_context": None},
    )
