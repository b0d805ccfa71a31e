"""Write the paper's tables and figures from a folder of runs, ours beside the published ones."""

import argparse
from pathlib import Path

from oversquash_ext._common import Record
from oversquash_ext.experiments._document import write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run, or a folder of runs")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: report/ in the folder")


def run(options: argparse.Namespace) -> Record:
    return write_report(options.folder, options.out or options.folder / "report")


def describe(report: Record) -> str:
    return "\n".join(
        [
            *(f"Left out {name}: {reason}" for name, reason in report["left_out"].items()),
            f"From {report['runs']} runs:",
            *report["files"],
        ]
    )
