"""`--help` is the only reference for the flags."""

import argparse

import pytest

from oversquash_ext import cli


def flags(parser):
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for inner in action.choices.values():
                yield from flags(inner)
        elif action.nargs != 0 and action.help != argparse.SUPPRESS:
            yield action


@pytest.mark.parametrize("name", cli._COMMANDS)
def test_the_help_states_each_default(name):
    cli._COMMANDS[name].add_arguments(parser := argparse.ArgumentParser())
    for flag in flags(parser):
        if flag.default not in (None, []):
            values = flag.default if isinstance(flag.default, list) else [flag.default]
            assert f"default: {' '.join(map(str, values))}" in (flag.help or "") % vars(flag)
