"""Finds the user's code that a layer may run, without running it."""

import ast
import contextlib
import dis
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from torch import nn

from oversquash_ext._convert.state.attributes import is_users_code

_ENTRIES = ("forward", "__call__", "message", "aggregate", "update", "edge_update", "propagate")
_REDUCTIONS = (
    *("propagate", "scatter", "segment", "index_add", "index_reduce", "index_put", "aggregate"),
    *("mm", "bmm", "spmm", "matmul", "einsum"),
)


def names_used(module: nn.Module) -> set[str]:
    """Lists the attributes, functions and keys that the user's code in `module` mentions."""
    return {
        name
        for code in _users_code(module)
        for name in (*code.co_names, *code.co_consts)
        if isinstance(name, str) and name.isidentifier()
    }


def names_in_method(method: Any, classes: list[type]) -> set[str]:
    """Lists what a method mentions, and the methods of `classes` that it names in turn."""
    codes = [*_nested(inspect.unwrap(method).__code__), *reachable(classes, [method])]
    return {name for code in codes for name in code.co_names}


def calls_itself(method: Any) -> bool:
    """Whether a method is known to have `self(...)`."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError):
        return False
    called = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(isinstance(own, ast.Name) and own.id == "self" for own in called)


def may_repeat_reductions(module: nn.Module) -> bool:
    """Whether its code has a loop, two reductions, or two calls of one helper. PyG's may."""
    kinds = {kind for part in module.modules() for kind in type(part).__mro__}
    pygs = {own for own in kinds if own.__module__.startswith("torch_geometric.")}
    if any(hasattr(own, "propagate") and own.__name__ != "MessagePassing" for own in pygs):
        return True
    codes = list(_users_code(module))
    found = [own for code in codes for own in dis.get_instructions(code)]
    names = [own.argval for own in found if isinstance(own.argval, str) and "LOAD" in own.opname]
    helpers = {code.co_name for code in codes} | {name for name, _ in module.named_children()}
    reductions = sum(name.startswith(_REDUCTIONS) for name in names)
    reductions += sum(own.argrepr == "@" for own in found)
    calls_twice = any(names.count(name) > 1 for name in helpers)
    return reductions > 1 or calls_twice or any("BACKWARD" in own.opname for own in found)


def may_change_in_place(module: nn.Module) -> bool:
    """Whether the user's code has an assignment such as `x += y`, or calls such as `x.add_(y)`."""
    for own in (one for code in _users_code(module) for one in dis.get_instructions(code)):
        is_assignment = own.opname == "BINARY_OP" and own.argrepr.endswith("=")
        if is_assignment or own.opname.startswith(("STORE_SUBSCR", "STORE_SLICE")):
            return True
    return any(name.endswith("_") and not name.endswith("__") for name in names_used(module))


def _users_code(module: nn.Module) -> Iterator[CodeType]:
    kinds = {kind for part in module.modules() for kind in type(part).__mro__}
    return reachable([kind for kind in kinds if is_users_code(kind.__module__)])


def reachable(classes: list[type], entries: Sequence[Any] = ()) -> Iterator[CodeType]:
    """Yields the code of the entry points, and of the user's functions that it names in turn."""
    waiting = list(entries) or [vars(kind).get(name) for kind in classes for name in _ENTRIES]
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
