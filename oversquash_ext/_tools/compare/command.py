"""Train one model with each remedy for over-squashing on your data, and say which ones help."""

import argparse
from pathlib import Path

from oversquash_ext._common import Record
from oversquash_ext._common.files import write_files
from oversquash_ext._common.output import as_png, assumed, table
from oversquash_ext._data.tu.dataset import read_dataset
from oversquash_ext._data.tu.download import locate
from oversquash_ext._tools.compare import verdicts
from oversquash_ext._tools.compare.config import BASE, NAMES, CompareConfig
from oversquash_ext._tools.compare.run import CompareRun
from oversquash_ext.training import _command as training
from oversquash_ext.training import _ranks as ranks

_OPTIONS = {
    "seeds": "paired runs of each variant, each on the next fold",
    "epochs": "of every run",
    "layers": "of the plain model",
    "width": "of the plain model",
    "batch_size": "in graphs",
    "learning_rate": "of Adam",
    "added_edges": "in each graph, for FoSR and SDRF",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, metavar="FOLDER", help="TU format: a folder, a zip, or a name")
    add("--variants", nargs="+", type=str.lower, choices=NAMES, help="beside plain; default: all")
    for name, meaning in _OPTIONS.items():
        default = getattr(CompareConfig, name)
        add(
            f"--{name.replace('_', '-')}", type=type(default), help=f"{meaning}; default: {default}"
        )
    training.add_arguments(parser, preset=None)


def run(options: argparse.Namespace) -> Record:
    given = training.given(options, CompareConfig)
    wanted = {BASE, *(options.variants or NAMES)}
    given["variants"] = tuple(name for name in NAMES if name in wanted)
    config = CompareConfig(**given)
    data = read_dataset(locate(options.data), config.seed)
    report = training.run_once(CompareRun(config, data), options)
    files = []
    if report["variants"] and ranks.is_first():
        image = as_png(verdicts.plot(report["variants"], data.name))
        files = write_files(Path(report["folder"]), {"compare.png": image}, report["config"])
    return report | {"files": files}


def describe(report: Record) -> list[str]:
    config, data, rows = report["config"], report["config"]["data"], report["variants"]
    lines = [
        f"{data['name']}: {data['graphs']:,} graphs, {data['classes']} classes. "
        f"{report['seeds']} of {config['seeds']} paired seeds, {config['epochs']} epochs each.",
        *assumed(report),
    ]
    if rows:
        header = ["", "test %", "over plain", "verdict", "train %", "weights", "ms", "MB"]
        lines += [
            table([header, *map(_cells, rows)]),
            "test: mean ± deviation. over plain: mean ± 95% interval, which holds for all at once.",
            "ms and MB: the time and the peak tensor memory of one training step.",
            _conclusion(rows),
            *(f"The plot is {file}" for file in report["files"]),
        ]
    else:
        lines.append("No seed is finished.")
    return [*lines, *training.describe_ending(report)]


def _cells(row: Record) -> list[str]:
    def spread(value: float | None) -> str:
        return "" if value is None else f" ± {100 * value:4.1f}"

    gain = row["difference"]
    return [
        NAMES[row["variant"]],
        f"{100 * row['test_accuracy']:.1f}{spread(row['test_accuracy_std'])}",
        "" if gain is None else f"{100 * gain:+.1f}{spread(row['half_interval'])}",
        row["verdict"] or "",
        f"{100 * row['train_accuracy']:.1f}",
        f"{row['parameters']:,}",
        f"{1e3 * row['step_seconds']:.1f}",
        f"{row['peak_bytes'] / 1e6:.1f}",
    ]


def _conclusion(rows: list[Record]) -> str:
    def named(verdict: str) -> str:
        return ", ".join(NAMES[row["variant"]] for row in rows if row["verdict"] == verdict)

    if named(verdicts.TOO_FEW) or len(rows) == 1:
        return f"A verdict needs {verdicts.LEAST_SEEDS} seeds, and a variant beside plain."
    found = [
        f"{verdict.capitalize()} than plain: {named(verdict)}."
        for verdict in (verdicts.BETTER, verdicts.WORSE)
        if named(verdict)
    ]
    if not found:
        return "All differences are within noise. A gain smaller than its ± may still be real."
    return " ".join(
        found + ["The other differences are within noise."] * bool(named(verdicts.NOISE))
    )
