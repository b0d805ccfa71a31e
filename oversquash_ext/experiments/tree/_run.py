from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch

from oversquash_ext._common import Record
from oversquash_ext.experiments.tree._config import TreeConfig
from oversquash_ext.experiments.tree._task import TreeTask
from oversquash_ext.training._loop import train
from oversquash_ext.training._run import name_with_digest
from oversquash_ext.training._shapes import COUNT, FRACTION, OrNull, Shape
from oversquash_ext.training._task import Settings


@dataclass(frozen=True)
class TreeRun:
    config: TreeConfig
    experiment: str = "tree"
    figures: ClassVar[Shape] = {
        "train_accuracy": OrNull(FRACTION),
        "test_accuracy": OrNull(FRACTION),
        "epochs": COUNT,
        "chance": FRACTION,
        "departures": [str],
    }

    @property
    def stem(self) -> str:
        config = self.config
        shape = "chain" if config.chain else "depth"
        fa = "" if config.fa == "none" else f"-fa-{config.fa}"
        return f"tree-{config.type}{fa}-{shape}{config.depth}-seed{config.seed}"

    @property
    def name(self) -> str:
        return name_with_digest(self.stem, self.config.departures())

    @property
    def record(self) -> Record:
        return self.config.record

    def execute(self, folder: Path, settings: Settings) -> Record:
        make_task = partial(TreeTask, self.config, torch.device(settings.device))
        return train(folder, self.experiment, self.record, settings, make_task)
