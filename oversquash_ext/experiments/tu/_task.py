import torch
from torch import Tensor

from oversquash_ext._common import Record
from oversquash_ext._common.seeds import derive_seed
from oversquash_ext._data.packed import GraphBatch, PackedGraphs
from oversquash_ext._data.tu.colours import ColouredBatch, Colours
from oversquash_ext._data.tu.dataset import Dataset
from oversquash_ext.experiments.tu._config import Point, TUConfig
from oversquash_ext.experiments.tu._models import build_model
from oversquash_ext.training._classification import FoldTask, classification_sums


class TUTask(FoldTask):
    """One training of one grid point on one fold."""

    def __init__(
        self, config: TUConfig, point: Point, data: Dataset, fold: int, trial: str, tests: bool
    ) -> None:
        """Without `tests`, as in model selection, the test graphs are never touched."""
        device = data.graphs.x.device
        super().__init__(data.folds[fold], point.batch_size, point.patience)
        self.point, self.tests = point, tests
        self.new_tests = self.fold.test[~data.repeats(fold)]
        self.graphs: PackedGraphs | Colours = data.graphs
        # Colours save arithmetic, but their counts would keep a GPU waiting for the host.
        has_colours = config.model == "gin" and not data.has_attributes and device.type == "cpu"
        if has_colours and point.layers:
            self.graphs = data.colours(rounds=point.layers - config.fa)
        self.precision, self.max_periods = config.precision, point.epochs
        self.label = f"fold {fold}, {trial}"
        # FA is no part of the seed, so a pair of runs shares its weights and batches.
        self.seed = derive_seed(config.seed, fold, trial)
        torch.manual_seed(derive_seed(self.seed, "weights"))
        self.model = build_model(config.model, config.fa, point, data).to(device)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(),
            point.learning_rate,
            weight_decay=point.weight_decay,
            fused=True,
        )
        if config.model == "gin":
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 50, 0.5)
        self.max_gradient_norm = 2 if config.model == "diffpool" else None

    def batch(self, graphs: Tensor) -> GraphBatch | ColouredBatch:
        return self.graphs.batch(graphs)

    def sums(self, model: torch.nn.Module, batch: GraphBatch | ColouredBatch) -> dict[str, Tensor]:
        out = model(batch)
        if isinstance(out, Tensor):
            return classification_sums(out, batch.labels)
        logits, own_loss = out
        sums = classification_sums(logits, batch.labels)
        return sums | {"loss": sums["loss"] + own_loss * len(logits)}

    def review(self, row: Record) -> str | None:
        if self.scheduler is not None:
            self.scheduler.step()
        return super().review(row)

    def is_better(self, row: Record, best: Record) -> bool:
        return self._merit(row) >= self._merit(best)  # A tie is a new best.

    def outcome(self, running: dict[str, float]) -> Record:
        best = self.memory["best"]
        if best is None:
            return dict.fromkeys(["best_epoch", "validation_accuracy", "test_accuracy"])
        accuracy = without_repeats = self.test_best() if self.tests else None
        if self.tests and len(self.new_tests) < len(self.fold.test):
            without_repeats = self.test_best(self.new_tests) if len(self.new_tests) else None
        return {
            "best_epoch": best["period"],
            "validation_accuracy": best["validation_accuracy"],
            "test_accuracy": accuracy,
            "test_accuracy_without_repeats": without_repeats,
        }

    def _merit(self, row: Record) -> float:
        return -row["validation_loss"] if self.point.stop == "loss" else row["validation_accuracy"]
