from abc import abstractmethod

from oversquash_ext._common import Record
from oversquash_ext.training._task import Task


class BestEpochTask(Task):
    """Keeps the model of the best epoch, and stops after `patience` epochs without a better."""

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.memory = {"best": None, "best_model": None}

    @abstractmethod
    def is_better(self, row: Record, best: Record) -> bool: ...

    def review(self, row: Record) -> str | None:
        best = self.memory["best"]
        if best is None or self.is_better(row, best):
            weights = {key: value.clone() for key, value in self.model.state_dict().items()}
            self.memory = {"best": row, "best_model": weights}
            return None
        return "no gain" if row["period"] - best["period"] >= self.patience else None

    def restore_best(self) -> Record | None:
        """Returns the best epoch's row, if an epoch has ended."""
        if self.memory["best"] is not None:
            self.model.load_state_dict(self.memory["best_model"])
        return self.memory["best"]
