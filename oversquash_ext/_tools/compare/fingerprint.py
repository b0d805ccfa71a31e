"""A digest of code and of all that it refers to, which is the same in every process.

A pickle will not do: it holds an importable function by its name alone, and others with their line
numbers and random ids.
"""

import copyreg
import dis
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from oversquash_ext._compat.pyg import is_generated_member, is_generated_module

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
_OURS = ("torch", "torch_geometric", "numpy", "oversquash_ext")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})


def fingerprint(value: object) -> str:
    """Follows the user's functions and classes into their code, closures and globals."""
    digest, waiting = hashlib.sha256(), [value]
    seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no id is reused.
    while waiting:
        value = waiting.pop()
        if type(value) in _PLAIN:
            digest.update(f"{value!r},".encode(errors="backslashreplace"))
        elif type(value) in (tuple, frozenset):  # Whether equal ones are one object is chance.
            waiting += _parts(value)
        elif id(value) in seen:
            digest.update(f"@{seen[id(value)][0]},".encode())
        else:
            seen[id(value)] = len(seen), value
            waiting += _parts(value)
    return digest.hexdigest()


def is_installed(module_name: str | None) -> bool:
    """Whether a module is a library, and not code that the user is working on."""
    package = (module_name or "").partition(".")[0]
    file = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    is_standard = package in sys.stdlib_module_names or package in _OURS
    return is_standard or file.startswith(_INSTALLED) or is_generated_module(module_name or "")


def _parts(value: Any) -> list[Any]:
    match value:
        case Tensor() if is_lazy(value):
            return ["lazy"]
        case Tensor() if value.layout != torch.strided:
            value = value.detach().to_sparse_coo().coalesce()
            return [value.indices(), value.values(), repr(value.shape)]
        case Tensor():
            flat = torch.empty(value.numel(), dtype=value.dtype)
            content = flat.copy_(value.detach().flatten()).view(torch.uint8).numpy().data
            kind = f"{value.dtype} {value.shape} {value.requires_grad}"
            return [kind, hashlib.sha256(content).digest()]
        case np.ndarray() if not value.dtype.hasobject:
            return [f"{value.dtype} {value.shape}", hashlib.sha256(value.tobytes()).digest()]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        case FunctionType():
            return _of_function(value)
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case type():
            return _of_class(value)
        case ModuleType():
            return _library_name(value.__name__, "")
        case RemovableHandle():  # Its id counts all hooks ever made.
            return []
        case torch.fx.GraphModule():  # Its graph holds addresses, and says no more than its code.
            own = [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
            return [value.code, *value.named_children(), *own]
        case torch.nn.Module():
            return [type(value), *_of_module(value)]
        case set() | frozenset():
            return sorted(map(fingerprint, value))
        case _ if type(value) in (list, tuple):
            return [len(value), *value]
        case _ if type(value) is dict:
            return [len(value), *value, *value.values()]
    return _of_object(value)


def _library_name(module: str | None, name: str) -> list[Any]:
    """A run may resume under another torch. Any other library may hold the user's own model."""
    package = (module or "").partition(".")[0]
    file = Path(getattr(sys.modules.get(module or ""), "__file__", None) or "")
    is_read = package not in _OURS and str(file).startswith(_INSTALLED) and file.suffix == ".py"
    return [module, name, file.read_bytes() if is_read and file.is_file() else None]


def _of_function(function: FunctionType) -> list[Any]:
    code, home = function.__code__, function.__globals__
    held = [_content(cell) for cell in function.__closure__ or ()]
    if is_installed(home.get("__name__")):
        # A decorator's wrapper holds the user's function.
        return [*_library_name(home.get("__name__"), code.co_qualname), *held]
    names = sorted(set(_names_in(code)))
    used = {name: home[name] for name in names if name in home and not name.startswith("__")}
    imported = list(map(_source_of, _imports_in(code)))
    members, modules = [], [own for own in (*used.values(), *held) if isinstance(own, ModuleType)]
    for module in modules:
        if not is_installed(module.__name__):
            found = [vars(module)[name] for name in names if name in vars(module)]
            modules += [own for own in found if isinstance(own, ModuleType) and own not in modules]
            members += found
    return [code, function.__defaults__, function.__kwdefaults__, held, used, members, imported]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not yet assigned.
        return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _imports_in(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]


def _source_of(module: str) -> bytes | None:
    """The text of a module of the user's that a function imports only when it runs."""
    if module.partition(".")[0] in (*_OURS, *sys.stdlib_module_names):
        return None
    with suppress(ImportError, ValueError, OSError):
        spec = importlib.util.find_spec(module)
        return Path(spec.origin).read_bytes() if spec and spec.origin else None
    return None


def _of_class(kind: type) -> list[Any]:
    if is_installed(kind.__module__):
        return _library_name(kind.__module__, kind.__qualname__)
    members = {
        name: member
        for name, member in vars(kind).items()
        if (callable(member) or not name.startswith("__")) and not is_generated_member(name, member)
    }
    return [kind.__name__, kind.__bases__, dict(sorted(members.items()))]


def _of_module(module: torch.nn.Module) -> Iterator[Any]:
    weights = dict(module.named_parameters(recurse=False))
    is_unset = any(map(is_lazy, weights.values()))  # Its bias then holds what memory held before.
    for name, value in vars(module).items():
        if is_unset and isinstance(value, dict) and value.keys() >= weights.keys():
            yield [(key, is_lazy(own) or repr(own.shape)) for key, own in weights.items()]
        elif "hook" in name and isinstance(value, Mapping):  # Their keys count all hooks ever made.
            if value:
                yield from (name, list(value.values()))
        elif not is_generated_member(name, value):
            yield from (name, value)


def _of_object(value: Any) -> list[Any]:
    """What a pickle would hold of it."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # A lock, a file, a generator: each raises its own way.
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [type(value), reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
