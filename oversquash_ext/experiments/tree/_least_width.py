"""Figure 4: the least width that fits a depth, by experiment and by counting."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import oversquash_ext as ox
from oversquash_ext._common import Record
from oversquash_ext.experiments.tree._config import TreeConfig, preset
from oversquash_ext.experiments.tree._run import TreeRun
from oversquash_ext.experiments.tree._task import LEAST_GAIN
from oversquash_ext.training import _shapes as shapes
from oversquash_ext.training._display import say
from oversquash_ext.training._folder import RESULT
from oversquash_ext.training._loop import settle
from oversquash_ext.training._run import name_with_digest
from oversquash_ext.training._task import DIVERGED, OUT_OF_TIME, Settings

WIDTHS = (4, 8, 16, 32, 64, 128, 256, 512)
# The stopping rule records no gain smaller than this, so a closer fit could not be seen.
FITS = 1 - LEAST_GAIN
_KEPT = {
    "train_accuracy": shapes.OrNull(shapes.FRACTION),
    "epochs": shapes.COUNT,
    "stopped": str,
    "seconds": shapes.AMOUNT,
}


@dataclass(frozen=True)
class LeastWidthRun:
    """Tries the widths from the narrowest up. A bisection would trust a stuck seed."""

    config: TreeConfig
    widths: tuple[int, ...]
    experiment: str = "tree-least-width"
    figures: ClassVar[shapes.Shape] = {
        "least_width": shapes.OrNull(shapes.COUNT),
        "width_bound": shapes.COUNT,
        "tried": [{"dim": shapes.COUNT} | _KEPT],
        "departures": [str],
    }

    def __post_init__(self) -> None:
        self._trials()

    @property
    def name(self) -> str:
        widths = [] if self.widths == WIDTHS else [str(self.widths)]
        stem = TreeRun(self.config).stem.replace("tree", self.experiment, 1)
        return name_with_digest(stem, self._departures() + widths)

    @property
    def record(self) -> Record:
        return self.config.record | {"dim": None, "widths": list(self.widths)}

    def execute(self, folder: Path, settings: Settings) -> Record:
        identity = (folder, self.experiment, self.record)
        return settle(*identity, settings, lambda: self._search(folder, settings))

    def _search(self, folder: Path, settings: Settings) -> Record:
        tried: list[Record] = []
        stopped = "no width fits"
        for trial in self._trials():
            dim, spent = trial.config.dim, sum(result["seconds"] for result in tried)
            result = trial.execute(folder / f"dim-{dim}", settings.after(spent))
            shapes.check_shape(folder / f"dim-{dim}" / RESULT, result, _KEPT)
            tried.append({"dim": dim} | {key: result[key] for key in _KEPT})
            say(f"width {dim}: {result['train_accuracy']} ({result['stopped']})", settings)
            if result["stopped"] in (OUT_OF_TIME, DIVERGED):
                stopped = result["stopped"]
                break
            if (result["train_accuracy"] or 0) >= FITS:
                stopped = "a width fits"
                break
        return {
            "least_width": tried[-1]["dim"] if stopped == "a width fits" else None,
            "train_accuracy": tried[-1]["train_accuracy"],
            "width_bound": ox.diagnostics.min_hidden_size(self.config.arities.count(2)),
            "tried": tried,
            "stopped": stopped,
            "seconds": sum(result["seconds"] for result in tried),
            "departures": self._departures(),
        }

    def _trials(self) -> list[TreeRun]:
        return [TreeRun(replace(self.config, dim=dim), "tree-width-trial") for dim in self.widths]

    def _departures(self) -> list[str]:
        config = self.config
        return replace(config, dim=preset("paper", config.type, config.depth).dim).departures()
