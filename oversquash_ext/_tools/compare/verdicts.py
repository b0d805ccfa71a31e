"""Which differences from the plain model stand out from the noise, in figures and as a plot."""

import statistics
from typing import TYPE_CHECKING

from oversquash_ext._common import Record
from oversquash_ext._common.output import new_figure, printable
from oversquash_ext._common.paired import paired_difference
from oversquash_ext._tools.compare.config import BASE, NAMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BETTER, WORSE, NOISE, TOO_FEW = "better", "worse", "within noise", "too few seeds"
# Two differences of whole graphs often tie, and would then claim to have no noise at all.
LEAST_SEEDS = 3


def summarise(seeds: list[dict[str, Record]], test_share: float) -> list[Record]:
    """A row for each variant. `seeds` has each variant's run, for each finished seed."""
    rows = []
    for variant in seeds[0] if seeds else ():
        runs = [seed[variant] for seed in seeds]
        tested = [run["test_accuracy"] for run in runs]
        gains = [own - seed[BASE]["test_accuracy"] for own, seed in zip(tested, seeds, strict=True)]
        row = {
            "variant": variant,
            "test_accuracy": statistics.fmean(tested),
            "test_accuracy_std": statistics.stdev(tested) if len(seeds) > 1 else None,
            "train_accuracy": statistics.fmean(run["train_accuracy"] for run in runs),
            "runs": runs,
        }
        if variant == BASE:
            rows.append(row | dict.fromkeys(["difference", "half_interval", "verdict"]))
        else:
            rows.append(row | _judge(gains, test_share, len(seeds[0]) - 1))
    return rows


def _judge(gains: list[float], test_share: float, comparisons: int) -> Record:
    if len(gains) < LEAST_SEEDS:
        return {"difference": statistics.fmean(gains), "half_interval": None, "verdict": TOO_FEW}
    mean, _, half = paired_difference(gains, test_share, comparisons)
    verdict = NOISE if abs(mean) <= half + 1e-12 else BETTER if mean > 0 else WORSE
    return {"difference": mean, "half_interval": half, "verdict": verdict}


def plot(rows: list[Record], data_name: str) -> "Figure":
    figure = new_figure(11, 1.4 + 0.33 * len(rows))
    figure.suptitle(printable(data_name), parse_math=False)
    accuracy, gain, time, memory = figure.subplots(1, 4, sharey=True, width_ratios=[3, 3, 2, 2])
    for place, row in enumerate(rows):
        tested = [100 * run["test_accuracy"] for run in row["runs"]]
        accuracy.plot(tested, [place] * len(tested), ".", color="grey", alpha=0.6)
        accuracy.plot(100 * row["test_accuracy"], place, "D", color="C0")
        if row["difference"] is not None:
            half = None if row["half_interval"] is None else 100 * row["half_interval"]
            colour = {BETTER: "C2", WORSE: "C3"}.get(row["verdict"], "grey")
            gain.errorbar(100 * row["difference"], place, xerr=half, fmt="o", color=colour)
        time.barh(place, 1e3 * row["step_seconds"], color="C0")
        memory.barh(place, row["peak_bytes"] / 1e6, color="C0")
    accuracy.set_yticks(range(len(rows)), [NAMES[row["variant"]] for row in rows])
    accuracy.invert_yaxis()
    accuracy.set_xlabel("test accuracy, %: each seed, and the mean")
    gain.axvline(0, color="black", linewidth=0.8)
    gain.set_xlabel("points over plain; grey may be noise")
    time.set_xlabel("ms a step")
    memory.set_xlabel("peak MB in a step")
    return figure
