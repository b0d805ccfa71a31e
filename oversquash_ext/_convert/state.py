"""Keeps what a layer remembers of other graphs apart from its run on explicit pairs."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.arguments import unchanged_type

# SuperGATConv leaves these for its loss, and never reads them back.
_RESULTS = ("att_x", "att_y")
_ENTRIES = ("forward", "message", "aggregate", "update", "edge_update")
_STATELESS_BASES = ("torch.", "builtins", "torch_geometric.nn.conv.message_passing")
_MISSING = "missing"

State = list[tuple[str, str]]  # the names of a submodule and of its attribute


def find_state(layer: torch.nn.Module) -> State:
    """Attributes that are named as a cache, and those that a forward pass may assign."""
    state = []
    for path, module in layer.named_modules():
        if module is layer or hasattr(module, "propagate"):
            named = {name for name in (*vars(module), *module._buffers) if "cache" in name.lower()}
            # A buffer that holds something is part of the checkpoint, such as a running mean.
            saved = {name for name, value in module._buffers.items() if value is not None}
            assigned = _assigned(unchanged_type(module)) - saved - set(_RESULTS)
            state += [(path, name) for name in sorted(named | assigned) if name != "cached"]
    return state


def _assigned(kind: type) -> set[str]:
    """Reads the code of `forward`, and of the methods that it mentions in turn."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith(_STATELESS_BASES)]
    assigned, seen, waiting = set(), set(), list(_ENTRIES)
    while waiting:
        name = waiting.pop()
        methods = [] if name in seen else [vars(base).get(name) for base in bases]
        seen.add(name)
        for method in filter(inspect.isfunction, methods):
            code = inspect.unwrap(method).__code__
            waiting += code.co_names
            steps = dis.get_instructions(code)
            assigned |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return assigned


def run_without_state(layer: torch.nn.Module, state: State, run: Callable[[], Any]) -> Any:
    """Empties the attributes that hold tensors, and afterwards puts back what they held."""
    saved = []
    for path, name in state:
        module = layer.get_submodule(path)
        before = getattr(module, name, _MISSING)
        saved.append((module, name, before))
        if isinstance(before, dict):
            setattr(module, name, {} if _holds_tensors(before) else dict(before))
        elif _holds_tensors(before):
            setattr(module, name, None)
    try:
        return run()
    finally:
        for module, name, before in saved:
            if not _is_of_a_graph(name, before, getattr(module, name, _MISSING)):
                continue
            if before is not _MISSING:
                setattr(module, name, before)
            elif hasattr(module, name):
                delattr(module, name)


def _is_of_a_graph(name: str, before: Any, after: Any) -> bool:
    """A counter is not, and neither is a module or a parameter that the first call made."""
    is_new_number = before is None and isinstance(after, (int, float))
    return "cache" in name.lower() or is_new_number or _holds_tensors([before, after])


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return any(_holds_tensors(item) for item in value)
    if isinstance(value, Tensor):
        return not isinstance(value, torch.nn.Parameter)
    return type(value).__name__ == "SparseTensor"
