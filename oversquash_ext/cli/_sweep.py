"""Run an experiment over a grid of flags and seeds, on local processes or a Dask cluster."""

import argparse
import copy
import itertools
import math
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError, check_range
from oversquash_ext._common.output import table
from oversquash_ext.experiments.qm9 import _command as qm9
from oversquash_ext.experiments.tree import _command as tree
from oversquash_ext.experiments.tu import _command as tu
from oversquash_ext.experiments.varmisuse import _command as varmisuse
from oversquash_ext.training import _command as training
from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training._sweep import Job, sweep
from oversquash_ext.training._task import Settings

EXPERIMENTS = {"tree": tree, "tu": tu, "qm9": qm9, "varmisuse": varmisuse}
MAX_RUNS = 10_000


class _GridParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"--grid: {message}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    experiments = parser.add_subparsers(dest="experiment", required=True)
    for name, module in EXPERIMENTS.items():
        subparser = experiments.add_parser(name, help=module.__doc__, allow_abbrev=False)
        add = subparser.add_argument_group("the sweep").add_argument
        add(
            "--grid",
            nargs="+",
            action="extend",
            default=[],
            metavar="FLAG=A,B",
            help="such as depth=2,3 fa=false,true; every combination runs",
        )
        if hasattr(module, "TABLES"):
            add(
                "--table",
                type=int,
                choices=module.TABLES,
                help="the grid of a table of the paper, less the flags that are given",
            )
        add("--seeds", nargs="+", type=int, default=[], metavar="SEED")
        add("--workers", type=int, default=1, help="local processes; default: 1")
        add("--dask", metavar="ADDRESS", help="a Dask scheduler, whose workers all see --out")
        add("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object")
        module.add_arguments(subparser)


def run(options: argparse.Namespace) -> Record:
    if ranks.is_launched():
        raise UserError("torchrun is for one run; a sweep starts its own workers")
    check_range("workers", options.workers, 1, 1024)
    root = options.out or training.RUNS
    runs = sweep(_plan(options, root.absolute()), options.workers, options.dask, options.quiet)
    return {"ok": all(row["status"] != "failed" for row in runs), "folder": str(root), "runs": runs}


def _plan(options: argparse.Namespace, root: Path) -> list[Job]:
    """Configures every run first, so that a mistake shows before any training."""
    module, parser = EXPERIMENTS[options.experiment], _GridParser(allow_abbrev=False)
    module.add_arguments(parser)
    seeds = [f"seed={','.join(map(str, options.seeds))}"] if options.seeds else []
    flags_of = {}
    for flag, axis in map(_axis, [*options.grid, *seeds]):
        if flag in flags_of:
            raise UserError(f"--grid varies {flag} twice")
        flags_of[flag] = axis
    if getattr(options, "table", None) is not None:
        for flag, axis in map(_axis, module.TABLES[options.table]):
            if getattr(options, flag[2:]) is None:
                flags_of.setdefault(flag, axis)
    axes = list(flags_of.values())
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise UserError(f"the grid has {count:,} runs, and the limit is {MAX_RUNS:,}")
    jobs = {}
    for flags in itertools.product(*axes):
        own = parser.parse_args(list(itertools.chain(*flags)), copy.copy(options))
        run = module.configure(own)
        settings = replace(Settings(**training.given(own, Settings)), quiet=True)
        jobs[run.name] = Job(run, root / run.name, settings)
    return list(jobs.values())


def _axis(text: str) -> tuple[str, list[list[str]]]:
    """The flag, and the arguments for each of its values. A switch is `true` or `false`."""
    name, _, values = (part.strip() for part in text.partition("="))
    if not name or not values:
        raise UserError(f"--grid takes FLAG=A,B, such as depth=2,3, and not {text!r}")
    flag = f"--{name.replace('_', '-')}"
    if flag[2:].replace("-", "_") in ("out", *vars(Settings())):
        raise UserError(f"--grid cannot vary {flag}, which does not make another run")
    switch = {"true": [flag], "false": [f"--no-{flag[2:]}"]}
    choices = (value.strip() for value in values.split(","))
    return flag, [switch.get(value.lower(), [f"{flag}={value}"]) for value in choices]


def describe(report: Record) -> list[str]:
    rows = [[row["name"], row["status"], row.get("stopped", "")] for row in report["runs"]]
    return [
        table([["run", "status", "stopped"], *rows]),
        *(f"{row['name']}: {row['error']}" for row in report["runs"] if "error" in row),
        f"For tables and figures: oversquash report {report['folder']}",
    ]
