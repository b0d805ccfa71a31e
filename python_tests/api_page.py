"""Writes docs/api.md from signatures and docstrings. Run it after changing one."""

import inspect
import re
import types
import typing

import oversquash_ext as ox

from docs_support import link, table
from support import ROOT

PAGE = ROOT / "docs" / "api.md"
MODULES = (ox, ox.ops, ox.torch_scatter, ox.nn, ox.diagnostics, ox.rewiring)
TORCH_METHODS = ("extra_repr", "reset_parameters", "train")  # They mean what torch says.
SHORT_TYPES = {
    "AnyGraph": "Adjacency | Complete | EdgesAndPairs | Tensor",
    "Features": "Tensor | tuple[Tensor, Tensor | None]",
}
WIDTH = 100


def short_name(module):
    return module.__name__.replace(ox.__name__, "ox")


def public_names(module):
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return [(f"{short_name(module)}.{name}", one) for name, one in members.items() if callable(one)]


def _type(hint):
    """Without module names, and unlike `repr` the same in every version of Python and torch."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, list):
        return f"[{', '.join(map(_type, hint))}]"
    if origin in (typing.Union, types.UnionType):
        union = " | ".join(map(_type, parts))
        return {long: short for short, long in SHORT_TYPES.items()}.get(union, union)
    if origin is not None:
        return origin.__name__ + _type(list(parts))
    if isinstance(hint, str):
        return hint
    return {None: "None", type(None): "None", ...: "..."}.get(hint) or hint.__name__


def _literal(value):
    return f'"{value}"' if isinstance(value, str) else repr(value)


def _signature(name, target):
    signature, parts = inspect.signature(target), []
    for one in signature.parameters.values():
        if one.kind is one.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if one.name != "self":
            stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
            default = "" if one.default is one.empty else f" = {_literal(one.default)}"
            parts.append(f"{stars}{one.name}: {_type(one.annotation)}{default}")
    end = ")" if inspect.isclass(target) else f") -> {_type(signature.return_annotation)}"
    text = f"{name}({', '.join(parts)}{end}"
    if len(text) > WIDTH:
        packed = f"    {', '.join(parts)}"
        lines = [packed] if len(packed) <= WIDTH else [f"    {part}," for part in parts]
        text = "\n".join([f"{name}(", *lines, end])
    return f"```text\n{text}\n```"


def _prose(target):
    """The docstring as Markdown. An inherited one may be torch's, so it does not count."""
    paragraphs = inspect.cleandoc(target.__doc__ or "").split("\n\n")
    for paragraph in filter(None, paragraphs):
        title, _, body = paragraph.partition(":\n")
        if title == "Args":
            entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
            yield "\n".join(
                f"- `{names.replace(', ', '`, `')}`: {' '.join(text.split())}"
                for names, text in entries
            )
        elif title == "Returns":
            yield f"Returns {' '.join(body.split())}"
        else:
            yield paragraph


def _members(kind):
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith(ox.__name__)]
    names = dict.fromkeys(name for base in ours for name in vars(base))
    shown = [name for name in names if name == "__call__" or not name.startswith("_")]
    members = {name: getattr(kind, name) for name in shown if name not in TORCH_METHODS}
    attributes = [
        ": ".join([f"- `{name}` (`{_type(one.fget.__annotations__['return'])}`)", *_prose(one)])
        for name, one in members.items()
        if isinstance(one, property)
    ]
    if attributes:
        yield "Attributes:"
        yield "\n".join(attributes)
    for name, one in members.items():
        if inspect.isfunction(one) or inspect.ismethod(one):
            yield _signature(f"{kind.__name__}.{name}", one)
            yield from _prose(one)


def _module(module):
    yield f"## `{short_name(module)}`"
    yield from _prose(module)
    # The word keeps the anchors of `FoSR` and `fosr` apart.
    headed = {f"{'class ' * inspect.isclass(one)}`{n}`": one for n, one in public_names(module)}
    yield ", ".join(link(f"`{one.__name__}`", heading) for heading, one in headed.items())
    for heading, target in headed.items():
        yield f"### {heading}"
        yield _signature(target.__name__, target)
        yield from _prose(target)
        if inspect.isclass(target):
            yield from _members(target)


def page():
    parts = [
        "# API reference",
        "`python python_tests/api_page.py` writes this page from the signatures and docstrings. "
        "`ox` is\n`oversquash_ext`, and `ox.__version__` its version. "
        "[Commands](commands.md) has the flags of `oversquash`.",
        " · ".join(link(f"`{name}`", name) for name in map(short_name, MODULES)),
        "The signatures shorten two types:",
        table(["name", "stands for"], [[f"`{k}`", f"`{v}`"] for k, v in SHORT_TYPES.items()]),
        *(part for module in MODULES for part in _module(module)),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
