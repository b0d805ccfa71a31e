"""Measure how much the structure of your graphs squashes information, and show where."""

import argparse
from pathlib import Path

from oversquash_ext._common import Record
from oversquash_ext._tools.diagnose.source import ReadOptions, add_reading_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a graph file, or a TU, OGB or molecule data set")
    add("--layers", type=int, default=4, metavar="K", help="of your model; default: 4")
    add("--out", type=Path, metavar="DIR", help="default: a folder in oversquash-diagnose/")
    add("--seed", type=int, default=0, help="for the samples taken of large graphs; default: 0")
    add("--quiet", action="store_true", help="show no progress")
    add_reading_arguments(parser)


def run(options: argparse.Namespace) -> Record:
    from oversquash_ext._tools.diagnose import api  # Slow to import.

    return api.run(
        options.path,
        options.layers,
        ReadOptions.from_arguments(options),
        options.seed,
        progress=not options.quiet,
        out=options.out,
        default_parent="oversquash-diagnose",
    ).to_dict()


def describe(report: Record) -> list[str]:
    from oversquash_ext._tools.diagnose import summary  # Slow to import.

    return summary.lines(report)
