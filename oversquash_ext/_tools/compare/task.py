import torch
from torch import Tensor

from oversquash_ext._common import Record
from oversquash_ext._common.seeds import derive_seed
from oversquash_ext._tools.compare.config import NAMES, CompareConfig
from oversquash_ext._tools.compare.inputs import Batch, Inputs
from oversquash_ext._tools.compare.model import Network, Shape
from oversquash_ext._tools.compare.splits import Splits
from oversquash_ext.training._classification import FoldTask, classification_sums


class CompareTask(FoldTask):
    """One variant with one seed. It never stops early, so all variants take the same steps."""

    def __init__(
        self,
        config: CompareConfig,
        variant: str,
        shape: Shape,
        inputs: Inputs,
        splits: Splits,
        number: int,
    ) -> None:
        device = inputs.graphs.x.device
        super().__init__(splits.fold(number), config.batch_size, patience=config.epochs)
        self.repeats = splits.repeats(number) if splits.has_repeats else None
        self.precision, self.max_periods = config.precision, config.epochs
        self.label = f"seed {number}, {NAMES[variant]}"
        # The variant is no part of the seed, so all share their batches and what weights they can.
        self.seed = derive_seed(config.seed, number)
        self.inputs = inputs.standardised(self.fold.train)
        torch.manual_seed(derive_seed(self.seed, "weights"))
        self.model = Network(variant, shape).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), config.learning_rate, fused=True)

    def batch(self, graphs: Tensor) -> Batch:
        return self.inputs.batch(graphs)

    def sums(self, model: torch.nn.Module, batch: Batch) -> dict[str, Tensor]:
        return classification_sums(model(batch), batch.graphs.labels)

    def is_better(self, row: Record, best: Record) -> bool:
        return row["validation_accuracy"] >= best["validation_accuracy"]

    def outcome(self, running: dict[str, float]) -> Record:
        if (best := self.memory["best"]) is None:
            return {}
        found = {
            "best_epoch": best["period"],
            "train_accuracy": best["train_accuracy"],
            "validation_accuracy": best["validation_accuracy"],
            "test_accuracy": self.test_best(),
        }
        if self.repeats is not None:
            new = self.fold.test[~torch.isin(self.fold.test, self.repeats)]
            found["test_accuracy_without_repeats"] = self.test_best(new) if len(new) else None
        return found
