"""Choose the variable that belongs in a blank of a program, with a relational network."""

import argparse
from pathlib import Path

from oversquash_ext._common import Record
from oversquash_ext._common.output import table
from oversquash_ext._data.varmisuse.python.corpus import (
    DEFAULT_SAMPLES,
    cached_samples,
    every_cached,
)
from oversquash_ext.experiments._relational import flags
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments.varmisuse._config import FA_KINDS, VarMisuseConfig, preset
from oversquash_ext.experiments.varmisuse._published import ACCURACIES
from oversquash_ext.experiments.varmisuse._run import VarMisuseRun
from oversquash_ext.training import _command as training
from oversquash_ext.training._folder import stored_data_digest
from oversquash_ext.training._run import Run

TABLES = {3: ["model=ggnn,rgcn,rgin,mlp1,rgat", "fa=false,true", "seed=1,2,3,4,5"]}
_SMOKE_SAMPLES = 200
_WITHOUT_REPEATS = ("repeats", "accuracy_without_repeats")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="default: samples made from Python's standard library, not the paper's data",
    )
    add(
        "--fa",
        nargs="?",
        const="star",
        type=str.lower,
        choices=FA_KINDS,
        help="the last layer gets: the authors' star into the slot (the default), all pairs beside "
        "its other edges, or only all pairs",
    )
    add("--no-fa", dest="fa", action="store_const", const="none", help="the same as --fa none")
    add = flags.add_arguments(parser).add_argument
    add("--self-loops", action=switch)
    add("--scale-learning-rate", action=switch, help="by the graphs in the batch, over 30")
    training.add_arguments(parser, preset="quick")


def configure(options: argparse.Namespace) -> Run:
    given = {"model": "rgcn"} | training.given(options, VarMisuseConfig)
    config = preset(options.preset, **given)
    samples = _SMOKE_SAMPLES if options.preset == "smoke" else DEFAULT_SAMPLES
    if options.data is None and (digest := stored_data_digest(options.out)):
        # A run keeps the samples that it began with, though a later release would make others.
        for folder in every_cached(samples):
            if (begun := VarMisuseRun.on(folder, config, options.quiet)).data["sha256"] == digest:
                return begun
    return VarMisuseRun.on(options.data or cached_samples(samples), config, options.quiet)


def run(options: argparse.Namespace) -> Record:
    return training.run_once(configure(options), options)


def describe(report: Record) -> list[str]:
    config = report["config"]
    fa = "" if config["fa"] == "none" else f" + FA ({config['fa']})"
    lines = [f"{NAMES[config['model']]}{fa}, seed {config['seed']}"]
    if report["best_epoch"] is None:
        lines.append("No epoch is finished.")
    else:
        rows = [["projects", "accuracy", "chance", "paper, on C#"]]
        published = ACCURACIES.get((config["model"], config["fa"]), ("", ""))
        for split, paper in zip(("seen", "unseen"), published, strict=True):
            figures = (report[f"{split}_{name}"] for name in ("accuracy", "chance"))
            rows.append(
                [split, *("none" if f is None else f"{100 * f:.1f}" for f in figures), paper]
            )
        lines += [
            table(rows),
            f"In per cent, at epoch {report['best_epoch']} of {report['periods']}.",
        ]
        for split in ("seen", "unseen"):
            count, new = (report.get(f"{split}_{key}") for key in _WITHOUT_REPEATS)
            lines += training.describe_repeats(split, count, new and 100 * new, 1)
    return [*lines, *training.describe_ending(report)]
