"""For a report: runs that differ only in their seeds, as one."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from oversquash_ext._common import Record
from oversquash_ext._common.output import shown
from oversquash_ext.experiments._report import Cell, StoredRun, marked, without_repeats

PAPER_RUNS = 5


@dataclass(frozen=True)
class Seeds:
    runs: list[StoredRun]
    values: list[float | None]  # None for a run that finished no epoch.

    @property
    def config(self) -> Record:
        return self.runs[0].config

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self._known) if self._known else None

    @property
    def marks(self) -> str:
        is_cut_short = any(run.is_cut_short for run in self.runs)
        is_off = bool(self.runs[0].result["departures"]) or len(self.runs) < PAPER_RUNS
        return marked(is_cut_short, is_off)

    @property
    def _known(self) -> list[float]:
        return [value for value in self.values if value is not None]

    def cells(self, digits: int, scale: float = 1) -> list[str]:
        """The mean ± the population deviation, and each seed's figure."""
        mean, *each = (shown(v and scale * v, digits) for v in (self.mean, *self.values))
        if len(self._known) > 1:
            mean += f" ± {scale * statistics.pstdev(self._known):.{digits}f}"
        return [mean + self.marks, ", ".join(each)]

    def _repeats(self, split: str) -> int | None:
        """None unless every run counted them."""
        counts = {run.result.get(f"{split}_repeats") for run in self.runs}
        return counts.pop() if len(counts) == 1 else None

    def cell_without_repeats(self, split: str, digits: int, scale: float = 1) -> str:
        """For values that were taken without the split's repeats."""
        return without_repeats(self._repeats(split), shown(self.mean and scale * self.mean, digits))

    def record_without_repeats(self, split: str, name: str) -> dict[str, Cell]:
        count = self._repeats(split)
        return {"repeats": count, f"{name}_without_repeats": None if count is None else self.mean}

    def record(self, name: str) -> dict[str, Cell]:
        return {
            name: self.mean,
            "std": statistics.pstdev(self._known) if self._known else None,
            "seeds": " ".join(str(run.config["seed"]) for run in self.runs),
            "by_seed": " ".join(map(json.dumps, self.values)),
            "marks": self.marks,
            "run": "; ".join(run.name for run in self.runs),
        }


def key_without(config: Record, *names: str) -> str:
    return json.dumps(config | dict.fromkeys(("seed", *names)), sort_keys=True)


def by_configuration(runs: Iterable[StoredRun], experiment: str) -> list[list[StoredRun]]:
    """Groups runs that differ only in their seeds. A finished copy of a run stands for all."""
    groups: dict[str, dict[int, StoredRun]] = defaultdict(dict)
    own = (run for run in runs if run.experiment == experiment)
    for run in sorted(own, key=lambda run: (run.config["seed"], run.is_cut_short)):
        groups[key_without(run.config)].setdefault(run.config["seed"], run)
    return [list(group.values()) for group in groups.values()]
