"""The loss and the accuracy of a classifier, and its training on one fold."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from oversquash_ext._data.splits import Fold
from oversquash_ext.training._task import BestEpochTask, EvenSteps


def classification_sums(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {
        "loss": cross_entropy(logits, labels, reduction="sum"),
        "accuracy": (logits.argmax(1) == labels).sum(),
    }


def means(prefix: str, batches: Iterable[dict[str, Tensor]], examples: int) -> dict[str, float]:
    sums = list(batches)
    return {
        f"{prefix}_{key}": sum(batch[key].item() for batch in sums) / examples for key in sums[0]
    }


class FoldTask(BestEpochTask):
    """Classifies the graphs of one fold. A period is an epoch."""

    def __init__(self, fold: Fold, batch_size: int, patience: int) -> None:
        super().__init__(patience)
        self.fold, self.batch_size = fold, batch_size

    @abstractmethod
    def batch(self, graphs: Tensor) -> Any: ...

    @abstractmethod
    def sums(self, model: torch.nn.Module, batch: Any) -> dict[str, Tensor]: ...

    def steps(self, period: int, generator: torch.Generator) -> EvenSteps:
        train = self.fold.train
        shuffled = train[torch.randperm(len(train), generator=generator)]
        return EvenSteps(shuffled, self.batch_size)

    def measure(self, model: torch.nn.Module, examples: Tensor) -> dict[str, Tensor]:
        return self.sums(model, self.batch(examples))

    def evaluate(self) -> dict[str, float]:
        sums = (self.sums(self.model, batch) for batch in self._validation_batches)
        return means("validation", sums, len(self.fold.validation))

    def test_best(self, graphs: Tensor | None = None) -> float:
        """The best epoch's accuracy on these graphs, or on all test graphs."""
        self.restore_best()
        graphs = self.fold.test if graphs is None else graphs
        sums = (self.measure(self.model, part) for part in graphs.split(self.batch_size))
        return means("test", sums, len(graphs))["test_accuracy"]

    @cached_property
    def _validation_batches(self) -> list[Any]:
        return list(map(self.batch, self.fold.validation.split(self.batch_size)))
