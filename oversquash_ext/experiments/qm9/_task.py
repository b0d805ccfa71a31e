import math
import statistics

import torch
from torch import Tensor

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.seeds import derive_seed
from oversquash_ext._data.qm9.molecules import CHEMICAL_ACCURACY, TARGETS, Molecules, groups_of
from oversquash_ext.experiments._relational.config import NAMES
from oversquash_ext.experiments._relational.task import RelationalTask, repeats_in
from oversquash_ext.experiments.qm9._config import QM9Config
from oversquash_ext.experiments.qm9._model import QM9Model


class QM9Task(RelationalTask):
    def __init__(
        self, config: QM9Config, splits: dict[str, Molecules], device: torch.device
    ) -> None:
        torch.manual_seed(derive_seed(config.seed, "weights"))
        sizes = {name: molecules.sizes for name, molecules in splits.items()}
        super().__init__(config, QM9Model(config).to(device), sizes)
        self.config, self.device, self.groups = config, device, groups_of(splits)
        self.label = f"{NAMES[config.model]}, {config.variant}"
        columns = [TARGETS.index(target) for target in config.targets]
        self.splits = {
            name: molecules._replace(targets=molecules.targets[:, columns]).to(device)
            for name, molecules in splits.items()
        }
        self.units = torch.tensor([CHEMICAL_ACCURACY[t] for t in config.targets], device=device)

    def sums(self, model: torch.nn.Module, split: str, examples: Tensor) -> dict[str, Tensor]:
        batch = self.splits[split].select(examples).as_batch()
        misses = model(batch) - batch.targets
        errors = misses.detach().abs().sum(0) / self.units
        sums = {"loss": 0.5 * misses.square().sum(), "error": errors.mean()}
        by_target = zip(self.config.targets, errors, strict=True)
        return sums | ({f"error_{name}": own for name, own in by_target} if split == "test" else {})

    def prepare_update(self, examples: int) -> None:
        super().prepare_update(examples)
        config = self.config
        if config.schedule == "cosine":
            self.anneal(config.learning_rate, examples, config.epochs * len(self.sizes["train"]))

    def is_better(self, row: Record, best: Record) -> bool:
        return row["validation_loss"] < best["validation_loss"]

    def outcome(self, running: dict[str, float]) -> Record:
        best, errors, new_errors = self.restore_best(), None, None
        if best is not None:
            errors, new_errors = (
                {name: own[f"test_error_{name}"] for name in self.config.targets} if own else None
                for own in self.test_on("test", self.groups)
            )
            if errors and not all(map(math.isfinite, errors.values())):
                raise UserError(
                    f"the test error is not finite in {self.precision}: the test file's numbers "
                    "are too large for this model"
                )
        depth = len(self.config.is_adjacent)
        covered = self.splits["test"].to(torch.device("cpu")).diameters() <= depth
        return {
            "test_error": errors and statistics.fmean(errors.values()),
            "test_errors": errors,
            "test_repeats": int(repeats_in("test", self.groups).sum()),
            "test_error_without_repeats": new_errors and statistics.fmean(new_errors.values()),
            "test_errors_without_repeats": new_errors,
            "validation_error": best and best["validation_error"],
            "best_epoch": best and best["period"],
            "depth": depth,
            "diameter_coverage": covered.double().mean().item(),
            "parameters": sum(weight.numel() for weight in self.model.parameters()),
        }
