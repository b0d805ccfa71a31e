"""One training with any loss and metric, on graphs or on nodes."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.seeds import derive_seed, seeded_generator
from oversquash_ext._compat.pyg import forgetting_sequentials
from oversquash_ext._tools.compare.config import CompareConfig
from oversquash_ext._tools.compare.metrics import METRICS
from oversquash_ext._tools.compare.objective import Objective
from oversquash_ext._tools.compare.splits import Splits
from oversquash_ext._tools.compare.targets import Part, Targets
from oversquash_ext.training._task import BestEpochTask, Steps

RESAMPLES = 30


class Feed(Protocol):
    def outputs(self, model: Module, graphs: Tensor, recurs: bool = False) -> Tensor:
        """Runs the model on a batch of these graphs. One that `recurs` may be kept."""


class Recipe(NamedTuple):
    optimizer: Callable[[Iterable[Parameter]], Optimizer] | None = None
    scheduler: Callable[[Optimizer], Any] | None = None
    patience: int | None = None


@dataclass(frozen=True)
class Scoring:
    """All that the variants share."""

    config: CompareConfig
    targets: Targets
    objective: Objective
    splits: Splits
    recipe: Recipe

    def __post_init__(self) -> None:
        metric = self.objective.metric
        for number in range(min(self.config.seeds, len(self.splits.folds))):
            for name, part in zip(("train", "validation", "test"), self.parts(number), strict=True):
                y = self.targets.y[part.counts]
                if len(y) == 0:
                    raise UserError(f"fold {number}: the {name} part has no labels")
                is_scored = name != "train" and metric.name in METRICS
                if is_scored and math.isnan(metric.measure(y.float().nan_to_num(), y)):
                    raise UserError(
                        f"fold {number}: no label has both classes in the {name} part, so it has "
                        f"no {metric.name}. Give other splits, or another metric."
                    )

    def parts(self, number: int) -> list[Part]:
        return [self.targets.part(own, self.splits.of_nodes) for own in self.splits.fold(number)]


def seed_everything(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    _seed_the_others(seed)


def _seed_the_others(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class ScoredTask(BestEpochTask):
    def __init__(
        self, scoring: Scoring, make_model: Callable[[], Module], feed: Feed, number: int
    ) -> None:
        config, recipe = scoring.config, scoring.recipe
        super().__init__(recipe.patience or config.epochs)
        self.scoring, self.feed, self.number = scoring, feed, number
        self.targets, self.metric = scoring.targets, scoring.objective.metric
        self.train, self.validation, self.test = scoring.parts(number)
        self.precision, self.max_periods = config.precision, config.epochs
        # The variant is no part of the seed, so all share their batches and what weights they can.
        self.seed = derive_seed(config.seed, number)
        seed_everything(derive_seed(self.seed, "weights"))
        with forgetting_sequentials():
            self.model = make_model()
        weights = list(self.model.parameters())
        if recipe.optimizer is not None:
            self.optimizer = recipe.optimizer(weights)
        else:
            is_fused = all(own.is_floating_point() and own.is_contiguous() for own in weights)
            self.optimizer = torch.optim.Adam(weights, config.learning_rate, fused=is_fused)
        if recipe.scheduler is not None:
            self.scheduler = recipe.scheduler(self.optimizer)

    def steps(self, period: int, generator: torch.Generator) -> Steps:
        graphs, size = self.train.graphs, self.scoring.config.batch_size
        batches = list(graphs[torch.randperm(len(graphs), generator=generator)].split(size))
        if len(batches[-1]) == 1 < size:  # A BatchNorm after the readout could not train on it.
            batches[-2:] = [torch.cat(batches[-2:])]
        return [[batch] for batch in batches]

    def measure(self, model: Module, examples: Tensor) -> dict[str, Tensor]:
        _seed_the_others(torch.initial_seed())  # The loop has seeded torch for this step.
        loss = self.scoring.objective.loss(*self._predict(model, self.train, examples, False))
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise UserError("loss(out, y) must return one number, as a tensor with a gradient")
        return {"loss": loss.reshape(()) * len(examples)}

    def evaluate(self) -> dict[str, float]:
        return {f"validation_{self.metric.name}": self.score(*self.predictions(self.validation))}

    def is_better(self, row: Record, best: Record) -> bool:
        gain = row[key := f"validation_{self.metric.name}"] - best[key]
        return gain >= 0 if self.metric.higher_is_better else gain <= 0

    def review(self, row: Record) -> str | None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(row[f"validation_{self.metric.name}"])
        elif self.scheduler is not None:
            self.scheduler.step()
        return super().review(row)

    def outcome(self, running: dict[str, float]) -> Record:
        if (best := self.restore_best()) is None:
            return {}
        name, splits = self.metric.name, self.scoring.splits
        out, y = self.predictions(self.test)
        found = {key: best[key] for key in ("train_loss", f"validation_{name}")}
        found |= {"best_epoch": best["period"], f"test_{name}": _finite(self.score(out, y))}
        graph_of = self.targets.graph_of[self.test.counts]
        if splits.has_repeats:
            is_new = ~torch.isin(graph_of, splits.repeats(self.number))
            found[f"test_{name}_without_repeats"] = self._score_of(out, y, is_new.nonzero()[:, 0])
        if splits.retests(self.scoring.config.seeds):
            units = torch.arange(len(y)) if splits.of_nodes else graph_of
            found["resampled"] = [self._score_of(out, y, rows) for rows in self._resamples(units)]
        return found

    def predictions(self, part: Part) -> tuple[Tensor, Tensor]:
        """The outputs and the labels of a whole part, on the CPU."""
        _seed_the_others(torch.initial_seed())
        batches = part.graphs.split(self.scoring.config.batch_size)
        found = [self._predict(self.model, part, own, part is self.validation) for own in batches]
        out, y = (torch.cat(column).cpu() for column in zip(*found, strict=True))
        return out.to(torch.promote_types(out.dtype, torch.float32)), y

    def score(self, out: Tensor, y: Tensor) -> float:
        # An argmax would make a finite score of NaN.
        return math.nan if out.isnan().any() else float(self.metric.measure(out.clone(), y.clone()))

    def _predict(
        self, model: Module, part: Part, graphs: Tensor, recurs: bool
    ) -> tuple[Tensor, Tensor]:
        return self.targets.select(part, graphs, self.feed.outputs(model, graphs, recurs))

    def _score_of(self, out: Tensor, y: Tensor, rows: Tensor) -> float | None:
        try:
            return _finite(self.score(out[rows], y[rows])) if len(rows) else None
        except (ValueError, ZeroDivisionError):  # As from a metric that finds one class only.
            return None

    def _resamples(self, units: Tensor) -> Iterable[Tensor]:
        """The bootstrap: the same rows for every training that has this test part."""
        tested = self.test.counts.nonzero()
        generator = seeded_generator(self.scoring.config.seed, "resamples", int(tested.sum()))
        distinct, unit_of = units.unique(return_inverse=True)
        for count in [len(distinct)] * RESAMPLES:
            drawn = torch.randint(count, (count,), generator=generator).bincount(minlength=count)
            yield torch.repeat_interleave(drawn[unit_of])


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
