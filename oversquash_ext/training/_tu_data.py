"""Opens a TU data set for a command that trains on it."""

import argparse
from pathlib import Path

from oversquash_ext._data.tu.dataset import Dataset, read_dataset
from oversquash_ext._data.tu.download import locate
from oversquash_ext.training._folder import stored_data_digest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--download", action="store_true", help="fetch --data though it is no known public set")
    add(
        "--split-copies",
        action="store_true",
        help="let copies of a graph be both trained on and tested",
    )


def open_dataset(options: argparse.Namespace, seed: int) -> tuple[Path, Dataset]:
    """A run in `--out` whose drawn folds split copies keeps those folds."""
    source = locate(options.data, options.download)
    if not options.split_copies and (digest := stored_data_digest(options.out)):
        data = read_dataset(source, seed, split_copies=True)
        if not data.has_fold_file and data.summary()["sha256"] == digest:
            return source, data
    return source, read_dataset(source, seed, options.split_copies)
