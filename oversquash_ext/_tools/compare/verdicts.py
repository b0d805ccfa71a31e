"""Which differences from the plain model stand out from the noise."""

import math
import statistics
from typing import NamedTuple

from oversquash_ext._common import Record
from oversquash_ext._tools.compare.config import BASE
from oversquash_ext._tools.compare.metrics import Metric

BETTER, WORSE, UNCLEAR, TOO_FEW = "better", "worse", "no clear difference", "too few seeds"
FAILED, BASE_FAILED = "diverged", "plain diverged"
LEAST_SEEDS = 3


class Design(NamedTuple):
    """How the seeds were tested."""

    tested: int  # The labels in a test part.
    members: int  # The graphs or nodes that were dealt to it.
    overlap: float  # Tested over untested ones, if the seeds have several folds. Otherwise 0.


def summarise(
    seeds: list[dict[str, Record]], metric: Metric, fit: str, design: Design
) -> list[Record]:
    """A row for each variant. `seeds` has each variant's run, for each finished seed."""
    rows, key = [], f"test_{metric.name}"
    for variant in seeds[0] if seeds else ():
        runs, base = ([seed[name] for seed in seeds] for name in (variant, BASE))
        failed = [number for number, run in enumerate(runs) if run[key] is None]
        means = [key, f"validation_{metric.name}", fit, f"{key}_without_repeats"]
        has_spread = len(runs) > 1 and not failed
        row = {
            "variant": variant,
            **{name: _mean(runs, name) for name in means if any(name in run for run in runs)},
            f"{key}_std": statistics.stdev(run[key] for run in runs) if has_spread else None,
            "diverged_seeds": failed,
            "runs": [{name: run[name] for name in run if name != "resampled"} for run in runs],
            **dict.fromkeys(["difference", "half_interval", "verdict"]),
        }
        if failed or any(run[key] is None for run in base):
            row["verdict"] = FAILED if failed else BASE_FAILED
        elif variant != BASE:
            row |= _judge(runs, base, metric, design, comparisons=len(seeds[0]) - 1)
        rows.append(row)
    return rows


def _mean(runs: list[Record], key: str) -> float | None:
    """Of all seeds or of none: the mean of those that survived would flatter."""
    values = [run.get(key) for run in runs]
    return None if None in values else statistics.fmean(run[key] for run in runs)


def _judge(
    runs: list[Record], base: list[Record], metric: Metric, design: Design, comparisons: int
) -> Record:
    from scipy.special import stdtrit  # Slow to import.

    key, count = f"test_{metric.name}", len(runs)
    differences = [own[key] - other[key] for own, other in zip(runs, base, strict=True)]
    mean = statistics.fmean(differences)
    if count < LEAST_SEEDS:
        return {"difference": mean, "verdict": TOO_FEW}
    # On a small test part differences often tie, and would claim to have no noise at all.
    grain = max(abs(run[key]) for run in (*runs, *base)) / design.tested
    deviation = max(statistics.stdev(differences), grain / 2)
    # Each source of noise, as a standard error with its degrees of freedom. Folds share training
    # graphs, hence the term of Nadeau & Bengio (2003).
    errors: list[tuple[float, float]] = [
        (deviation * math.sqrt(1 / count + design.overlap), count - 1)
    ]
    if len(resampled := _resampled_means(runs, base)) > 1:
        freedom = max(design.members - 1, 1)  # The bootstrap of few members is too narrow.
        error = statistics.stdev(resampled) * math.sqrt(1 + 1 / freedom)
        errors.append((error, 1 / (1 / freedom + 1 / (len(resampled) - 1))))
    level = 1 - 0.025 / comparisons  # Bonferroni's.
    half = math.hypot(*(error * float(stdtrit(freedom, level)) for error, freedom in errors))
    is_better = (mean > 0) == metric.higher_is_better
    verdict = UNCLEAR if abs(mean) <= half else BETTER if is_better else WORSE
    return {"difference": mean, "half_interval": half, "verdict": verdict}


def _resampled_means(runs: list[Record], base: list[Record]) -> list[float]:
    """The mean difference on each resample of the test parts on which the metric has a value."""
    columns = zip(*(run.get("resampled", []) for run in (*runs, *base)), strict=False)
    return [
        statistics.fmean(own[: len(runs)]) - statistics.fmean(own[len(runs) :])
        for own in columns
        if None not in own
    ]
