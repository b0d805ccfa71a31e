"""Classify the graphs of a TU data set, such as NCI1 or ENZYMES, by cross-validation."""

import argparse
from contextlib import suppress
from dataclasses import replace

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.output import assumed, shown, table
from oversquash_ext.experiments.tu._config import CHOICES, MODELS, Point, TUConfig, preset_grid
from oversquash_ext.experiments.tu._figures import WITHOUT_REPEATS
from oversquash_ext.experiments.tu._models.diffpool import check_fits
from oversquash_ext.experiments.tu._published import NAMES, TABLE_2
from oversquash_ext.experiments.tu._run import TURun
from oversquash_ext.training import _command as training
from oversquash_ext.training import _tu_data as tu_data
from oversquash_ext.training._run import Run

_FINAL_RUNS = {"paper": 3, "quick": 1, "smoke": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="FOLDER", help="a folder, a zip archive, or the name of a public set")
    tu_data.add_arguments(parser)
    add("--model", type=str.lower, choices=MODELS, default="gin", help="default: gin")
    add(
        "--fa",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="make the last layer fully adjacent",
    )
    add("--folds", nargs="+", type=int, metavar="FOLD", help="from 0; default: all")
    add("--final-runs", type=int, help="in each fold")

    add = parser.add_argument_group(
        "values to fix in every point of the preset's grid"
    ).add_argument
    for name in ("epochs", "patience", "batch-size", "width", "layers"):
        add(f"--{name}", type=int)
    for name in ("learning-rate", "weight-decay", "dropout"):
        add(f"--{name}", type=float)
    add("--quantile", type=float, help="of the graphs' sizes: how many nodes DGCNN keeps")
    for name, choices in CHOICES.items():
        add(f"--{name}", type=str.lower, choices=choices)
    add("--train-eps", action=argparse.BooleanOptionalAction, help="learn GIN's epsilon")
    add(
        "--logit-relu",
        action=argparse.BooleanOptionalAction,
        help="the original's ReLU on No Struct's logits, in a set without attributes; default: on",
    )
    training.add_arguments(parser, preset="quick")


def configure(options: argparse.Namespace) -> Run:
    configured = replace(_with_data(options), dataset=None)
    with suppress(UserError):  # A damaged folder fails its own run, and not the whole sweep.
        return configured.continuing((options.out or training.RUNS) / configured.name)
    return configured


def _with_data(options: argparse.Namespace) -> TURun:
    if options.data is None:  # A sweep may give it in its grid, so argparse cannot insist on it.
        raise UserError("--data is required")
    seed = options.seed or 0
    source, data = tu_data.open_dataset(options, seed)
    fixed = training.given(options, Point)
    every_fold = range(2 if options.preset == "smoke" else len(data.folds))[: len(data.folds)]
    grid = preset_grid(options.preset, options.model, data.has_attributes, **fixed)
    config = TUConfig(
        model=options.model,
        fa=options.fa,
        grid=grid,
        folds=tuple(sorted(set(options.folds or every_fold))),
        final_runs=_FINAL_RUNS[options.preset]
        if options.final_runs is None
        else options.final_runs,
        precision=options.precision or "float32",
        seed=seed,
        shares_trainings=len({point.stop for point in grid}) > 1,
    )
    if config.model == "diffpool":
        sizes = data.graphs.sizes
        check_fits(min(config.grid[0].batch_size, len(sizes)), int(sizes.max()))
    return TURun(config, source, data.summary(), data.splits_copies, data)


def run(options: argparse.Namespace) -> Record:
    configured = _with_data(options)
    configured = configured.continuing(options.out or training.RUNS / configured.name)
    report = training.run_once(configured, options)
    report.setdefault("dead_runs", None)
    if report.get("test_repeats") is None and (data := configured.dataset):  # An older result.
        repeats = (data.repeats(n).sum() for n in configured.config.folds[: len(report["folds"])])
        report |= {"test_repeats": int(sum(repeats)), WITHOUT_REPEATS: None}
    return report


def describe(report: Record) -> list[str]:
    config, data = report["config"], report["config"]["data"]
    lines = [
        f"{NAMES[config['model']]}{' + FA' * config['fa']} on {data['name']}: "
        f"{data['graphs']:,} graphs, {data['nodes']:,} nodes, {data['features']} features, "
        f"{data['classes']} classes",
        *assumed(report),
    ]
    if report["folds"]:
        rows = [
            [str(fold["fold"]), str(fold["chosen"]), f"{fold['test_accuracy']:.4f}"]
            for fold in report["folds"]
        ]
        mean, deviation = (shown(report[key], 3) for key in ("test_accuracy", "test_accuracy_std"))
        published = TABLE_2.get((data["name"].upper(), config["model"], config["fa"]))
        lines += [
            table([["fold", "grid point", "test accuracy"], *rows]),
            f"test accuracy {mean} ± {deviation} over {len(rows)} of {data['folds']} folds"
            + (f" (the paper has {published[0] / 100:.3f})" if published else ""),
            *training.describe_repeats("test", report["test_repeats"], report[WITHOUT_REPEATS], 3),
            *_describe_dead(report),
        ]
    else:
        lines.append("No fold is finished.")
    return [*lines, *training.describe_ending(report)]


def _describe_dead(report: Record) -> list[str]:
    if not report["dead_runs"]:
        return []
    config, runs = report["config"], sum(len(fold["runs"]) for fold in report["folds"])
    has_relu = config["model"] == "nostruct" and not config["data"]["has_attributes"]
    advice = " The ReLU on the logits can do that: try --no-logit-relu."
    return [
        "Dead runs, which never left chance on validation: "
        f"{report['dead_runs']} of {runs}. They count in the mean."
        + advice
        * (has_relu and "logit_relu" not in config["grid"][0])
    ]
