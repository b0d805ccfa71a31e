"""Figures 3 and 4, as tables and as plots."""

from collections import defaultdict
from typing import Any

import oversquash_ext as ox
from oversquash_ext._common.output import new_figure, shown
from oversquash_ext.experiments._report import Cell, Section, Shapes, StoredRun
from oversquash_ext.experiments.tree._config import FA_KINDS, MAX_DEPTH, TYPES
from oversquash_ext.experiments.tree._least_width import LeastWidthRun
from oversquash_ext.experiments.tree._published import FIGURE_3, FIGURE_4
from oversquash_ext.experiments.tree._run import TreeRun
from oversquash_ext.training._shapes import one_of

_CONFIG = {
    "type": one_of(TYPES),
    "depth": one_of(range(1, MAX_DEPTH + 1)),
    "chain": bool,
    "fa": one_of(FA_KINDS),
    "seed": int,
}
SHAPES: Shapes = {run.experiment: (_CONFIG, run.figures) for run in (TreeRun, LeastWidthRun)}
_COLOURS = ("tab:blue", "tab:orange", "tab:green", "tab:red", "tab:purple", "tab:brown")


def sections(runs: list[StoredRun]) -> list[Section]:
    makers = {"tree": _figure_3, "tree-least-width": _figure_4}
    found = {name: [run for run in runs if run.experiment == name] for name in makers}
    return [makers[name](sorted(own, key=_order)) for name, own in found.items() if own]


def _order(run: StoredRun) -> tuple[Any, ...]:
    config = run.config
    return TYPES.index(config["type"]), _variant(run), config["depth"], config["seed"]


def _variant(run: StoredRun) -> str:
    fa = {"none": "", "all": ", FA", "root": ", FA to the root"}[run.config["fa"]]
    return f"ours{fa}{', chain' * run.config['chain']}"


def _record(run: StoredRun, *figures: str) -> dict[str, Cell]:
    return (
        {key: run.config[key] for key in ("type", "depth", "chain", "fa", "seed")}
        | {key: run.result[key] for key in figures}
        | {"marks": run.marks, "run": run.name}
    )


def _figure_3(runs: list[StoredRun]) -> Section:
    depths = sorted({*FIGURE_3["gcn"], *(run.config["depth"] for run in runs)})
    table = [["depth", *map(str, depths)]]
    for type in TYPES:
        paper = FIGURE_3[type]
        table.append(
            [f"{type.upper()}, paper", *(f"{paper[d]:.2f}" if d in paper else "" for d in depths)]
        )
        cells: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for run in runs:
            if run.config["type"] == type:
                figure = shown(run.result["train_accuracy"], 3) + run.marks
                cells[_variant(run)][run.config["depth"]].append(figure)
        for variant, row in cells.items():
            table.append([f"{type.upper()}, {variant}", *(", ".join(row[d]) for d in depths)])
    records = [
        _record(run, "train_accuracy", "test_accuracy", "epochs", "seconds")
        | {
            "paper": FIGURE_3[run.config["type"]].get(run.config["depth"])
            if _variant(run) == "ours"
            else None
        }
        for run in runs
    ]
    caption = "The best training accuracy. A cell lists every run, in the order of the seeds."
    title = "Figure 3: Tree-NeighborsMatch"
    return Section("figure-3", title, caption, table, records, _plot_accuracy(runs, depths))


def _plot_accuracy(runs: list[StoredRun], depths: list[int]) -> Any:
    figure = new_figure(10, 3.4)
    variants = sorted({_variant(run) for run in runs})
    panels = figure.subplots(1, len(TYPES), sharey=True)
    for type, axes in zip(TYPES, panels, strict=True):
        paper = FIGURE_3[type]
        axes.plot(list(paper), list(paper.values()), "k.--", linewidth=1, label="paper")
        axes.plot(depths, [2.0**-depth for depth in depths], ":", color="grey", label="chance")
        for run in runs:
            if run.config["type"] == type:
                _mark(axes, run, run.result["train_accuracy"], _variant(run), variants)
        axes.set(title=type.upper(), xlabel="depth", xticks=depths, ylim=(-0.03, 1.06))
    panels[0].set_ylabel("training accuracy")
    _legend(figure, panels)
    return figure


def _figure_4(runs: list[StoredRun]) -> Section:
    table = [["model", "depth", "seed", "least width", "bound", "paper", "widths tried"]]
    for run in runs:
        config, result = run.config, run.result
        tried = (f"{row['dim']}: {shown(row['train_accuracy'], 3)}" for row in result["tried"])
        table.append(
            [
                f"{config['type'].upper()}, {_variant(run)}",
                str(config["depth"]),
                str(config["seed"]),
                f"{result['least_width'] or 'none'}{run.marks}",
                str(result["width_bound"]),
                str(FIGURE_4.get(config["depth"], "")),
                ", ".join(tried),
            ]
        )
    caption = (
        "The least of the widths tried that fits the training set, beside the bound from counting."
    )
    records = [_record(run, "least_width", "width_bound", "seconds") for run in runs]
    return Section("figure-4", "Figure 4: least width", caption, table, records, _plot_widths(runs))


def _plot_widths(runs: list[StoredRun]) -> Any:
    figure = new_figure(6.5, 4)
    axes, depths = figure.subplots(), range(2, 12)
    bounds = list(map(ox.diagnostics.min_hidden_size, depths))
    axes.plot(depths, bounds, ":", color="grey", label="bound")
    axes.plot(list(FIGURE_4), list(FIGURE_4.values()), "k.", label="paper")
    labels = [f"{run.config['type'].upper()}, {_variant(run)}" for run in runs]
    for run, label in zip(runs, labels, strict=True):
        _mark(axes, run, run.result["least_width"], label, sorted(set(labels)))
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="depth", ylabel="least width that fits", xticks=depths)
    _legend(figure, [axes])
    return figure


def _mark(axes: Any, run: StoredRun, value: float | None, label: str, labels: list[str]) -> None:
    if value is None:
        return
    number = labels.index(label)
    colour, marker = _COLOURS[number % len(_COLOURS)], "^" if run.is_cut_short else "o"
    is_hollow = bool(run.result["departures"])
    label += ", cut short" * run.is_cut_short + ", off protocol" * is_hollow
    position = run.config["depth"] + 0.16 * (number - (len(labels) - 1) / 2)  # Side by side.
    face = "none" if is_hollow else colour
    axes.plot(position, value, marker, color=colour, markerfacecolor=face, label=label)


def _legend(figure: Any, panels: Any) -> None:
    lines = {line.get_label(): line for axes in panels for line in axes.get_lines()}
    columns = int(figure.get_figwidth() // 1.9)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False)
