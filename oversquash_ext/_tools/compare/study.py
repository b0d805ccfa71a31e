"""What a comparison is of: a family of models, on one data set with its splits."""

from abc import ABC, abstractmethod

from oversquash_ext._common import Record
from oversquash_ext._tools.compare.config import CompareConfig
from oversquash_ext._tools.compare.metrics import Metric
from oversquash_ext._tools.compare.splits import Splits
from oversquash_ext._tools.compare.verdicts import Design
from oversquash_ext.training._task import Settings, Task


class Study(ABC):
    config: CompareConfig
    record: Record  # All that decides the results. Its "data" has a "name".
    distinctions: list[str]  # What tells its default folder from others, beside the config.
    metric: Metric
    fit: str  # The key of the figure that shows how well a model fits its training data.
    measured: tuple[str, ...]  # The keys of the times and sizes in `costs`.
    splits: Splits
    assumptions: list[str]
    is_stored = True  # Whether its folder outlives the call.

    @abstractmethod
    def prepare(self, settings: Settings) -> list[str]:
        """Readies the variants' data, or refuses. Returns the variants that will train."""

    @abstractmethod
    def task(self, variant: str, number: int) -> Task:
        """The training of a variant with this seed."""

    @abstractmethod
    def costs(self, variant_runs: dict[str, list[Record]]) -> dict[str, Record]:
        """For each variant, the count of its weights and its speed."""

    def tested(self) -> int:
        """How many labels a test part has."""
        return len(self.splits.fold(0).test)

    def design(self) -> Design:
        train, validation, test = map(len, self.splits.fold(0))
        overlap = test / (train + validation) if self.splits.folds[1:] else 0
        return Design(self.tested(), test, overlap)
