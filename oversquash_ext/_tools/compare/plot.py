"""A comparison's report as a figure."""

from typing import TYPE_CHECKING

from oversquash_ext._common import Record
from oversquash_ext._common.output import new_figure, printable
from oversquash_ext._tools.compare.config import label_of
from oversquash_ext._tools.compare.text import metric_words, scale_of
from oversquash_ext._tools.compare.verdicts import BETTER, WORSE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STEP = {"step_seconds": ("ms a step", 1e3), "peak_bytes": ("peak MB in a step", 1e-6)}
_EPOCH = {"epoch_seconds": ("seconds an epoch", 1.0)}


def plot(report: Record) -> "Figure":
    rows, key, scale = report["variants"], f"test_{report['metric']}", scale_of(report)
    costs = _STEP if all(_STEP.keys() <= row.keys() for row in rows) else _EPOCH
    figure = new_figure(11, 1.6 + 0.33 * len(rows))
    figure.suptitle(printable(report["config"]["data"]["name"]), parse_math=False)
    widths = [3, 3] + [2] * len(costs)
    score, gain, *bars = figure.subplots(1, len(widths), sharey=True, width_ratios=widths)
    for place, row in enumerate(rows):
        tested = [scale * run[key] for run in row["runs"] if run[key] is not None]
        score.plot(tested, [place] * len(tested), ".", color="grey", alpha=0.6)
        if row[key] is not None:
            score.plot(scale * row[key], place, "D", color="C0")
        if row["difference"] is not None:
            half = None if row["half_interval"] is None else scale * row["half_interval"]
            colour = {BETTER: "C2", WORSE: "C3"}.get(row["verdict"], "grey")
            gain.errorbar(scale * row["difference"], place, xerr=half, fmt="o", color=colour)
        elif row["verdict"]:
            gain.text(0, place, f" {row['verdict']}", color="C3", va="center", parse_math=False)
    for axes, (name, (label, factor)) in zip(bars, costs.items(), strict=True):
        axes.barh(range(len(rows)), [factor * row[name] for row in rows], color="C0")
        axes.set_xlabel(label)
    labels = [label_of(row["variant"]) for row in rows]
    score.set_yticks(range(len(rows)), labels, parse_math=False)
    score.invert_yaxis()
    score.set_xlabel(f"test {metric_words(report)}:\neach seed, and the mean")
    gain.axvline(0, color="black", linewidth=0.8)
    gain.set_xlabel("over plain; grey may be noise")
    return figure
