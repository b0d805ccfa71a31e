"""What the commands that train share."""

import argparse
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from oversquash_ext.cli._command import Report, parse_device
from oversquash_ext.experiments._experiment import PRESETS, Run
from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training import _tensorboard as tensorboard
from oversquash_ext.training._display import say
from oversquash_ext.training._errors import UserError
from oversquash_ext.training._folder import RESULT
from oversquash_ext.training._shapes import check_shape
from oversquash_ext.training._task import DIVERGED, OUT_OF_TIME, PRECISIONS, Settings

RUNS = Path("oversquash-runs")


def add_arguments(parser: argparse.ArgumentParser, preset: str | None) -> None:
    group = parser.add_argument_group("the run")
    add = group.add_argument
    if preset is not None:
        add("--preset", type=str.lower, choices=PRESETS, default=preset, help=f"default: {preset}")
    add("--seed", type=int)
    add("--precision", choices=PRECISIONS, help="16 bits mean mixed precision; default: float32")
    add("--out", type=Path, metavar="DIR", help=f"default: a folder in {RUNS}/")
    add("--device", default="cpu", help="default: cpu")
    add("--minutes", type=float, help="a time budget, over all starts of the run")
    add("--threads", type=int, help="CPU threads")
    add("--checkpoint-seconds", type=float, default=30, metavar="S", help="default: 30")
    add("--tensorboard", action="store_true", help="also log for TensorBoard")
    add("--quiet", action="store_true", help="show no progress")


def given(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(options, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def settings_of(options: argparse.Namespace) -> Settings:
    return Settings(**given(options, (field.name for field in fields(Settings))))


def execute(run: Run, folder: Path, settings: Settings) -> Report:
    if settings.tensorboard:
        tensorboard.check_installed()
    with ranks.joined(parse_device(settings.device)) as device:
        settings = replace(settings, device=str(device))
        say(f"training in {folder}", settings)
        result = run.execute(folder, settings)
    check_shape(folder / RESULT, result, run.figures)
    identity = {"experiment": run.experiment, "folder": str(folder), "config": run.record}
    return {"ok": result["stopped"] != DIVERGED} | identity | result


def run_once(run: Run, options: argparse.Namespace) -> Report:
    report = execute(run, options.out or RUNS / run.name, settings_of(options))
    if not report["ok"]:
        advice = "Try a lower learning rate, or float32."
        report["error"] = (
            f"the loss is not finite, so the run in {report['folder']} stopped. {advice}"
        )
    return report


def require(options: argparse.Namespace, *names: str) -> None:
    """For flags that a sweep may give through its grid, so that argparse cannot insist on them."""
    for name in names:
        if getattr(options, name) is None:
            raise UserError(f"--{name} is required")


def describe_ending(report: Report) -> list[str]:
    lines = []
    if report["stopped"] == OUT_OF_TIME:
        lines.append("Cut short by the time budget. Run it again with more --minutes to go on.")
    if report["departures"]:
        lines.append(f"Not the paper's protocol: {'; '.join(report['departures'])}.")
    return [*lines, f"The run is in {report['folder']}"]
