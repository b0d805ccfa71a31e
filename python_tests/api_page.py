"""Writes docs/api.md from signatures, docstrings and flags. Run it after changing one."""

import argparse
import functools
import inspect
import re
import types
import typing

import oversquash_ext as ox
from oversquash_ext import cli

from docs_support import anchor
from support import ROOT

PAGE = ROOT / "docs" / "api.md"
MODULES = (ox, ox.ops, ox.nn, ox.diagnostics, ox.rewiring)
TORCH_METHODS = ("extra_repr", "reset_parameters", "train")  # They mean what torch says.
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
        return " | ".join(map(_type, parts))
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
        text = "\n".join([f"{name}(", *(f"    {part}," for part in parts), end])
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


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in lines)


def _members(kind):
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith(ox.__name__)]
    names = dict.fromkeys(name for base in ours for name in vars(base))
    shown = [name for name in names if name == "__call__" or not name.startswith("_")]
    members = {name: getattr(kind, name) for name in shown if name not in TORCH_METHODS}
    attributes = [
        [f"`{name}`", f"`{_type(one.fget.__annotations__['return'])}`", " ".join(_prose(one))]
        for name, one in members.items()
        if isinstance(one, property)
    ]
    if attributes:
        yield _table(["attribute", "type", "note"], attributes)
    for name, one in members.items():
        if inspect.isfunction(one) or inspect.ismethod(one):
            yield _signature(f"{kind.__name__}.{name}", one)
            yield from _prose(one)


def _link(text, heading):
    return f"[{text}](#{anchor(heading)})"


def _module(module):
    yield f"## `{short_name(module)}`"
    yield from _prose(module)
    # The word keeps the anchors of `FoSR` and `fosr` apart.
    headed = {f"{'class ' * inspect.isclass(one)}`{n}`": one for n, one in public_names(module)}
    yield ", ".join(_link(f"`{one.__name__}`", heading) for heading, one in headed.items())
    for heading, target in headed.items():
        yield f"### {heading}"
        yield _signature(target.__name__, target)
        yield from _prose(target)
        if inspect.isclass(target):
            yield from _members(target)


def _flags(parser):
    for action in parser._actions:
        names = action.option_strings or [action.metavar or action.dest.upper()]
        if action.nargs == argparse.PARSER:
            yield from _sweep_flags(action.choices)
        elif action.help != argparse.SUPPRESS and not {"--help", "--json"} & {*names}:
            kind = "text" if action.type is None else action.type.__name__
            value = ", ".join(map(str, action.choices or [kind]))
            value = "" if action.nargs == 0 else value + " ..." * (action.nargs in ("+", "*"))
            yield ", ".join(f"`{n}`" for n in names), value, (action.help or "") % vars(action)


def _sweep_flags(parsers):
    yield "`EXPERIMENT`", ", ".join(parsers), "followed by any of its own flags"
    owners = {}
    for name, parser in parsers.items():
        for row in _flags(parser):
            if row not in _command_flags(name):
                owners.setdefault(row, []).append(name)
    for (flag, value, note), names in owners.items():
        yield flag, value, note if names == [*parsers] else f"for {', '.join(names)}: {note}"


@functools.cache
def _command_flags(name):
    cli._COMMANDS[name].add_arguments(parser := argparse.ArgumentParser())
    return list(_flags(parser))


def _commands():
    header = ["flag", "value", "note"]
    flags = {name: _command_flags(name) for name in cli._COMMANDS}
    training = [name for name, rows in flags.items() if any("--minutes" in r[0] for r in rows)]
    shared = [row for row in flags[training[0]] if all(row in flags[name] for name in training)]
    yield "## `oversquash`"
    yield "Every command takes `--help` and `--json`."
    for name, rows in flags.items():
        yield f"### `oversquash {name}`"
        yield from _prose(cli._COMMANDS[name])
        yield _table(header, [row for row in rows if name not in training or row not in shared])
    yield "### Flags of every training"
    yield f"These commands also take the flags below: {', '.join(f'`{n}`' for n in training)}."
    yield _table(header, shared)


def page():
    names = [*map(short_name, MODULES), "oversquash"]
    parts = [
        "# API reference",
        "`python python_tests/api_page.py` writes this page from the signatures and docstrings. "
        "`ox` is\n`oversquash_ext`, and `ox.__version__` its version. "
        "[Installing](install.md#environment-variables) has the\nenvironment variables.",
        " · ".join(_link(f"`{name}`", name) for name in names),
        *(part for module in MODULES for part in _module(module)),
        *_commands(),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
