"""Make VarMisuse samples from Python source. They are not the paper's data."""

import argparse
from pathlib import Path

from oversquash_ext._common import Record
from oversquash_ext._data.varmisuse.python.corpus import DEFAULT_SAMPLES, generate, standard_library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", type=Path, metavar="FOLDER", help="a new folder, for varmisuse --data")
    add("--source", type=Path, metavar="FOLDER", help="of packages; default: the standard library")
    add("--samples", type=int, default=DEFAULT_SAMPLES, help="at most; default: %(default)s")


def run(options: argparse.Namespace) -> Record:
    source, out = options.source or standard_library(), options.out.expanduser().resolve()
    return {"ok": True, "folder": str(out)} | generate(source.expanduser(), out, options.samples)


def describe(report: Record) -> list[str]:
    counts = ", ".join(f"{count:,} {split}" for split, count in report["samples"].items())
    return [
        *(f"Left out {name!r}: {reason}" for name, reason in report["unread"].items()),
        f"Samples: {counts}. They are not the paper's data.",
        f"To train on them: oversquash varmisuse --data {report['folder']}",
    ]
