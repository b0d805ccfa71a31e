import math
from collections.abc import Callable

import torch
from torch import Tensor

from oversquash_ext._common import Record
from oversquash_ext._common.seeds import derive_seed
from oversquash_ext.experiments.tree._config import TreeConfig
from oversquash_ext.experiments.tree._data import generate
from oversquash_ext.experiments.tree._model import TreeModel
from oversquash_ext.experiments.tree._plan import FewTreesPlanner, Plan, Planner, SmallBatchPlanner
from oversquash_ext.graph._transfers import upload
from oversquash_ext.training._classification import classification_sums, means
from oversquash_ext.training._task import EvenSteps, Task

LEAST_GAIN = 1e-4


class TreeTask(Task):
    """Trains in the authors' rounds: `eval_every` copies of the training set, shuffled as one."""

    model: TreeModel

    def __init__(self, config: TreeConfig, device: torch.device) -> None:
        self.config, self.seed, self.precision = config, config.seed, config.precision
        self.label = f"{config.type} depth {config.depth}"
        self.max_periods = math.ceil(config.max_epochs / config.eval_every)
        self.data = generate(config, device)
        torch.manual_seed(derive_seed(config.seed, "weights"))
        self.model = TreeModel(config).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), config.learning_rate, fused=True)
        self.memory = {"best": None, "stale_rounds": 0, "epochs": 0}
        if config.schedule == "plateau":
            self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
                self.optimizer, "max", 0.5, patience=10, threshold=LEAST_GAIN, threshold_mode="abs"
            )
        self._planners: dict[tuple[object, ...], Planner] = {}

    def steps(self, period: int, generator: torch.Generator) -> EvenSteps:
        config, order = self.config, self._order(self._epochs_in(period), generator)
        if config.type == "gin":
            return EvenSteps(order, config.batch_size, config.accum_grad)
        # Without BatchNorm, one large batch has the same gradient, and shares more.
        return EvenSteps(order, config.batch_size * config.accum_grad)

    def plan(self, examples: Tensor) -> Plan:
        values, dtype = self.data.values, self.model.readout.weight.dtype
        permutations, keys = examples // values.size(1), examples % values.size(1)
        counts = self.config.type == "gin" and self.model.training
        kind: Callable[..., Planner]
        if self.config.shuffle == "permutations" and self.model.training:
            kind, size = FewTreesPlanner, [len(permutations.unique_consecutive())]
        elif 4 * len(examples) < len(values):
            kind, size = SmallBatchPlanner, [len(examples)]
        else:
            kind, size = Planner, []
        if (key := (kind, counts, *size)) not in self._planners:
            self._planners[key] = kind(self.config, values, dtype, counts, *size)
        return self._planners[key].plan(permutations, keys)

    def measure(self, model: torch.nn.Module, examples: Tensor) -> dict[str, Tensor]:
        return classification_sums(model(self.plan(examples)), self.data.labels(examples))

    def prepare_update(self, examples: int) -> None:
        config = self.config
        if config.schedule == "cosine":
            self.anneal(config.learning_rate, examples, config.max_epochs * len(self.data.train))

    def evaluate(self) -> dict[str, float]:
        test = self.data.test
        return means(
            "test", (self.measure(self.model, part) for part in test.split(2048)), len(test)
        )

    def review(self, row: Record) -> str | None:
        memory, watched = self.memory, f"{self.config.stop}_accuracy"
        if self.scheduler is not None:
            self.scheduler.step(row["train_accuracy"])
        memory["epochs"] += self._epochs_in(row["period"] - 1)
        if memory["best"] is None or row[watched] > memory["best"][watched] + LEAST_GAIN:
            memory["best"] = {key: row[key] for key in ("train_accuracy", "test_accuracy")}
            memory["best"]["best_epoch"] = memory["epochs"]
            memory["stale_rounds"] = 0
            return "perfect fit" if row[watched] == 1 else None
        memory["stale_rounds"] += 1
        return "no gain" if memory["stale_rounds"] >= self.config.patience else None

    def outcome(self, running: dict[str, float]) -> Record:
        best = self.memory["best"] or {
            "train_accuracy": running.get("train_accuracy"),
            "test_accuracy": None,
            "best_epoch": None,
        }
        return best | {
            "epochs": self.memory["epochs"],
            "examples": self.data.values.numel(),
            "chance": 1 / self.data.values.size(1),
            "departures": self.config.departures(),
        }

    def _order(self, epochs: int, generator: torch.Generator) -> Tensor:
        """Shuffles so many copies of the training set."""
        train, (permutations, leaves) = self.data.train, self.data.values.shape
        if self.config.shuffle == "examples":
            order = upload(torch.randperm(epochs * len(train), generator=generator), train.device)
        else:
            places = torch.randperm(epochs * permutations, generator=generator).view(epochs, -1)
            order = upload(places, train.device)[:, train // leaves].flatten().argsort(stable=True)
        return train[order % len(train)]

    def _epochs_in(self, period: int) -> int:
        config = self.config
        return min(config.eval_every, config.max_epochs - period * config.eval_every)
