"""Train on the paper's Tree-NeighborsMatch, where a root must fetch one leaf's value."""

import argparse
from typing import Any

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.output import shown, table
from oversquash_ext.experiments.tree._config import (
    FA_KINDS,
    SCHEDULES,
    SHUFFLES,
    TYPES,
    TreeConfig,
    preset,
)
from oversquash_ext.experiments.tree._least_width import WIDTHS, LeastWidthRun
from oversquash_ext.experiments.tree._published import FIGURE_3
from oversquash_ext.experiments.tree._run import TreeRun
from oversquash_ext.training import _command as training
from oversquash_ext.training._run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, **options: Any) -> None:
        """Adds a flag in our spelling, and in the authors' with underscores."""
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), **options)

    switch = argparse.BooleanOptionalAction
    add("type", type=str.lower, choices=TYPES, default="gcn", help="default: gcn")
    add("depth", type=int, default=3, help="from a leaf to the root; default: 3")
    add(
        "fa",
        nargs="?",
        const="all",
        type=str.lower,
        choices=FA_KINDS,
        help="the last layer's edges: all pairs (a bare --fa), or all nodes to the root",
    )
    add(
        "last-layer-fully-adjacent", dest="fa", action="store_const", const="root", help="--fa root"
    )
    add("no-fa", dest="fa", action="store_const", const="none", help=argparse.SUPPRESS)
    add(
        "chain",
        action=switch,
        default=False,
        help="a tree of depth 2, and a chain from it to the root",
    )
    add(
        "least-width",
        nargs="*",
        type=int,
        metavar="DIM",
        help="find the least of these widths that fits; default: 4, 8, ..., 512",
    )
    add("dim", type=int, help="the width")
    add("num-layers", type=int)
    for name in ("activation", "residual", "layer-norm"):
        add(name, action="store_const", const=True)
        add(f"no-{name}", dest=name.replace("-", "_"), action="store_const", const=False)
    add("unroll", action=switch, help="one convolution's weights in all layers")
    add("max-permutations", type=int, help="the most orders of the leaves' values to draw")
    add("train-fraction", type=float, help="of the examples; the rest are the test set")
    add("learning-rate", type=float)
    add(
        "schedule",
        type=str.lower,
        choices=SCHEDULES,
        help="halve the rate on a plateau (the default), or lower it to 0 at --max-epochs",
    )
    add(
        "shuffle",
        type=str.lower,
        choices=SHUFFLES,
        help="single examples (the default), or whole permutations, which is far faster",
    )
    add("batch-size", type=int)
    add("accum-grad", type=int, help="batches in a step")
    add("max-epochs", type=int)
    add("eval-every", type=int, help="epochs in a round")
    add("patience", type=int, help="rounds without a gain")
    add("stop", type=str.lower, choices=["train", "test"], help="whose accuracy decides")
    add("task", type=str.upper, choices=["NEIGHBORS_MATCH"], help="the only task")
    add("loader-workers", type=int, help="has no effect: the data stay on the device")
    training.add_arguments(parser, preset="paper")


def configure(options: argparse.Namespace) -> Run:
    config = preset(options.preset, **training.given(options, TreeConfig))
    if options.least_width is None:
        return TreeRun(config)
    if options.dim is not None:
        raise UserError("--least-width chooses the width, so leave out --dim")
    return LeastWidthRun(config, tuple(sorted(set(options.least_width))) or WIDTHS)


def run(options: argparse.Namespace) -> Record:
    return training.run_once(configure(options), options)


def describe(report: Record) -> list[str]:
    config = report["config"]
    shape = "a chain of length" if config["chain"] else "depth"
    title = f"{config['type'].upper()}, {shape} {config['depth']}, seed {config['seed']}"
    lines = _describe_search(report) if "tried" in report else _describe_training(report)
    return [title, *lines, *training.describe_ending(report)]


def _describe_training(report: Record) -> list[str]:
    config, beside = report["config"], f"chance is {report['chance']:.3f}"
    published = FIGURE_3[config["type"]].get(config["depth"])
    if published is not None and not config["chain"] and config["fa"] == "none":
        beside += f"; the paper has {published:.2f}"
    return [
        f"training accuracy {shown(report['train_accuracy'], 4)} ({beside})",
        f"test accuracy     {shown(report['test_accuracy'], 4)}",
        f"Stopped after {report['epochs']:,} epochs and {report['seconds']:,.0f} s: "
        f"{report['stopped']}.",
    ]


def _describe_search(report: Record) -> list[str]:
    rows = [
        [str(row["dim"]), shown(row["train_accuracy"], 4), f"{row['epochs']:,}", row["stopped"]]
        for row in report["tried"]
    ]
    return [
        table([["width", "training accuracy", "epochs", "stopped"], *rows]),
        f"Least width that fits: {report['least_width'] or 'none found'}. "
        f"The bound from counting is {report['width_bound']}.",
    ]
