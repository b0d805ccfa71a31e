"""Our own GIN, which needs no PyG, on a TU set or on any other that we read."""

import statistics
from collections.abc import Callable
from dataclasses import asdict

import torch
from torch.nn.functional import one_hot

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.measure import peak_bytes, take_turns
from oversquash_ext._common.seeds import seeded_generator
from oversquash_ext._data.copies import copy_groups
from oversquash_ext._data.graph_set import GraphSet
from oversquash_ext._data.packed import PackedGraphs
from oversquash_ext._data.tu.dataset import MAX_FEATURE_ENTRIES, Dataset
from oversquash_ext._tools.compare.config import NAMES, CompareConfig
from oversquash_ext._tools.compare.fingerprint import fingerprint
from oversquash_ext._tools.compare.inputs import prepare
from oversquash_ext._tools.compare.metrics import METRICS
from oversquash_ext._tools.compare.model import Network, shape_of
from oversquash_ext._tools.compare.objective import Goal, choose_objective
from oversquash_ext._tools.compare.scoring import Recipe, ScoredTask, Scoring
from oversquash_ext._tools.compare.splits import Splits, make_splits
from oversquash_ext._tools.compare.study import Study
from oversquash_ext._tools.compare.targets import Targets
from oversquash_ext._tools.compare.task import CompareTask
from oversquash_ext.training import _ranks as ranks
from oversquash_ext.training._display import say
from oversquash_ext.training._task import PRECISIONS, Settings, Task

_TURNS = 27
_FEW_CLASSES = 1000  # A small set may lack most of that many.


class _GinStudy(Study):
    measured = ("step_seconds", "peak_bytes")

    def __init__(
        self, config: CompareConfig, graphs: PackedGraphs, outputs: int, data: Record
    ) -> None:
        self.config, self.graphs, self.distinctions = config, graphs, [data["sha256"]]
        self.record = {"data": data} | asdict(config) | {"variants": list(config.variants)}
        features = graphs.x.size(1)
        self.shapes = {own: shape_of(own, config, features, outputs) for own in config.variants}

    def prepare(self, settings: Settings) -> list[str]:
        self.device, self.threads, self.inputs = torch.device(settings.device), settings.threads, {}
        for variant in self.config.variants:
            say(f"preparing {NAMES[variant]}", settings)
            self.inputs[variant] = prepare(variant, self.graphs, self.config, self.device)
        return list(self.config.variants)

    def costs(self, variant_runs: dict[str, list[Record]]) -> dict[str, Record]:
        return ranks.from_first(self._costs)

    def _costs(self) -> dict[str, Record]:
        """Measures a step on one batch."""
        if self.threads:
            torch.set_num_threads(self.threads)  # `settle` sets it back.
        tasks = {variant: self.task(variant, 0) for variant in self.config.variants}
        steps = {variant: self._step_of(task) for variant, task in tasks.items()}
        times = take_turns(steps, self.device, _TURNS, 0)
        return {
            variant: {
                "layers": self.shapes[variant].layers,
                "width": self.shapes[variant].width,
                "parameters": sum(weight.numel() for weight in task.model.parameters()),
                "step_seconds": statistics.median(times[variant]),
                "peak_bytes": peak_bytes(steps[variant], self.device),
                "preparation_seconds": self.inputs[variant].seconds,
            }
            for variant, task in tasks.items()
        }

    def _step_of(self, task: Task) -> Callable[[], None]:
        examples = task.steps(0, seeded_generator(self.config.seed, "cost"))[0][0]
        dtype = PRECISIONS[task.precision]

        def step() -> None:
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                loss = task.measure(task.model, examples)["loss"]
            loss.backward()
            task.optimizer.step()
            task.optimizer.zero_grad()

        return step


class TuStudy(_GinStudy):
    """Classifies as `oversquash tu` does, and so also knows the training accuracy."""

    metric, fit = METRICS["accuracy"], "train_accuracy"

    def __init__(self, config: CompareConfig, data: Dataset) -> None:
        super().__init__(config, data.graphs, data.classes, data.summary())
        self.splits, self.assumptions = Splits(data.folds, False, data.groups), data.assumptions

    def task(self, variant: str, number: int) -> Task:
        shape, inputs = self.shapes[variant], self.inputs[variant]
        return CompareTask(self.config, variant, shape, inputs, self.splits, number)


