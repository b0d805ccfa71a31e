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
from oversquash_ext.experiments.tu._figures import accuracy_over, joined, repeats_over, total_of_all
from oversquash_ext.experiments.tu._published import NAMES, TABLE_2
from oversquash_ext.experiments.tu._run import TURun
from oversquash_ext.training._shapes import COUNT, one_of

_CONFIG = {
    "data": {"name": str, "folds": COUNT},
    "model": one_of(MODELS),
    "fa": bool,
    "seed": int,
    "grid": [dict],
}
SHAPES: Shapes = {TURun.experiment: (_CONFIG, TURun.figures)}


@dataclass(frozen=True)
class _Entry:
    """Runs that differ only in their folds, and perhaps their seeds, as one."""

    config: Record
    seeds: tuple[int, ...]
    folds: dict[int, Record]
    runs: list[StoredRun]

    @property
    def label(self) -> str:
        has_no_relu = any(point.get("logit_relu") is False for point in self.config["grid"])
        variant = " + FA" * self.config["fa"] + " without the last ReLU" * has_no_relu
        return NAMES[self.config["model"]] + variant

    @property
    def cells(self) -> list[str]:
        return [self.config["data"]["name"], self.label, ", ".join(map(str, self.seeds))]

    @property
    def is_partial(self) -> bool:
        return len(self.folds) < self.config["data"]["folds"]

    @property
    def marks(self) -> str:
        return marked(self.is_partial, bool(self.runs[0].result["departures"]))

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
    entries = [
        _Entry(
            own[0].config,
            (own[0].config["seed"],),
            {fold["fold"]: fold for run in own for fold in run.result["folds"]},
            own,
        )
        for own in groups.values()
    ]
    by_folds = _each_fold(entries)
    entries = _with_seeds_joined(entries)
    bases = {(_key(e.config), e.seeds): e for e in entries if not e.config["fa"]}
    pairs = [
        (bases[key], entry)
        for entry in entries
        if entry.config["fa"] and (key := (_key(entry.config, fa=False), entry.seeds)) in bases
    ]
    pairs = [(base, fa) for base, fa in pairs if len(base.folds.keys() & fa.folds.keys()) > 1]
    made = [_table_2(entries)] if entries else []
    made += [_differences(pairs)] if pairs else []
    return [*made, by_folds] if by_folds.records else made


def _key(config: Record, **changes: object) -> str:
    """Runs of one grid belong together, in whatever order and however they trained its points."""
    grid = sorted(json.dumps(point, sort_keys=True) for point in config["grid"])
    free = {"folds": None, "shares_trainings": None, "grid": grid}
    return json.dumps(config | free | changes, sort_keys=True)


def _with_seeds_joined(entries: list[_Entry]) -> list[_Entry]:
    """Follows the seeds of a configuration with their average, if several have every fold.

    The data's digest covers the folds, so seeds that drew different folds are never joined.
    """
    groups, listed = defaultdict(list), []
    for entry in entries:
        groups[_key(entry.config, seed=None)].append(entry)
    for own in groups.values():
        listed += own
        whole = [e for e in own if not e.is_partial and e.folds.keys() == set(range(len(e.folds)))]
        if len(whole) > 1:
            folds = {n: joined([entry.folds[n] for entry in whole]) for n in whole[0].folds}
            seeds, runs = tuple(e.seeds[0] for e in whole), [r for e in whole for r in e.runs]
            listed.append(_Entry(whole[0].config, seeds, folds, runs))
    return listed


def _order(run: StoredRun) -> tuple[Any, ...]:
    config = run.config
    return config["data"]["name"], MODELS.index(config["model"]), config["fa"], config["seed"]


def _spread(figures: tuple[float, float] | None) -> str:
    return "" if figures is None else "{:.1f} ± {:.1f}".format(*figures)


def _identity(entry: _Entry) -> dict[str, Cell]:
    config = entry.config
    seed = entry.seeds[0] if len(entry.seeds) == 1 else " ".join(map(str, entry.seeds))
    return {"data": config["data"]["name"], "model": config["model"], "seed": seed}


def _table_2(entries: list[_Entry]) -> Section:
    table = [["data", "model", "seed", "folds", "ours", "paper", "without repeats", "dead runs"]]
    records = []
    for entry in entries:
        data, folds = entry.config["data"], len(entry.folds)
        ours = (_spread(entry.accuracy) or "none") + entry.marks
        done = f"{folds} of {data['folds']}"
        count, score = (repeats := repeats_over(list(entry.folds.values()))).values()
        new = without_repeats(count, shown(score and 100 * score, 1))
        dead = total_of_all(list(entry.folds.values()), "dead_runs")
        runs = sum(len(fold["runs"]) for fold in entry.folds.values())
        deaths = "not counted" if dead is None else f"{dead} of {runs}"
        table.append([*entry.cells, done, ours, _spread(entry.paper), new, deaths])
        paper = [round(value / 100, 3) for value in entry.paper] if entry.paper else [None, None]
        records.append(
            _identity(entry)
            | {"fa": entry.config["fa"], "folds": folds}
            | accuracy_over(list(entry.folds.values()))
            | {"paper": paper[0], "paper_std": paper[1], "marks": entry.marks}
            | {"run": "; ".join(run.name for run in entry.runs)}
            | repeats
            | {"dead_runs": dead, "label": entry.label}
        )
    caption = (
        "Test accuracy in per cent: the mean and the standard deviation over the folds. A row of "
        "several seeds averages them in each fold. A dead run never left chance on validation, "
        "and counts in the mean."
    )
    return Section("table-2", "Table 2: TU data sets", caption, table, records, _plot(entries))


def _each_fold(entries: list[_Entry]) -> Section:
    table, records = [["data", "model", "seed", "folds", "test accuracies"]], []
    for entry in entries:
        folds = sorted(entry.folds.items())
        figures = (
            "/".join(f"{100 * run['test_accuracy']:.1f}" for run in fold["runs"])
            for _, fold in folds
        )
        table.append([*entry.cells, " ".join(str(n) for n, _ in folds), ", ".join(figures)])
        records += [
            _identity(entry)
            | {"fa": entry.config["fa"], "label": entry.label, "fold": number, "final_run": place}
            | {key: run.get(key) for key in ("test_accuracy", "best_epoch", "dead")}
            for number, fold in folds
            for place, run in enumerate(fold["runs"])
        ]
    caption = "In per cent, fold by fold. A slash parts the final runs of one fold."
    return Section("table-2-folds", "TU data sets: every run", caption, table, records)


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
                *base.cells,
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
    names = [
        f"{e.config['data']['name'][:30]}, {e.label}, seed {e.cells[2]} {e.marks}" for e in entries
    ]
    axes.set_yticks(range(len(entries)), list(map(printable, names)), parse_math=False)
    axes.set(ylim=(len(entries) - 0.5, -0.5), xlabel="test accuracy in %, ± deviation over folds")
    axes.grid(axis="x", alpha=0.3)
    if axes.containers:
        title = "† cut short   ‡ off protocol"
        figure.legend(loc="outside lower center", ncols=2, frameon=False, title=title)
    return figure
