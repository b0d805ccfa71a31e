"""Judges the measured figures against their targets, and lays them out."""

import statistics
from dataclasses import asdict, dataclass

from oversquash_ext._common.output import table


@dataclass(frozen=True)
class Figure:
    """A measured value, with its target if it has one."""

    work: str
    workload: str
    device: str
    measure: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def verdict(self):
        if self.at_least is not None:
            return "met" if self.value >= self.at_least else "short"
        if self.at_most is not None:
            return "met" if self.value <= self.at_most else "short"
        return None

    def to_dict(self):
        return asdict(self) | {"verdict": self.verdict}


class Scorecard:
    """The races of a run, each as its `extra_info`, and every figure."""

    def __init__(self):
        self.races, self.figures = [], []

    def targets(self):
        """The figures that have one. The short ones come last, where a terminal shows them."""
        judged = [figure for figure in (*self.figures, *self._means()) if figure.verdict]
        return sorted(judged, key=lambda figure: figure.verdict == "short")

    def _means(self):
        ratios = {}
        for race in self.races:
            key = race["work"], race["device"], race["target_of_the_mean"]
            ratios.setdefault(key, []).append(race["ratio"])
        for (work, device, least), own in ratios.items():
            mean = statistics.geometric_mean(own)
            yield Figure(work, f"mean of {len(own)}", device, "ratio", mean, at_least=least)

    def to_dict(self):
        targets = self.targets()
        met = sum(figure.verdict == "met" for figure in targets)
        return {"met": met, "short": len(targets) - met, "targets": [*map(Figure.to_dict, targets)]}

    def sections(self):
        """The text under each title."""
        raced = {(race["work"], race["workload"]) for race in self.races}
        others = [
            figure
            for figure in self.figures
            if not figure.verdict
            and ((figure.work, figure.workload) not in raced or figure.measure not in _IN_A_ROW)
        ]
        count = "{met} met and {short} short, of {0} targets."
        targets = self.targets()
        return {
            "speed beside the peers": _table(list(map(_race_row, self.races))),
            "other figures": _table(list(map(_figure_row, others))),
            "scorecard": _table(list(map(_figure_row, targets)))
            + count.format(len(targets), **self.to_dict()),
        }


RATIO, LIMIT_SHARE, MEMORY_SHARE = _IN_A_ROW = "ratio", "share of the limit", "share of the memory"


def _race_row(race):
    return {
        "work": race["work"],
        "device": race["device"],
        "workload": race["workload"],
        "ours ms": _ms(race["seconds"]),
        "fastest peer": race["peer"],
        "peer ms": _ms(race["peer_seconds"]),
        "ratio": _number(race["ratio"]),
        "limit ms": _ms(race["limit_seconds"]),
        "set by": race["limit_set_by"],
        "share": _percent(race["limit_share"]),
        "memory": _percent(race["memory_share"]),
    }


def _figure_row(figure):
    bound = figure.at_least, figure.at_most
    signs = zip((">=", "<="), bound, strict=True)
    return {
        "work": figure.work,
        "device": figure.device,
        "workload": figure.workload,
        "measure": figure.measure,
        "value": _number(figure.value),
        "target": "".join(f"{sign} {own:.4g}" for sign, own in signs if own is not None),
        "verdict": "SHORT" if figure.verdict == "short" else figure.verdict,
    }


def _table(rows):
    """Leaves out the empty columns."""
    if not rows:
        return ""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return table([columns, *([row[name] or "" for name in columns] for row in rows)]) + "\n"


def _number(value):
    return f"{value:.{3 if value < 1 else 2}f}"


def _ms(seconds):
    return None if seconds is None else f"{1e3 * seconds:.3f}"


def _percent(share):
    return None if share is None else f"{share:.0%}"
