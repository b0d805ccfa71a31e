from functools import cached_property

import torch
from torch import Tensor

from oversquash_ext.experiments._best_epoch import BestEpochTask
from oversquash_ext.experiments._classification import classification_sums, means
from oversquash_ext.experiments.compare._config import NAMES, CompareConfig
from oversquash_ext.experiments.compare._inputs import Batch, Inputs
from oversquash_ext.experiments.compare._model import Network, Shape
from oversquash_ext.experiments.tu._folds import Fold
from oversquash_ext.training._formats import Record
from oversquash_ext.training._task import EvenSteps, derive_seed


class CompareTask(BestEpochTask):
    """One variant with one seed. It never stops early, so all variants take the same steps."""

    def __init__(
        self,
        config: CompareConfig,
        variant: str,
        shape: Shape,
        inputs: Inputs,
        fold: Fold,
        number: int,
    ) -> None:
        super().__init__(patience=config.epochs)
        self.precision, self.max_periods = config.precision, config.epochs
        self.label, self.batch_size = f"seed {number}, {NAMES[variant]}", config.batch_size
        # The variant is no part of the seed, so all share their batches and what weights they can.
        self.seed = derive_seed(config.seed, number)
        device = inputs.graphs.x.device
        self.fold = Fold(*(part.to(device) for part in fold))
        self.inputs = inputs.standardised(self.fold.train)
        torch.manual_seed(derive_seed(self.seed, "weights"))
        self.model = Network(variant, shape).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), config.learning_rate, fused=True)

    def steps(self, period: int, generator: torch.Generator) -> EvenSteps:
        train = self.fold.train
        shuffled = train[torch.randperm(len(train), generator=generator).to(train.device)]
        return EvenSteps(shuffled, self.batch_size)

    def measure(self, model: torch.nn.Module, examples: Tensor) -> dict[str, Tensor]:
        return _sums(model, self.inputs.batch(examples))

    def evaluate(self) -> dict[str, float]:
        sums = (_sums(self.model, batch) for batch in self._validation_batches)
        return means("validation", sums, len(self.fold.validation))

    def is_better(self, row: Record, best: Record) -> bool:
        return row["validation_accuracy"] >= best["validation_accuracy"]

    def outcome(self, running: dict[str, float]) -> Record:
        best, test = self.restore_best(), self.fold.test
        if best is None:
            return {}
        sums = (self.measure(self.model, part) for part in test.split(self.batch_size))
        return {
            "best_epoch": best["period"],
            "train_accuracy": best["train_accuracy"],
            "validation_accuracy": best["validation_accuracy"],
            "test_accuracy": means("test", sums, len(test))["test_accuracy"],
        }

    @cached_property
    def _validation_batches(self) -> list[Batch]:
        return list(map(self.inputs.batch, self.fold.validation.split(self.batch_size)))


def _sums(model: torch.nn.Module, batch: Batch) -> dict[str, Tensor]:
    return classification_sums(model(batch), batch.graphs.labels)
