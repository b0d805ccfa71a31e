from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

import torch

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._data.cache import file_digest, joint_digest
from oversquash_ext._data.qm9.files import load_molecules
from oversquash_ext._data.qm9.molecules import TARGETS, groups_of
from oversquash_ext._data.splits import check_not_copies
from oversquash_ext.experiments.qm9._config import QM9Config
from oversquash_ext.experiments.qm9._published import SIZES
from oversquash_ext.experiments.qm9._task import QM9Task
from oversquash_ext.training import _shapes as shapes
from oversquash_ext.training._loop import train
from oversquash_ext.training._run import name_with_digest
from oversquash_ext.training._task import Settings


def summarise(files: dict[str, Path]) -> Record:
    digest = _digest(files)
    return {"sha256": digest} | _checked_counts(tuple(files.items()), digest)


@cache
def _checked_counts(files: tuple[tuple[str, Path], ...], digest: str) -> dict[str, int]:
    """Counts and compares the splits once. A sweep asks for each of its runs."""
    groups = groups_of({split: load_molecules(path) for split, path in files})
    check_not_copies(groups["train"], groups["valid"], groups["test"], str(files[0][1].parent))
    return {split: len(own) for split, own in groups.items()}


def _digest(files: dict[str, Path]) -> str:
    return joint_digest([file_digest(path) for path in files.values()])


@dataclass(frozen=True)
class QM9Run:
    config: QM9Config
    files: dict[str, Path]
    data: Record  # The summary of what `files` held when the run was configured.
    experiment: str = "qm9"
    figures: ClassVar[shapes.Shape] = {
        "test_errors": shapes.OrNull(shapes.ByName(shapes.AMOUNT)),
        "test_repeats": shapes.IfPresent(shapes.COUNT),
        "test_error_without_repeats": shapes.IfPresent(shapes.AMOUNT),
        "test_errors_without_repeats": shapes.IfPresent(shapes.ByName(shapes.AMOUNT)),
        "best_epoch": shapes.OrNull(shapes.COUNT),
        "periods": shapes.COUNT,
        "depth": shapes.COUNT,
        "diameter_coverage": shapes.FRACTION,
        "departures": [str],
    }

    @property
    def name(self) -> str:
        config = self.config
        targets = "all" if config.targets == TARGETS else "_".join(config.targets)
        variant = "" if config.variant == "base" else f"-{config.variant}"
        stem = f"qm9-{config.model}{variant}-{targets}-seed{config.seed}"
        return name_with_digest(stem, [self.data["sha256"], *self.departures()])

    @property
    def record(self) -> Record:
        return {"data": self.data} | self.config.record

    def departures(self) -> list[str]:
        found = self.config.departures()
        if (counts := tuple(self.data[split] for split in self.files)) != SIZES:
            found.append(f"other files, of {_listed(counts)} molecules (paper: {_listed(SIZES)})")
        for name in ("max_train", "max_held_out"):
            if (most := getattr(self.config, name)) is not None:
                found.append(f"{name} {most} (paper: all)")
        return found

    def execute(self, folder: Path, settings: Settings) -> Record:
        def make_task() -> QM9Task:
            if _digest(self.files) != self.data["sha256"]:
                raise UserError("the data files changed after this run was configured")
            splits = {}
            for split, path in self.files.items():
                molecules = load_molecules(path)
                splits[split] = molecules.select(self.config.subset(split, len(molecules.targets)))
            return QM9Task(self.config, splits, torch.device(settings.device))

        notes = self.departures()
        return train(folder, self.experiment, self.record, settings, make_task, departures=notes)


def _listed(counts: tuple[int, ...]) -> str:
    return " / ".join(f"{count:,}" for count in counts)
