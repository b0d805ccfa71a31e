import torch
from torch import Tensor

from oversquash_ext._common import Record
from oversquash_ext._common.seeds import derive_seed
from oversquash_ext._data.varmisuse.store import Store
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments._relational.task import RelationalTask, repeats_in
from oversquash_ext.experiments.varmisuse._batch import join
from oversquash_ext.experiments.varmisuse._config import VarMisuseConfig
from oversquash_ext.experiments.varmisuse._model import VarMisuseModel

_GRAPHS_AT_FULL_RATE = 30


def is_correct(logits: Tensor) -> Tensor:
    """Whether the first logit beats every other. An arg-max would count a tie for it."""
    return logits[:, 0] > logits[:, 1:].amax(1)


class VarMisuseTask(RelationalTask):
    def __init__(
        self, config: VarMisuseConfig, splits: dict[str, Store], device: torch.device
    ) -> None:
        torch.manual_seed(derive_seed(config.seed, "weights"))
        sizes = {name: store.sizes for name, store in splits.items()}
        super().__init__(config, VarMisuseModel(config).to(device), sizes)
        self.config, self.splits, self.device = config, splits, device
        self.label = NAMES[config.model] + " + FA" * (config.fa != "none")

    def sums(self, model: torch.nn.Module, split: str, examples: Tensor) -> dict[str, Tensor]:
        batch = join(self.splits[split].read(examples), self.config, self.device)
        logits = model(batch)
        sums = {"loss": -logits.log_softmax(1)[:, 0].sum(), "accuracy": is_correct(logits).sum()}
        if split in ("seen", "unseen"):
            sums["chance"] = (batch.scored[:, 1:] >= 0).sum(1).reciprocal().sum()
        return sums

    def prepare_update(self, examples: int) -> None:
        super().prepare_update(examples)
        if self.config.scale_learning_rate:
            rate = self.config.learning_rate * examples / _GRAPHS_AT_FULL_RATE
            self.optimizer.param_groups[0]["lr"] = rate

    def is_better(self, row: Record, best: Record) -> bool:
        is_too_early = best["period"] < self.config.first_kept_epoch
        return is_too_early or row["validation_accuracy"] > best["validation_accuracy"]

    def outcome(self, running: dict[str, float]) -> Record:
        best, figures = self.restore_best(), Record()
        groups = {split: store.fingerprints for split, store in self.splits.items()}
        for split in ("seen", "unseen"):
            tested, new = self.test_on(split, groups) if best and len(groups[split]) else ({}, {})
            figures |= {key: tested.get(key) for key in (f"{split}_accuracy", f"{split}_chance")}
            figures[f"{split}_repeats"] = int(repeats_in(split, groups).sum())
            figures[f"{split}_accuracy_without_repeats"] = new.get(f"{split}_accuracy")
        return figures | {
            "validation_accuracy": best and best["validation_accuracy"],
            "best_epoch": best and best["period"],
            "parameters": sum(weight.numel() for weight in self.model.parameters()),
        }
