"""The flags and the closing lines that the commands that train share."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from oversquash_ext._common import Record
from oversquash_ext.training._run import Run, execute
from oversquash_ext.training._task import OUT_OF_TIME, PRECISIONS, Settings

RUNS = Path("oversquash-runs")
PRESETS = ("paper", "quick", "smoke")


def add_arguments(parser: argparse.ArgumentParser, preset: str | None) -> None:
    group = parser.add_argument_group("the run")
    add = group.add_argument
    if preset is not None:
        meaning = f"gives a value to each flag that states no default; default: {preset}"
        add("--preset", type=str.lower, choices=PRESETS, default=preset, help=meaning)
    add("--seed", type=int, help="decides the data or folds, the weights, the batches and dropout")
    add("--precision", choices=PRECISIONS, help="16 bits mean mixed precision; default: float32")
    add("--out", type=Path, metavar="DIR", help=f"default: a folder in {RUNS}/")
    add("--device", default="cpu", help="cpu, cuda or cuda:N; default: cpu")
    add("--minutes", type=float, help="a time budget, over all starts of the run")
    add("--threads", type=int, help="CPU threads; by default, a resumed run keeps its number")
    add("--checkpoint-seconds", type=float, default=30, metavar="S", help="default: 30")
    add("--tensorboard", action="store_true", help="also log for TensorBoard")
    add("--quiet", action="store_true", help="show no progress")


def given(options: argparse.Namespace, config_type: Any) -> dict[str, Any]:
    """The flags that were given, of those that are fields of that dataclass."""
    values = {field.name: getattr(options, field.name, None) for field in fields(config_type)}
    return {name: value for name, value in values.items() if value is not None}


def run_once(run: Run, options: argparse.Namespace) -> Record:
    report = execute(run, options.out or RUNS / run.name, Settings(**given(options, Settings)))
    if not report["ok"]:
        advice = "Try a lower learning rate, or float32."
        report["error"] = (
            f"the loss is not finite, so the run in {report['folder']} stopped. {advice}"
        )
    return report


def describe_repeats(split: str, count: int | None, score: float | None, digits: int) -> list[str]:
    """The score without the graphs that repeat a training or validation graph, if any do."""
    if not count:
        return []
    without = "There is no score without them" if score is None else "Without them:"
    figure = "" if score is None else f" {score:.{digits}f}"
    return [
        f"{count:,} of the {split} graphs {'is a copy' if count == 1 else 'are copies'} of "
        f"training or validation graphs. {without}{figure}."
    ]


def describe_ending(report: Record) -> list[str]:
    lines = []
    if report["stopped"] == OUT_OF_TIME:
        lines.append("Cut short by the time budget. Run it again with more --minutes to go on.")
    if report["departures"]:
        lines.append(f"Not the paper's protocol: {'; '.join(report['departures'])}.")
    return [*lines, f"The run is in {report['folder']}"]
