from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

import torch
from tqdm import tqdm

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._data.cache import file_digest, joint_digest
from oversquash_ext._data.splits import check_new, check_not_copies
from oversquash_ext._data.varmisuse.layout import FOLDERS, GENERATED, locate
from oversquash_ext._data.varmisuse.store import Store, prepare
from oversquash_ext.experiments.varmisuse._config import VarMisuseConfig
from oversquash_ext.experiments.varmisuse._published import FEWEST_TRAINING_GRAPHS
from oversquash_ext.experiments.varmisuse._task import VarMisuseTask
from oversquash_ext.training._loop import train
from oversquash_ext.training._run import name_with_digest
from oversquash_ext.training._shapes import COUNT, FRACTION, IfPresent, OrNull, Shape
from oversquash_ext.training._task import Settings

NOT_THE_PAPERS = "samples made from Python source, not the paper's data"
Files = dict[str, tuple[Path, ...]]


@dataclass(frozen=True)
class VarMisuseRun:
    config: VarMisuseConfig
    files: Files
    data: Record  # The summary of what `files` held when the run was configured.
    experiment: str = "varmisuse"
    figures: ClassVar[Shape] = {
        "seen_accuracy": OrNull(FRACTION),
        "seen_chance": OrNull(FRACTION),
        "unseen_accuracy": OrNull(FRACTION),
        "unseen_chance": OrNull(FRACTION),
        "seen_repeats": IfPresent(COUNT),
        "seen_accuracy_without_repeats": IfPresent(FRACTION),
        "unseen_repeats": IfPresent(COUNT),
        "unseen_accuracy_without_repeats": IfPresent(FRACTION),
        "best_epoch": OrNull(COUNT),
        "periods": COUNT,
        "departures": [str],
    }

    @classmethod
    def on(cls, folder: Path, config: VarMisuseConfig, is_quiet: bool) -> "VarMisuseRun":
        """Reads every file that the cache lacks, so that a bad record shows before training."""
        files = locate(folder)
        every = [path for own in files.values() for path in own]
        for path in tqdm(every, "reading", unit="file", delay=2, leave=False, disable=is_quiet):
            prepare(path)
        groups = {split: Store(own).fingerprints for split, own in files.items()}
        counts = {split: len(own) for split, own in groups.items()}
        for split, count in counts.items():
            if not count and split != "unseen":
                raise UserError(f"the files in {FOLDERS[split]}/ of {folder} hold no samples")
        for split in ("seen", "unseen"):
            check_not_copies(groups["train"], groups["valid"], groups[split], f"{folder}, {split}")
        check_new("unseen", groups["unseen"], "seen", groups["seen"], str(folder))
        is_generated = (files["train"][0].parents[1] / GENERATED).exists()
        return cls(config, files, {"sha256": _digest(files), "generated": is_generated} | counts)

    @property
    def name(self) -> str:
        config = self.config
        fa = "" if config.fa == "none" else f"-fa-{config.fa}"
        stem = f"varmisuse-{config.model}{fa}-seed{config.seed}"
        return name_with_digest(stem, [self.data["sha256"], *self.departures()])

    @property
    def record(self) -> Record:
        return {"data": self.data} | asdict(self.config)

    def departures(self) -> list[str]:
        found = self.config.departures()
        if self.data["generated"]:
            return [NOT_THE_PAPERS, *found]
        if self.data["train"] < FEWEST_TRAINING_GRAPHS:
            return [f"{self.data['train']:,} training graphs, not the paper's data", *found]
        return found

    def execute(self, folder: Path, settings: Settings) -> Record:
        def make_task() -> VarMisuseTask:
            if _digest(self.files) != self.data["sha256"]:
                raise UserError("the data files changed after this run was configured")
            splits = {split: Store(own) for split, own in self.files.items()}
            for split, store in splits.items():
                store.keep(self.config.subset(split, len(store.sizes)))
            return VarMisuseTask(self.config, splits, torch.device(settings.device))

        notes = self.departures()
        return train(folder, self.experiment, self.record, settings, make_task, departures=notes)


def _digest(files: Files) -> str:
    return joint_digest([list(map(file_digest, own)) for own in files.values()])
