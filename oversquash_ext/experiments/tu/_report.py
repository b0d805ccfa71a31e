"""Table 2, and what FA changes fold by fold."""

import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from oversquash_ext._common import Record
from oversquash_ext._common.output import new_figure, printable, shown
from oversquash_ext._common.paired import paired_difference
from oversquash_ext.experiments._report import (
    Cell,
    Section,
    Shapes,
    StoredRun,
    marked,
    without_repeats,
)
from oversquash_ext.experiments.tu._config import MODELS
from oversquash_ext.experiments.tu._published import NAMES, TABLE_2
from oversquash_ext.experiments.tu._run import TURun, accuracy_over, repeats_over
from oversquash_ext.training._shapes import COUNT, FLAG, INTEGER, TEXT, one_of

_CONFIG = {
    "data": {"name": TEXT, "folds": COUNT},
    "model": one_of(MODELS),
    "fa": FLAG,
    "seed": INTEGER,
}
SHAPES: Shapes = {TURun.experiment: (_CONFIG, TURun.figures)}


@dataclass(frozen=True)
class _Entry:
    """Runs that differ only in their folds, as one."""

    config: Record
    folds: dict[int, Record]
    runs: list[StoredRun]

    @property
    def label(self) -> str:
        return NAMES[self.config["model"]] + " + FA" * self.config["fa"]

    @property
    def marks(self) -> str:
        is_partial = len(self.folds) < self.config["data"]["folds"]
        return marked(is_partial, bool(self.runs[0].result["departures"]))

    @property
    def accuracy(self) -> tuple[float, float] | None:
        """The mean and the deviation in per cent, like `paper`."""
        mean, deviation = accuracy_over(list(self.folds.values())).values()
        return (100 * mean, 100 * deviation) if self.folds else None

    @property
    def paper(self) -> tuple[float, float] | None:
        config = self.config
        return TABLE_2.get((config["data"]["name"].upper(), config["model"], config["fa"]))


def sections(runs: list[StoredRun]) -> list[Section]:
    groups = defaultdict(list)
    for run in sorted((run for run in runs if run.experiment == "tu"), key=_order):
        groups[_key(run.config)].append(run)
    entries = {
        key: _Entry(own[0].config, {f["fold"]: f for run in own for f in run.result["folds"]}, own)
        for key, own in groups.items()
    }
    pairs = [
        (entries[key], entry)
        for entry in entries.values()
        if entry.config["fa"] and (key := _key(entry.config | {"fa": False})) in entries
    ]
    pairs = [(base, fa) for base, fa in pairs if len(base.folds.keys() & fa.folds.keys()) > 1]
    made = [_table_2(list(entries.values()))] if entries else []
    return [*made, _differences(pairs)] if pairs else made


def _key(config: Record) -> str:
    return json.dumps(config | {"folds": None}, sort_keys=True)


def _order(run: StoredRun) -> tuple[Any, ...]:
    config = run.config
    return config["data"]["name"], MODELS.index(config["model"]), config["fa"], config["seed"]


def _spread(figures: tuple[float, float] | None) -> str:
    return "" if figures is None else "{:.1f} ± {:.1f}".format(*figures)


def _identity(entry: _Entry) -> dict[str, Cell]:
    config = entry.config
    return {"data": config["data"]["name"], "model": config["model"], "seed": config["seed"]}


def _table_2(entries: list[_Entry]) -> Section:
    table, records = [["data", "model", "seed", "folds", "ours", "paper", "without repeats"]], []
    for entry in entries:
        data, folds = entry.config["data"], len(entry.folds)
        ours = (_spread(entry.accuracy) or "none") + entry.marks
        seed, done = str(entry.config["seed"]), f"{folds} of {data['folds']}"
        count, score = (repeats := repeats_over(list(entry.folds.values()))).values()
        new = without_repeats(count, shown(score and 100 * score, 1))
        table.append([data["name"], entry.label, seed, done, ours, _spread(entry.paper), new])
        paper = [round(value / 100, 3) for value in entry.paper] if entry.paper else [None, None]
        records.append(
            _identity(entry)
            | {"fa": entry.config["fa"], "folds": folds}
            | accuracy_over(list(entry.folds.values()))
            | {"paper": paper[0], "paper_std": paper[1], "marks": entry.marks}
            | {"run": "; ".join(run.name for run in entry.runs)}
            | repeats
        )
    caption = "Test accuracy in per cent: the mean and the standard deviation over the folds."
    return Section("table-2", "Table 2: TU data sets", caption, table, records, _plot(entries))


def _differences(pairs: list[tuple[_Entry, _Entry]]) -> Section:
    table = [["data", "model", "seed", "FA wins", "difference", "95% interval", "paper"]]
    records = []
    for base, fa in pairs:
        folds = sorted(base.folds.keys() & fa.folds.keys())
        gains = [fa.folds[n]["test_accuracy"] - base.folds[n]["test_accuracy"] for n in folds]
        test_share = statistics.fmean(base.folds[n]["test_share"] for n in folds)
        mean, error, half = paired_difference(gains, test_share)
        paper = round(fa.paper[0] - base.paper[0], 1) if fa.paper and base.paper else None
        marks, wins = "".join(sorted(set(base.marks + fa.marks))), sum(g > 1e-12 for g in gains)
        table.append(
            [
                base.config["data"]["name"],
                base.label,
                str(base.config["seed"]),
                f"{wins} of {len(folds)} folds",
                f"{100 * mean:+.1f} ± {100 * error:.1f}{marks}",
                f"{100 * (mean - half):+.1f} to {100 * (mean + half):+.1f}",
                "" if paper is None else f"{paper:+.1f}",
            ]
        )
        records.append(
            _identity(base)
            | {"folds": len(folds), "fa_wins": wins, "difference": mean, "standard_error": error}
            | {"interval_low": mean - half, "interval_high": mean + half}
            | {"paper": None if paper is None else round(paper / 100, 3), "marks": marks}
        )
    caption = (
        "With FA minus without, on the same folds, in points ± the standard error. The interval "
        "allows for the overlap of the folds' training sets (Nadeau & Bengio). If it includes 0, "
        "the difference is within noise."
    )
    return Section("table-2-paired", "What FA changes", caption, table, records)


def _plot(entries: list[_Entry]) -> Any:
    figure = new_figure(7, 1.3 + 0.42 * min(len(entries), 200))
    axes = figure.subplots()
    for series, shift, style in [("accuracy", -0.15, "C0o"), ("paper", 0.15, "ks")]:
        points = [
            (*getattr(e, series), i + shift) for i, e in enumerate(entries) if getattr(e, series)
        ]
        if points:
            means, deviations, rows = zip(*points, strict=True)
            label = "ours" if series == "accuracy" else series
            axes.errorbar(means, rows, xerr=deviations, fmt=style, markersize=4, label=label)
    names = [f"{e.config['data']['name'][:30]}, {e.label} {e.marks}" for e in entries]
    axes.set_yticks(range(len(entries)), list(map(printable, names)), parse_math=False)
    axes.set(ylim=(len(entries) - 0.5, -0.5), xlabel="test accuracy in %, ± deviation over folds")
    axes.grid(axis="x", alpha=0.3)
    if axes.containers:
        title = "† cut short   ‡ off protocol"
        figure.legend(loc="outside lower center", ncols=2, frameon=False, title=title)
    return figure
