"""Reads a layer's bytecode for the attributes that one call may write, and a later one read."""

import contextlib
import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from oversquash_ext._convert.state.attributes import Attribute, is_users_code, owners

_ENTRIES = ("forward", "__call__", "message", "aggregate", "update", "edge_update", "propagate")
_BY_NAME = {"setattr", "register_buffer", "__dict__", "vars"}
_IN_PLACE = {"setdefault", "update", "append", "extend", "insert", "add", "copy_", "fill_", "add_"}


def find_suspects(layer: nn.Module) -> list[Attribute]:
    """Errs towards too many. It skips the code of torch and PyG, whose caches are known."""
    holders, found = list(owners(layer)), []
    classes = {kind for _, owner in holders for kind in type(owner).__mro__}
    written, read, mutates = set[str](), set[str](), False
    for code in _reachable([kind for kind in classes if is_users_code(kind.__module__)]):
        texts = {
            value for value in code.co_consts if isinstance(value, str) and value.isidentifier()
        }
        for step in dis.get_instructions(code):
            if step.opname == "STORE_ATTR":
                written.add(step.argval)
            elif step.opname == "LOAD_ATTR":
                read.add(step.argval)
            mutates |= step.opname in ("STORE_SUBSCR", "STORE_SLICE")
        read |= texts
        written |= texts if _BY_NAME.intersection(code.co_names) else set()
        mutates |= bool(_IN_PLACE.intersection(code.co_names))
    for path, owner in holders:
        is_users = is_users_code(type(owner).__module__)
        for name in sorted(read):
            value = inspect.getattr_static(owner, name, None)
            value = getattr(owner, name, None) if value is None else value
            is_mutable = isinstance(value, (dict, list, set, Tensor)) and is_users
            is_weight = isinstance(value, (nn.Module, nn.Parameter, property))
            may_be_set = name in written and (is_users or hasattr(owner, name))
            if not (is_weight or name == "__dict__") and (may_be_set or (mutates and is_mutable)):
                found.append(Attribute(path, name))
    return found


def _reachable(classes: list[type]) -> Iterator[CodeType]:
    """Yields the code of the entry points, and of the user's functions that it names in turn."""
    waiting = [vars(kind).get(name) for kind in classes for name in _ENTRIES]
    seen = set()
    while waiting:
        function: Any = waiting.pop()
        function = getattr(function, "fget", None) or getattr(function, "func", function)
        function = getattr(function, "__func__", function)
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        for code in _nested(function.__code__) if is_users_code(function.__module__) else ():
            yield code
            named = [function.__globals__.get(name) for name in code.co_names]
            for kind in [*classes, *filter(inspect.isclass, named)]:
                waiting += [vars(kind)[name] for name in code.co_names if name in vars(kind)]
            waiting += filter(inspect.isfunction, named)
        waiting += filter(inspect.isfunction, _closure(function))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _nested(value)


def _closure(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            yield cell.cell_contents
