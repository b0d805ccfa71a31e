"""Writes docs/commands.md from the parsers. Run it after changing a flag."""

import argparse
import functools
from pathlib import Path
from typing import NamedTuple

from oversquash_ext import cli

from docs_support import link, table
from support import ROOT

PAGE = ROOT / "docs" / "commands.md"
GUIDES = {
    "demo": "fully-adjacent.md#the-demo",
    "doctor": "install.md",
    "diagnose": "diagnose.md",
    "compare": "compare.md#the-command",
    "tree": "tree.md",
    "tu": "tu.md",
    "qm9": "qm9.md",
    "varmisuse": "varmisuse.md",
    "varmisuse-data": "varmisuse.md#samples-from-python",
    "sweep": "training.md#sweeps",
    "report": "training.md#reports",
}
INTRODUCTION = """\
# Commands

`python python_tests/command_page.py` writes this page from the parsers. `oversquash --version`
prints the version, and every command takes `--help` and `--json`. With `--json`, it prints one
object on standard output. Progress goes to standard error.

The exit status is 0, 1 if a check or a training failed, 2 if the command could not run, or 130
after Ctrl-C."""
VALUES = {int: "integer", float: "number", Path: "path"}
SHARED = "Flags of every training"


class Flag(NamedTuple):
    names: str
    value: str
    note: str


def _flag(action):
    names = action.option_strings or [action.metavar or action.dest.upper()]
    value = ", ".join(map(str, action.choices or [VALUES.get(action.type, "text")]))
    value = "" if action.nargs == 0 else value + " ..." * (action.nargs in ("+", "*"))
    notes = [action.help % vars(action)] if action.help else []
    if action.nargs != 0 and action.default not in (None, []) and "default" not in str(notes):
        defaults = action.default if isinstance(action.default, list) else [action.default]
        notes.append(f"default: {' '.join(map(str, defaults))}")
    return Flag(", ".join(f"`{name}`" for name in names), value, "; ".join(notes))


def _flags(parser):
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            yield from _sweep_flags(action.choices)
        elif action.help != argparse.SUPPRESS and action.dest not in ("help", "json"):
            yield _flag(action)


def _sweep_flags(parsers):
    yield Flag("`EXPERIMENT`", ", ".join(parsers), "followed by any of its own flags")
    owners = {}
    for name, parser in parsers.items():
        for flag in _flags(parser):
            if flag not in _command_flags(name):
                owners.setdefault(flag, []).append(name)
    for flag, names in owners.items():
        is_common = names == [*parsers]
        yield flag if is_common else flag._replace(note=f"for {', '.join(names)}: {flag.note}")


@functools.cache
def _command_flags(name):
    cli._COMMANDS[name].add_arguments(parser := argparse.ArgumentParser())
    return list(_flags(parser))


def _sections():
    header = ["flag", "value", "note"]
    flags = {name: _command_flags(name) for name in cli._COMMANDS}
    training = [name for name in flags if any(f.names == "`--minutes`" for f in flags[name])]
    shared = [flag for flag in flags[training[0]] if all(flag in flags[name] for name in training)]
    for name, own in flags.items():
        yield f"## `oversquash {name}`"
        yield f"{cli._COMMANDS[name].__doc__} [More]({GUIDES[name]})."
        yield table(header, [flag for flag in own if name not in training or flag not in shared])
        if name in training:
            yield f"It also takes the {link(SHARED.lower(), SHARED)}."
    yield f"## {SHARED}"
    yield table(header, shared)


def page():
    contents = " · ".join(link(f"`{name}`", f"oversquash {name}") for name in cli._COMMANDS)
    presets = "Where an experiment's flag states no default, its `--preset` gives one."
    return "\n\n".join([INTRODUCTION, contents, presets, *_sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
