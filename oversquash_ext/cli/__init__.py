"""The `oversquash` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.output import all_printable, printable
from oversquash_ext._native import __version__
from oversquash_ext._tools.compare import command as compare
from oversquash_ext._tools.demo import command as demo
from oversquash_ext._tools.diagnose import command as diagnose
from oversquash_ext._tools.doctor import command as doctor
from oversquash_ext.cli import _sweep
from oversquash_ext.experiments import _report_command
from oversquash_ext.experiments.varmisuse import _data_command as varmisuse_data
from oversquash_ext.training import _ranks as ranks

# Each has `add_arguments(parser)`, `run(options) -> report` and `describe(report) -> lines`.
_COMMANDS = {
    "demo": demo,
    "doctor": doctor,
    "diagnose": diagnose,
    "compare": compare,
    **_sweep.EXPERIMENTS,
    "varmisuse-data": varmisuse_data,
    "sweep": _sweep,
    "report": _report_command,
}
_STATUSES = (
    "The exit status is 0, 1 if a check or a training failed, 2 if the command could not run, "
    "or 130 after Ctrl-C."
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="oversquash",
        description="Fully-adjacent graph layers for PyTorch.",
        epilog=_STATUSES,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"oversquash-ext {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
        module.add_arguments(subparser)
    options = parser.parse_args(arguments)

    command = _COMMANDS[options.command]
    try:
        report = command.run(options)
        if ranks.is_first():
            as_json = json.dumps(report, allow_nan=False) if options.json else None
            _print_result(as_json or "\n".join(command.describe(all_printable(report))))
    except (UserError, OSError) as error:
        return _fail(options.command, str(error), 2)
    except (MemoryError, torch.OutOfMemoryError) as error:
        return _fail(options.command, f"out of memory. {error}", 2)
    except KeyboardInterrupt:
        return _fail(options.command, "interrupted", 130)
    if "error" in report:
        return _fail(options.command, report["error"], 1)
    return 0 if report["ok"] else 1


def _print_result(text: str) -> None:
    try:
        print("\n".join(map(printable, text.split("\n"))), flush=True)
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # Or Python tries again as it exits.
        raise UserError(f"cannot write to standard output: {error.strerror}") from error


def _fail(command: str, message: str, status: int) -> int:
    print(f"oversquash {command}: {printable(message)}", file=sys.stderr)
    return status
