import torch
from torch import Tensor

from oversquash_ext._common import Record
from oversquash_ext._common.seeds import derive_seed
from oversquash_ext._data.packed import GraphBatch, PackedGraphs
from oversquash_ext._data.tu.colours import ColouredBatch, Colours
from oversquash_ext._data.tu.dataset import Dataset
from oversquash_ext._data.tu.node_sets import FeatureSums, NodeBatch, NodeSets, as_one_batch
from oversquash_ext.experiments.tu._config import CHOICES, Point, TUConfig
from oversquash_ext.experiments.tu._models import build_model
from oversquash_ext.experiments.tu._models.gin import GIN
from oversquash_ext.experiments.tu._models.nostruct import DeepSets, Fingerprint
from oversquash_ext.experiments.tu._models.sage import SAGE
from oversquash_ext.training._classification import FoldTask, classification_sums

_Graphs = PackedGraphs | Colours | NodeSets | FeatureSums
_Batch = GraphBatch | ColouredBatch | NodeBatch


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
        self.precision, self.max_periods = config.precision, point.epochs
        self.label = f"fold {fold}, {trial}"
        # FA is no part of the seed, so a pair of runs shares its weights and batches.
        self.seed = derive_seed(config.seed, fold, trial)
        torch.manual_seed(derive_seed(self.seed, "weights"))
        self.model = build_model(config.model, config.fa, point, data).to(device)
        self.graphs = _prepared(self.model, config, data)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(),
            point.learning_rate,
            weight_decay=point.weight_decay,
            fused=True,
        )
        if config.model == "gin":
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 50, 0.5)
        self.max_gradient_norm = 2 if config.model == "diffpool" else None

    def batch(self, graphs: Tensor) -> _Batch:
        return self.graphs.batch(graphs)

    def sums(self, model: torch.nn.Module, batch: _Batch) -> dict[str, Tensor]:
        out = model(batch)
        if isinstance(out, Tensor):
            return classification_sums(out, batch.labels)
        logits, own_loss = out
        sums = classification_sums(logits, batch.labels)
        return sums | {"loss": sums["loss"] + own_loss * len(logits)}

    def review(self, row: Record) -> str | None:
        if self.scheduler is not None:
            self.scheduler.step()
        return self._track_best(row)

    def _track_best(self, row: Record) -> str | None:
        return super().review(row)

    def is_better(self, row: Record, best: Record) -> bool:
        return _is_new_best(row, best, self.point.stop)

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


class BothStopsTask(TUTask):
    """Scores a point under each stopping rule, as if it had trained under that rule alone."""

    def __init__(
        self, config: TUConfig, point: Point, data: Dataset, fold: int, trial: str
    ) -> None:
        super().__init__(config, point, data, fold, trial, tests=False)
        self.memory = dict.fromkeys(CHOICES["stop"])  # The row of each rule's best epoch.

    def _track_best(self, row: Record) -> str | None:
        for stop, best in self.memory.items():
            has_ended = best is not None and row["period"] - best["period"] > self.patience
            if best is None or (not has_ended and _is_new_best(row, best, stop)):
                self.memory[stop] = row
        latest = max(best["period"] for best in self.memory.values())
        return "no gain" if row["period"] - latest >= self.patience else None

    def outcome(self, running: dict[str, float]) -> Record:
        return {
            f"by_{stop}": best
            and {"best_epoch": best["period"], "validation_accuracy": best["validation_accuracy"]}
            for stop, best in self.memory.items()
        }


def _prepared(model: torch.nn.Module, config: TUConfig, data: Dataset) -> _Graphs:
    """The graphs in the form that spares the model the most work in each step."""
    graphs = data.graphs
    match model:
        # Colours save arithmetic, but their counts would keep a GPU waiting for the host.
        case GIN() if not data.has_attributes and graphs.x.is_cpu:
            return data.colours(rounds=len(model.convs) - config.fa)
        # Without the weights to scale them down, sums over walks could overflow 16 bits.
        case SAGE() if model.gains_from_walks(graphs.x) and config.precision == "float32":
            return NodeSets(model.walks(as_one_batch(graphs)), graphs)
        case Fingerprint():
            return FeatureSums(graphs)
        case DeepSets():
            return NodeSets(graphs.x, graphs)
    return graphs


def _is_new_best(row: Record, best: Record, stop: str) -> bool:
    """A tie is a new best."""
    if stop == "loss":
        return row["validation_loss"] <= best["validation_loss"]
    return row["validation_accuracy"] >= best["validation_accuracy"]