class GraphSetStudy(_GinStudy):
    fit = "train_loss"

    def __init__(
        self, config: CompareConfig, found: GraphSet, goal: Goal, split_copies: bool
    ) -> None:
        assert found.y is not None
        y, notes = found.y if found.y.is_floating_point() else found.y.squeeze(1), [*found.notes]
        outputs = _classes(y, goal) or y[0].numel()
        identity = {"loss": fingerprint(goal.loss), "metric": fingerprint(goal[1:])}
        objective = choose_objective(goal, y, torch.Size([outputs]), notes)
        targets = Targets(y, found.sizes if found.labels_nodes else None, objective.is_known)
        of_nodes = found.labels_nodes and (found.splits is not None or len(found.sizes) == 1)
        if of_nodes or split_copies:
            groups = torch.arange(len(y) if of_nodes else len(found.sizes))
        else:
            groups = copy_groups(found.edge_index, found.sizes, found.x, found.edge_attr)
        self.splits = make_splits(
            found.splits, of_nodes, groups, targets, objective, config.seed, notes
        )
        self.scoring = Scoring(config, targets, objective, self.splits, Recipe())
        self.metric, self.assumptions = objective.metric, notes
        x = _features(found, notes)
        digest = fingerprint([x, found.edge_index, found.sizes, y, tuple(self.splits)])
        data = {"name": found.name, "graphs": len(found.sizes), "sha256": digest}
        data |= {
            "folds": len(self.splits.folds),
            "labels": "nodes" if found.labels_nodes else "graphs",
        }
        graphs = PackedGraphs.pack(x, found.edge_index, found.batch, found.sizes)
        super().__init__(config, graphs, outputs, data)
        self.record |= identity
        self.distinctions += identity.values()

    def tested(self) -> int:
        return int(self.scoring.parts(0)[2].counts.sum())

    def task(self, variant: str, number: int) -> Task:
        def make_model() -> Network:
            labels_nodes = self.scoring.targets.labels_nodes
            return Network(variant, self.shapes[variant], labels_nodes).to(self.device)

        inputs = self.inputs[variant].standardised(self.scoring.parts(number)[0].graphs)
        task = ScoredTask(self.scoring, make_model, inputs, number)
        task.label = f"seed {number}, {NAMES[variant]}"
        return task


def _classes(y: torch.Tensor, goal: Goal) -> int:
    """How many classes the labels number, or 0 if they are of another kind."""
    values = y[~y.isnan()].unique()
    if y[0].numel() > 1 or goal.metric in ("mae", "rmse") or not len(values) or (values % 1).any():
        return 0
    # One missing label makes floats of a column of classes.
    is_counted = not y.is_floating_point() or (
        values[-1] > 1 and (y.isnan().any() or goal.metric == "accuracy")
    )
    is_numbered = values[0] >= -1 and values[-1] < max(_FEW_CLASSES, 2 * len(values))
    return int(values[-1]) + 1 if is_counted and is_numbered and (values >= 0).sum() > 1 else 0


def _features(found: GraphSet, notes: list[str]) -> torch.Tensor:
    if found.edge_attr is not None:
        notes.append("our GIN ignores the edge features; --model takes a model that reads them")
    if found.x is None:
        notes.append("no node features: gave every node the feature 1")
        return torch.ones(int(found.sizes.sum()), 1)
    if found.x.is_floating_point():
        return found.x
    codes = [column.unique(return_inverse=True)[1] for column in found.x.T]
    if sum(int(own.max()) + 1 for own in codes) * len(found.x) > MAX_FEATURE_ENTRIES:
        raise UserError("the node features have too many values to be one-hot. Give a --model.")
    notes.append("the node features are whole numbers, so each column is one-hot")
    return torch.cat([one_hot(own).float() for own in codes], 1)
