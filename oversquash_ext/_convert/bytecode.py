"""Finds the user's code that a layer may run, without running it."""

import contextlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from oversquash_ext._convert.state.attributes import is_users_code

_ENTRIES = ("forward", "__call__", "message", "aggregate", "update", "edge_update", "propagate")


def names_used(module: nn.Module) -> set[str]:
    """Lists the attributes, functions and keys that the user's code in `module` mentions."""
    kinds = {kind for part in module.modules() for kind in type(part).__mro__}
    return {
        name
        for code in reachable([kind for kind in kinds if is_users_code(kind.__module__)])
        for name in (*code.co_names, *code.co_consts)
        if isinstance(name, str) and name.isidentifier()
    }


def reachable(classes: list[type]) -> Iterator[CodeType]:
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
