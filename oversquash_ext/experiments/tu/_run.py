"""Errica et al.'s protocol: in each fold, choose on validation, then train afresh and test."""

import statistics
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import safe_name
from oversquash_ext._data.tu.dataset import Dataset, read_dataset
from oversquash_ext.experiments.tu._config import Point, TUConfig
from oversquash_ext.experiments.tu._published import SIZES
from oversquash_ext.experiments.tu._task import TUTask
from oversquash_ext.training import _shapes as shapes
from oversquash_ext.training._display import say
from oversquash_ext.training._folder import RESULT
from oversquash_ext.training._loop import settle, train
from oversquash_ext.training._run import name_with_digest
from oversquash_ext.training._task import DIVERGED, OUT_OF_TIME, Settings

_SHARE = shapes.Kind(
    "a number from 0 to below 1", lambda value: shapes.FRACTION.fits(value) and value < 1
)
WITHOUT_REPEATS = "test_accuracy_without_repeats"
_REPEATS = {
    "test_repeats": shapes.IfPresent(shapes.COUNT),
    WITHOUT_REPEATS: shapes.IfPresent(shapes.FRACTION),
}
_FOLD = {
    "fold": shapes.COUNT,
    "chosen": shapes.COUNT,
    "test_accuracy": shapes.FRACTION,
    "test_share": _SHARE,
    **_REPEATS,
}
_POINT = {"validation_accuracy": shapes.FRACTION}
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
        "folds": shapes.Each(shapes.LIST, _FOLD),
        "assumptions": shapes.TEXTS,
        "departures": shapes.TEXTS,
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
        config = self.config
        lists = {"grid": [point.record() for point in config.grid], "folds": list(config.folds)}
        return {"data": self.data} | asdict(config) | lists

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


def accuracy_over(folds: list[Record]) -> Record:
    accuracies = [fold["test_accuracy"] for fold in folds]
    if not accuracies:
        return {"test_accuracy": None, "test_accuracy_std": None}
    return {
        "test_accuracy": statistics.fmean(accuracies),
        "test_accuracy_std": statistics.pstdev(accuracies),
    }


def repeats_over(folds: list[Record]) -> Record:
    """How many test graphs repeat one that was trained on, and the accuracy without them."""
    counts = [fold.get("test_repeats") for fold in folds]
    return {
        "test_repeats": None if None in counts else sum(filter(None, counts)),
        WITHOUT_REPEATS: _mean_of_all(folds, WITHOUT_REPEATS),
    }


def _mean_of_all(records: list[Record], key: str) -> float | None:
    values = [record[key] for record in records if record.get(key) is not None]
    return statistics.fmean(values) if 0 < len(values) == len(records) else None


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
        each = config.final_runs + (len(config.grid) if len(config.grid) > 1 else 0)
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
        return accuracy_over(folds) | repeats_over(folds) | counts | ending

    def _run_fold(self, fold: int) -> Record:
        grid, scores = self.config.grid, []
        if len(grid) > 1:
            scores = [self._score(fold, number, point) for number, point in enumerate(grid)]
        ranked = [(score, number) for number, score in enumerate(scores) if score is not None]
        if scores and not ranked:
            raise _Stop(DIVERGED)
        chosen = max(ranked)[1] if ranked else 0  # The later point wins a tie.
        runs: list[Record] = []
        repeats = int(self.data.repeats(fold).sum())
        for number in range(self.config.final_runs):
            result = self._train(fold, f"final-{number}", grid[chosen], tests=True)
            if result["stopped"] == DIVERGED:
                raise _Stop(DIVERGED)
            kept = ("test_accuracy", "validation_accuracy", "best_epoch")
            new = result.get(WITHOUT_REPEATS) if repeats else result["test_accuracy"]
            runs.append(
                {key: result[key] for key in kept}
                | {WITHOUT_REPEATS: new, "epochs": result["periods"]}
            )
        return {
            "fold": fold,
            "test_accuracy": statistics.fmean(run["test_accuracy"] for run in runs),
            "test_repeats": repeats,
            WITHOUT_REPEATS: _mean_of_all(runs, WITHOUT_REPEATS),
            "test_share": len(self.data.folds[fold].test) / self.owner.data["graphs"],
            "chosen": chosen,
            "validation_accuracies": scores,
            "runs": runs,
        }

    def _score(self, fold: int, number: int, point: Point) -> float | None:
        result = self._train(fold, f"point-{number}", point, tests=False)
        if result["stopped"] != DIVERGED:
            return result["validation_accuracy"]
        say(f"fold {fold}: left out grid point {number}, whose loss is not finite", self.settings)
        return None

    def _train(self, fold: int, trial: str, point: Point, tests: bool) -> Record:
        record = self.shared_record | {"fold": fold, "trial": trial} | point.record()
        path = self.folder / f"fold-{fold}" / trial
        make_task = partial(TUTask, self.config, point, self.data, fold, trial, tests)
        result = train(path, "tu-training", record, self.settings.after(self.seconds), make_task)
        self.seconds += result["seconds"]
        if result["stopped"] == OUT_OF_TIME:
            raise _Stop(OUT_OF_TIME)
        if result["stopped"] != DIVERGED:
            shapes.check_shape(path / RESULT, result, _FINAL_RUN if tests else _POINT)
        return result
