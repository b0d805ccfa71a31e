"""Trains every variant on each seed in turn, so that a run cut short still has whole pairs."""

import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch

from oversquash_ext._common import Record
from oversquash_ext._common.files import safe_name
from oversquash_ext._common.measure import median_seconds, peak_bytes
from oversquash_ext._common.seeds import seeded_generator
from oversquash_ext._data.tu.dataset import Dataset
from oversquash_ext._data.tu.folds import Fold
from oversquash_ext._tools.compare.config import NAMES, CompareConfig
from oversquash_ext._tools.compare.inputs import prepare
from oversquash_ext._tools.compare.model import shape_of
from oversquash_ext._tools.compare.task import CompareTask
from oversquash_ext._tools.compare.verdicts import summarise
from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training import _shapes as shapes
from oversquash_ext.training._display import say
from oversquash_ext.training._folder import RESULT
from oversquash_ext.training._loop import settle, train
from oversquash_ext.training._run import departures, name_with_digest
from oversquash_ext.training._task import DIVERGED, OUT_OF_TIME, PRECISIONS, Settings

_TURNS = 9
_ACCURACIES = {f"{split}_accuracy": shapes.FRACTION for split in ("test", "validation", "train")}
_KEPT = _ACCURACIES | {"best_epoch": shapes.COUNT, "seconds": shapes.AMOUNT}
_VARIANT = {
    "variant": shapes.one_of(NAMES),
    "test_accuracy": shapes.FRACTION,
    "test_accuracy_std": shapes.OrNull(shapes.FRACTION),
    "train_accuracy": shapes.FRACTION,
    "runs": shapes.Each(shapes.LIST, _KEPT),
    "difference": shapes.OrNull(shapes.between(-1, 1)),
    "half_interval": shapes.OrNull(shapes.AMOUNT),
    "verdict": shapes.OrNull(shapes.TEXT),
    "parameters": shapes.COUNT,
    "step_seconds": shapes.AMOUNT,
    "peak_bytes": shapes.COUNT,
}


@dataclass(frozen=True)
class CompareRun:
    config: CompareConfig
    data: Dataset
    experiment: str = "compare"
    figures: ClassVar[shapes.Shape] = {
        "variants": shapes.Each(shapes.LIST, _VARIANT),
        "seeds": shapes.COUNT,
        "assumptions": shapes.TEXTS,
        "departures": shapes.TEXTS,
    }

    @property
    def name(self) -> str:
        changed = departures(asdict(self.config), asdict(CompareConfig()), free=["seed"])
        stem = f"compare-{safe_name(self.data.name)}-seed{self.config.seed}"
        return name_with_digest(stem, [self.data.summary()["sha256"], *changed])

    @property
    def record(self) -> Record:
        variants = {"variants": list(self.config.variants)}
        return {"data": self.data.summary()} | asdict(self.config) | variants

    def execute(self, folder: Path, settings: Settings) -> Record:
        identity = (folder, self.experiment, self.record)
        return settle(*identity, settings, lambda: _Trials(self, folder, settings).run())


class _Trials:
    def __init__(self, run: CompareRun, folder: Path, settings: Settings) -> None:
        self.config, self.data, self.record = run.config, run.data, run.record
        self.folder, self.settings, self.seconds = folder, settings, 0.0
        self.device, graphs = torch.device(settings.device), run.data.graphs
        self.inputs, self.shapes, classes = {}, {}, run.data.classes
        for variant in self.config.variants:
            say(f"preparing {NAMES[variant]}", settings)
            self.inputs[variant] = prepare(variant, graphs, self.config, self.device)
            self.shapes[variant] = shape_of(variant, self.config, graphs.x.size(1), classes)

    def run(self) -> Record:
        seeds: list[dict[str, Record]] = []
        stopped = "last seed"
        for number in range(self.config.seeds):
            found = self._run_seed(number)
            if isinstance(found, str):
                stopped = found
                break
            seeds.append(found)
        test_share = len(self._fold(0).test) / len(self.data.graphs.sizes)
        costs = ranks.from_first(self._costs) if seeds else {}
        return {
            "variants": [row | costs[row["variant"]] for row in summarise(seeds, test_share)],
            "seeds": len(seeds),
            "assumptions": self.data.assumptions,
            "departures": [],
            "stopped": stopped,
            "seconds": self.seconds,
        }

    def _fold(self, number: int) -> Fold:
        return self.data.folds[number % len(self.data.folds)]

    def _task(self, variant: str, number: int) -> CompareTask:
        shape, inputs = self.shapes[variant], self.inputs[variant]
        return CompareTask(self.config, variant, shape, inputs, self._fold(number), number)

    def _run_seed(self, number: int) -> dict[str, Record] | str:
        """Each variant's figures, or the reason to stop."""
        found = {}
        for variant in self.config.variants:
            record = self.record | {"variant": variant, "number": number}
            path, settings = self.folder / f"seed-{number}", self.settings.after(self.seconds)
            make_task = partial(self._task, variant, number)
            result = train(path / variant, "compare-training", record, settings, make_task)
            self.seconds += result["seconds"]
            if result["stopped"] in (OUT_OF_TIME, DIVERGED):
                return result["stopped"]
            shapes.check_shape(path / variant / RESULT, result, _KEPT)
            found[variant] = {key: result[key] for key in _KEPT}
            say(f"seed {number}, {NAMES[variant]}: {result['test_accuracy']:.4f}", self.settings)
        return found

    def _costs(self) -> dict[str, Record]:
        """Measures a step on one batch. The variants take turns, so a slow spell hits all."""
        if self.settings.threads:
            torch.set_num_threads(self.settings.threads)  # `settle` sets it back.
        tasks = {variant: self._task(variant, 0) for variant in self.config.variants}
        steps = {variant: self._step_of(task) for variant, task in tasks.items()}
        turns = [
            {variant: median_seconds(step, self.device, 0) for variant, step in steps.items()}
            for _ in range(_TURNS)
        ]
        return {
            variant: {
                "layers": self.shapes[variant].layers,
                "width": self.shapes[variant].width,
                "parameters": sum(weight.numel() for weight in task.model.parameters()),
                "step_seconds": statistics.median(turn[variant] for turn in turns),
                "peak_bytes": peak_bytes(steps[variant], self.device),
                "preparation_seconds": self.inputs[variant].seconds,
            }
            for variant, task in tasks.items()
        }

    def _step_of(self, task: CompareTask) -> Callable[[], None]:
        examples = task.steps(0, seeded_generator(self.config.seed, "cost"))[0][0]
        dtype = PRECISIONS[task.precision]

        def step() -> None:
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                loss = task.measure(task.model, examples)["loss"]
            loss.backward()
            task.optimizer.step()
            task.optimizer.zero_grad()

        return step
