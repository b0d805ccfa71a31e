"""Errica et al.'s protocol: in each fold, choose on validation, then train afresh and test."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import safe_name
from oversquash_ext._data.tu.dataset import Dataset, read_dataset
from oversquash_ext.experiments.tu._config import CHOICES, Point, TUConfig
from oversquash_ext.experiments.tu._figures import (
    WITHOUT_REPEATS,
    accuracy_over,
    mean_of_all,
    repeats_over,
    total_of_all,
)
from oversquash_ext.experiments.tu._published import SIZES
from oversquash_ext.experiments.tu._task import BothStopsTask, TUTask
from oversquash_ext.training import _shapes as shapes
from oversquash_ext.training._display import say
from oversquash_ext.training._folder import RESULT, stored_config
from oversquash_ext.training._loop import settle, train
from oversquash_ext.training._run import name_with_digest
from oversquash_ext.training._task import DIVERGED, OUT_OF_TIME, Settings

_SHARE = shapes.Between(0, math.nextafter(1, 0))
_REPEATS = {
    "test_repeats": shapes.IfPresent(shapes.COUNT),
    WITHOUT_REPEATS: shapes.IfPresent(shapes.FRACTION),
}
_DEAD = {"dead_runs": shapes.IfPresent(shapes.COUNT)}
_FOLD_RUN = {
    "test_accuracy": shapes.FRACTION,
    "best_epoch": shapes.COUNT,
    "dead": shapes.IfPresent(bool),
}
_FOLD = {
    "fold": shapes.COUNT,
    "chosen": shapes.COUNT,
    "test_accuracy": shapes.FRACTION,
    "test_share": _SHARE,
    "runs": [_FOLD_RUN],
    **_REPEATS,
    **_DEAD,
}
_POINT = {"validation_accuracy": shapes.FRACTION}
_BOTH_STOPS = {
    "periods": shapes.COUNT,
    **{
        f"by_{stop}": shapes.OrNull(_POINT | {"best_epoch": shapes.COUNT})
        for stop in CHOICES["stop"]
    },
}
_FINAL_RUN = {
    "test_accuracy": shapes.FRACTION,
    WITHOUT_REPEATS: shapes.IfPresent(shapes.FRACTION),
    **_POINT,
    "best_epoch": shapes.COUNT,
    "periods": shapes.COUNT,
}


@dataclass(frozen=True)
class TURun:
    config: TUConfig
    source: Path
    data: Record  # The summary of what `source` held when the run was configured.
    splits_copies: bool
    # Spares a second reading. A sweep's runs go without, to stay small.
    dataset: Dataset | None = field(default=None, repr=False)
    experiment: str = "tu"
    figures: ClassVar[shapes.Shape] = {
        "test_accuracy": shapes.OrNull(shapes.FRACTION),
        "test_accuracy_std": shapes.OrNull(shapes.FRACTION),
        **_REPEATS,
        **_DEAD,
        "folds": [_FOLD],
        "assumptions": [str],
        "departures": [str],
    }

    def __post_init__(self) -> None:
        for fold in self.config.folds:
            if not 0 <= fold < self.data["folds"]:
                raise UserError(f"the folds are 0 to {self.data['folds'] - 1}, not {fold}")

    @property
    def name(self) -> str:
        config, name = self.config, safe_name(self.data["name"])
        folds = "_".join(map(str, config.folds))
        folds = "" if len(config.folds) == self.data["folds"] else f"-fold{folds}"
        stem = f"tu-{name}-{config.model}{'-fa' * config.fa}{folds}-seed{config.seed}"
        return name_with_digest(stem, [self.data["sha256"], *self.departures()])

    @property
    def record(self) -> Record:
        return {"data": self.data} | self.config.record()

    def continuing(self, folder: Path) -> "TURun":
        return replace(self, config=self.config.continuing(stored_config(folder)))

    def departures(self) -> list[str]:
        data, found = self.data, self.config.departures(self.data["has_attributes"])
        sizes = SIZES.get(data["name"].upper())
        if sizes is not None and any(data[key] != size for key, size in sizes.items()):
            found.append("data of another size than the paper's")
        if sizes is not None and not data["has_fold_file"]:
            found.append("drawn folds (paper: Errica et al.'s fold file)")
        return found

    def execute(self, folder: Path, settings: Settings) -> Record:
        identity = (folder, self.experiment, self.record)
        return settle(*identity, settings, lambda: _Protocol(self, folder, settings).run())


class _Stop(Exception):
    """Ends the protocol early. Its text is the reason."""


class _Protocol:
    def __init__(self, run: TURun, folder: Path, settings: Settings) -> None:
        self.owner, self.config, self.folder, self.settings = run, run.config, folder, settings
        self.seconds = 0.0
        self.shared_record = {key: value for key, value in run.record.items() if key != "grid"}
        data = run.dataset or self._read()
        self.data = replace(data, graphs=data.graphs.to(torch.device(settings.device)))

    def _read(self) -> Dataset:
        data = read_dataset(self.owner.source, self.config.seed, self.owner.splits_copies)
        if data.summary() != self.owner.data:
            raise UserError(f"{self.owner.source} changed while the run was starting")
        return data

    def run(self) -> Record:
        config, folds, stopped = self.config, [], "last fold"
        for note in self.data.assumptions:
            say(f"assumed: {note}", self.settings)
        each = config.final_runs + (len(self._selection()) if len(config.grid) > 1 else 0)
        say(f"folds: {len(config.folds)}; trainings in each: {each}", self.settings)
        try:
            for number in config.folds:
                folds.append(fold := self._run_fold(number))
                say(f"fold {number}: test accuracy {fold['test_accuracy']:.4f}", self.settings)
        except _Stop as stop:
            stopped = str(stop)
        counts = {key: self.owner.data[key] for key in ("graphs", "nodes", "features", "classes")}
        notes = {"assumptions": self.data.assumptions, "departures": self.owner.departures()}
        ending = {"folds": folds, **notes, "stopped": stopped, "seconds": self.seconds}
        dead = {"dead_runs": total_of_all(folds, "dead_runs")}
        return accuracy_over(folds) | repeats_over(folds) | dead | counts | ending

    def _run_fold(self, fold: int) -> Record:
        grid = self.config.grid
        scores = self._scores(fold) if len(grid) > 1 else []
        ranked = [(score, number) for number, score in enumerate(scores) if score is not None]
        if scores and not ranked:
            raise _Stop(DIVERGED)
        chosen = max(ranked)[1] if ranked else 0  # The later point wins a tie.
        runs: list[Record] = []
        repeats = int(self.data.repeats(fold).sum())
        tested = partial(TUTask, tests=True)
        for number in range(self.config.final_runs):
            result = self._train(fold, f"final-{number}", grid[chosen], tested, _FINAL_RUN)
            if result["stopped"] == DIVERGED:
                raise _Stop(DIVERGED)
            kept = ("test_accuracy", "validation_accuracy", "best_epoch")
            new = result.get(WITHOUT_REPEATS) if repeats else result["test_accuracy"]
            runs.append(
                {key: result[key] for key in kept}
                | {WITHOUT_REPEATS: new, "epochs": result["periods"]}
                | {"dead": self._is_chance(fold, result["validation_accuracy"])}
            )
        return {
            "fold": fold,
            "test_accuracy": statistics.fmean(run["test_accuracy"] for run in runs),
            "test_repeats": repeats,
            WITHOUT_REPEATS: mean_of_all(runs, WITHOUT_REPEATS),
            "dead_runs": sum(run["dead"] for run in runs),
            "test_share": len(self.data.folds[fold].test) / self.owner.data["graphs"],
            "chosen": chosen,
            "validation_accuracies": scores,
            "runs": runs,
        }

    def _is_chance(self, fold: int, validation_accuracy: float) -> bool:
        """Whether always naming the commonest class would do as well, within a standard error."""
        labels = self.data.graphs.labels[self.data.folds[fold].validation]
        commonest = int(labels.bincount().max()) / len(labels)
        error = math.sqrt(commonest * (1 - commonest) / len(labels))
        return commonest < 1 and validation_accuracy <= commonest + error

    def _selection(self) -> list[list[int]]:
        """For each training of the model selection, the numbers of the points that it scores."""
        groups: dict[Point, list[int]] = {}
        for number, point in enumerate(self.config.grid):
            key = replace(point, stop="loss") if self.config.shares_trainings else point
            groups.setdefault(key, []).append(number)
        return list(groups.values())

    def _scores(self, fold: int) -> list[float | None]:
        scores: dict[int, float | None] = {}
        for numbers in self._selection():
            scores |= zip(numbers, self._score(fold, numbers), strict=True)
            for number in (number for number in numbers if scores[number] is None):
                note = f"fold {fold}: left out grid point {number}, whose loss is not finite"
                say(note, self.settings)
        return [scores[number] for number in sorted(scores)]

    def _score(self, fold: int, numbers: list[int]) -> list[float | None]:
        points, trial = [self.config.grid[number] for number in numbers], f"point-{numbers[0]}"
        if len(points) == 1:
            result = self._train(fold, trial, points[0], partial(TUTask, tests=False), _POINT)
            return [None if result["stopped"] == DIVERGED else result["validation_accuracy"]]
        result = self._train(fold, trial, points[0], BothStopsTask, _BOTH_STOPS)
        # A rule that had ended before the loss blew up keeps its score.
        last = result["periods"] - points[0].patience if result["stopped"] == DIVERGED else math.inf
        bests = (result[f"by_{point.stop}"] for point in points)
        return [b["validation_accuracy"] if b and b["best_epoch"] <= last else None for b in bests]

    def _train(
        self, fold: int, trial: str, point: Point, task: Callable[..., TUTask], shape: shapes.Shape
    ) -> Record:
        record = self.shared_record | {"fold": fold, "trial": trial} | point.record()
        path = self.folder / f"fold-{fold}" / trial
        make_task = partial(task, self.config, point, self.data, fold, trial)
        result = train(path, "tu-training", record, self.settings.after(self.seconds), make_task)
        self.seconds += result["seconds"]
        if result["stopped"] == OUT_OF_TIME:
            raise _Stop(OUT_OF_TIME)
        if result["stopped"] != DIVERGED or shape is _BOTH_STOPS:
            shapes.check_shape(path / RESULT, result, shape)
        return result
