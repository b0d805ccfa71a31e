"""Keeps what a layer remembers of other graphs apart from its run on explicit pairs."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext.nn._arguments import unchanged_type

# SuperGATConv leaves these for its loss, and never reads them back.
_RESULTS = ("att_x", "att_y")
_SET_UP = ("__init__", "__setstate__", "reset_parameters", "initialize_parameters")
_STATELESS_BASES = ("torch.", "builtins", "torch_geometric.nn.conv.message_passing")

State = list[tuple[str, str]]  # the names of a submodule and of its attribute
_MISSING = "missing"


def find_state(layer: torch.nn.Module) -> State:
    """Attributes named as a cache, and those that a method assigns after the layer is built."""
    state = []
    for path, module in layer.named_modules():
        if module is layer or hasattr(module, "propagate"):
            named = {name for name in (*vars(module), *module._buffers) if "cache" in name.lower()}
            # A buffer that holds something is part of the checkpoint, such as a running mean.
            saved = {name for name, value in module._buffers.items() if value is not None}
            assigned = _assigned(unchanged_type(module)) - saved - {*module._parameters, *_RESULTS}
            state += [(path, name) for name in sorted(named | assigned) if name != "cached"]
    return state


def _assigned(kind: type) -> set[str]:
    return {
        instruction.argval
        for base in kind.__mro__
        if not base.__module__.startswith(_STATELESS_BASES)
        for name, method in vars(base).items()
        if inspect.isfunction(method) and name not in _SET_UP
        for instruction in dis.get_instructions(inspect.unwrap(method))
        if instruction.opname == "STORE_ATTR"
    }


def run_without_state(layer: torch.nn.Module, state: State, run: Callable[[], Any]) -> Any:
    """Empties the attributes that hold tensors, and afterwards puts back what they held."""
    saved = []
    for path, name in state:
        module = layer.get_submodule(path)
        value = getattr(module, name, _MISSING)
        saved.append((module, name, value))
        if isinstance(value, dict):
            setattr(module, name, {} if _holds_tensors(value) else dict(value))
        elif _holds_tensors(value):
            setattr(module, name, None)
    try:
        return run()
    finally:
        for module, name, value in saved:
            if value is not _MISSING:
                setattr(module, name, value)
            elif _holds_tensors(getattr(module, name, None)):
                delattr(module, name)


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return any(_holds_tensors(item) for item in value)
    return isinstance(value, Tensor) or type(value).__name__ == "SparseTensor"
