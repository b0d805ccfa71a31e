from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from oversquash_ext.experiments._relational.config import RelationalConfig
from oversquash_ext.experiments._relational.optimizers import RMSProp, clip_each_tensor
from oversquash_ext.training._classification import means
from oversquash_ext.training._task import BestEpochTask


def fill_batches(examples: Tensor, sizes: Tensor, budget: int) -> Iterator[Tensor]:
    """Yields batches that stay below `budget` nodes. A larger graph goes alone."""
    start = nodes = 0
    for place, size in enumerate(sizes[examples].tolist()):
        if nodes + size >= budget and place > start:
            yield examples[start:place]
            start, nodes = place, 0
        nodes += size
    yield examples[start:]


def repeats_in(split: str, groups: dict[str, Tensor]) -> Tensor:
    """Whether each graph of the split is a copy of a training or validation graph."""
    return torch.isin(groups[split], torch.cat([groups["train"], groups["valid"]]))


class RelationalTask(BestEpochTask):
    """Trains on batches that are filled up to a number of nodes."""

    def __init__(
        self, config: RelationalConfig, model: torch.nn.Module, sizes: dict[str, Tensor]
    ) -> None:
        """`sizes` has the nodes of each graph of each split, on the CPU."""
        super().__init__(config.patience)
        self.model, self.sizes = model, sizes
        self.seed, self.precision, self.max_periods = config.seed, config.precision, config.epochs
        self.batch_nodes = config.batch_nodes
        if config.optimizer == "adam":
            self.optimizer = torch.optim.Adam(model.parameters(), config.learning_rate, fused=True)
        else:
            self.optimizer = RMSProp(model.parameters(), config.learning_rate)

    @abstractmethod
    def sums(self, model: torch.nn.Module, split: str, examples: Tensor) -> dict[str, Tensor]: ...

    def steps(self, period: int, generator: torch.Generator) -> list[list[Tensor]]:
        sizes = self.sizes["train"]
        order = torch.randperm(len(sizes), generator=generator)
        return [[batch] for batch in fill_batches(order, sizes, self.batch_nodes)]

    def measure(self, model: torch.nn.Module, examples: Tensor) -> dict[str, Tensor]:
        return self.sums(model, "train", examples)

    def prepare_update(self, examples: int) -> None:
        clip_each_tensor(self.model)

    def evaluate(self) -> dict[str, float]:
        return self.means_on("valid", "validation")

    def means_on(self, split: str, prefix: str, chosen: Tensor | None = None) -> dict[str, float]:
        sizes = self.sizes[split]
        examples = torch.arange(len(sizes)) if chosen is None else chosen
        batches = fill_batches(examples, sizes, self.batch_nodes)
        sums = (self.sums(self.model, split, part) for part in batches)
        return means(prefix, sums, len(examples))

    def test_on(
        self, split: str, groups: dict[str, Tensor]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """The means over the split, and over those of its graphs that are no repeats."""
        tested, is_repeat = self.means_on(split, split), repeats_in(split, groups)
        if not is_repeat.any():
            return tested, tested
        new = (~is_repeat).nonzero().squeeze(1)
        return tested, self.means_on(split, split, new) if len(new) else {}
