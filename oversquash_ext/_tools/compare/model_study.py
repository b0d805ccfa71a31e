"""The user's own model on PyG graphs."""

import copy
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from tqdm import tqdm

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.seeds import derive_seed
from oversquash_ext._compat.pyg import forgetting_sequentials
from oversquash_ext._tools.compare.config import BASE, REWIRINGS, CompareConfig, label_of
from oversquash_ext._tools.compare.fingerprint import fingerprint
from oversquash_ext._tools.compare.objective import Goal, choose_objective
from oversquash_ext._tools.compare.pyg_graphs import Graphs, PygFeed, listed
from oversquash_ext._tools.compare.scoring import Recipe, ScoredTask, Scoring, seed_everything
from oversquash_ext._tools.compare.splits import make_splits
from oversquash_ext._tools.compare.study import Study
from oversquash_ext._tools.compare.targets import Targets
from oversquash_ext._tools.compare.tracing import Reading
from oversquash_ext._tools.compare.variants import (
    Variant,
    changed_model,
    rewiring_of,
    virtual_node_in_data,
)
from oversquash_ext.training._display import bar_options, say
from oversquash_ext.training._task import Settings

_BOTH_WAYS = "Pass the graphs through PyG's ToUndirected, or give --direction undirected,"
_WAY_OUT = "Leave it out of the variants, or make an ox.Variant that suits your model."


class Models(NamedTuple):
    make_model: Callable[[], Module]
    variants: dict[str, Variant | None]
    are_defaults: bool  # Then one that cannot apply is left out, and the result says so.


class Examples(NamedTuple):
    name: str
    graphs: Any
    splits: Any
    split_copies: bool
    notes: list[str]


class ModelStudy(Study):
    fit, measured = "train_loss", ("epoch_seconds",)

    def __init__(
        self,
        config: CompareConfig,
        models: Models,
        examples: Examples,
        goal: Goal,
        recipe: Recipe,
        device: str | None,
        identify: Callable[[object], str] | None,  # None if the run is not stored.
    ) -> None:
        self.config, self.models = config, models
        self.assumptions = list(examples.notes)
        # Before any of the user's functions runs, and changes what it holds.
        identity = self._identity(goal, recipe, identify) if identify else {}
        self.is_stored = identify is not None
        model = _checked_sample(models.make_model)
        if torch.initial_seed() != derive_seed("sample"):
            self.assumptions.append(
                "make_model() seeds torch itself, so all seeds start from the same weights, and "
                "the verdict holds for those alone"
            )
        self.device = device or str(next(model.parameters()).device)
        seed_everything(derive_seed(config.seed, "data"))
        graphs, given = listed(examples.graphs, examples.splits)
        self.graphs = Graphs(graphs)
        self._lists: dict[str, list[Any]] = {}
        self._costs: dict[str, Record] = {}
        self.scoring = self._scoring(model, given, examples.split_copies, goal, recipe)
        self.metric, self.splits = self.scoring.objective.metric, self.scoring.splits
        data: Record = {
            "name": examples.name,
            "graphs": len(graphs),
            "folds": len(self.splits.folds),
        }
        data["labels"] = "nodes" if self.scoring.targets.labels_nodes else "graphs"
        if identify:
            data["sha256"] = fingerprint(self.graphs.attributes)
            identity["splits"] = fingerprint(tuple(self.splits))
        self.distinctions = [*identity.values(), data.get("sha256", "")]
        options = {
            key: own for key, own in asdict(config).items() if key not in ("layers", "width")
        }
        self.record = {"data": data} | options | {"variants": list(config.variants)} | identity

    def _identity(self, goal: Goal, recipe: Recipe, identify: Callable[[object], str]) -> Record:
        own = [variant for variant in self.models.variants.values() if variant is not None]
        found = {
            "loss": identify(goal.loss),
            "metric": identify(goal[1:]),
            "optimizer": identify(tuple(recipe)),
            "own_variants": identify([(one.change_model, one.transform) for one in own]),
        }
        # A model shows more than its maker does, which may read a file or a checkpoint.
        makers = [self.models.make_model, *(one.make_model for one in own if one.make_model)]
        return found | {"model": identify(list(map(_sample, makers)))}

    def _scoring(
        self, model: Module, given: Any, split_copies: bool, goal: Goal, recipe: Recipe
    ) -> Scoring:
        graphs, notes = self.graphs, self.assumptions
        labels_nodes, row, read = self._look_at(model.to(self.device).eval())
        y = graphs.labels(labels_nodes)
        objective = choose_objective(goal, y, row, notes)
        targets = Targets(y, graphs.sizes if labels_nodes else None, objective.is_known)
        of_nodes = len(graphs) == 1
        if given is None and (given := graphs.masks()) is not None:
            of_nodes = labels_nodes and len(next(iter(given.values()))) == len(y)
        if of_nodes or split_copies:
            groups = torch.arange(len(y) if of_nodes else len(graphs))
        else:
            groups = graphs.copies(read)
        splits = make_splits(given, of_nodes, groups, targets, objective, self.config.seed, notes)
        return Scoring(self.config, targets, objective, splits, recipe)

    def _look_at(self, model: Module) -> tuple[bool, torch.Size, set[str]]:
        """Whether its rows are nodes, the shape of a row, and the attributes that it reads."""
        sizes = self.graphs.sizes
        chosen = sizes.argsort(descending=True)[:2]
        batch = PygFeed(self.graphs.graphs, self.device).batch(chosen)
        try:
            with torch.no_grad(), Reading(batch) as reading:
                out = model(batch)
        except Exception as error:
            raise UserError(
                f"the model failed when it was called as model(batch), with a PyG Batch: "
                f"{type(error).__name__}: {error}"
            ) from error
        nodes = int(sizes[chosen].sum())
        if not isinstance(out, Tensor) or out.shape[:1] not in ((len(chosen),), (nodes,)):
            found = list(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise UserError(
                f"the model gives {found} for {len(chosen)} graphs with {nodes:,} nodes. It must "
                "return one tensor, with a row for each graph or for each node."
            )
        if len(self.graphs) == 1 and len(out) != nodes:
            raise UserError("there is one graph only, so the model must give a row for each node")
        return len(out) != len(chosen), out.shape[1:], reading.names

    def prepare(self, settings: Settings) -> list[str]:
        self.device, names = settings.device, list(self.models.variants)
        for step in (self._try_out, partial(self._transform_all, settings=settings)):
            for name in list(names):
                try:
                    with _blamed_on(name):
                        step(name)
                except UserError as error:
                    if name == BASE or not self.models.are_defaults:
                        raise
                    names.remove(name)
                    self.assumptions.append(str(error).removesuffix(_WAY_OUT).strip(". "))
                    say(self.assumptions[-1], settings)
        has_features = {"edge_attr", "edge_type"} & self.graphs.attributes[0].keys()
        if has_features and set(names) & set(REWIRINGS):
            self.assumptions.append("the edges that a rewiring adds have the features and type 0")
        if "virtual-node" in names and self.models.variants["virtual-node"] is not None:
            self.assumptions.append(
                "the virtual node is one more node in each graph, with features of 0, since no "
                "layer of the model returns a row for each node"
            )
        return names

    def _try_out(self, name: str) -> None:
        """Takes a step on a batch with the largest graph."""
        if (variant := self.models.variants[name]) is not None and variant.make_model:
            _checked_sample(variant.make_model)
        train = self.scoring.parts(0)[0].graphs
        order = self.graphs.sizes[train].argsort(descending=True)
        chosen = train[order[:: -(-len(train) // self.config.batch_size)]]
        if name == "virtual-node":
            batch = PygFeed(self.graphs.graphs, self.device).batch(chosen[:2])
            model = _sample(self.models.make_model).to(self.device)
            self.models.variants[name] = virtual_node_in_data(model, batch)
        transform = self._transform_of(name)
        few = {number: transform(self.graphs.graphs[number]) for number in chosen.tolist()}
        task = self._task(name, 0, few, chosen)
        task.model.train()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")  # torch would broadcast.
            task.measure(task.model, chosen)["loss"].backward()
        task.optimizer.step()
        if name == BASE:
            self._try_metric()
        self._costs[name] = {"parameters": sum(own.numel() for own in task.model.parameters())}

    def _try_metric(self) -> None:
        """A metric that trips over missing labels would look like a run that diverged."""
        if not self.scoring.targets.y[self.scoring.parts(0)[1].counts].isnan().any():
            return
        task = self._task(BASE, 0, self.graphs.graphs, None)
        task.model.eval()
        with torch.no_grad():
            out, y = task.predictions(task.validation)
        if math.isnan(task.score(out, y)) and not math.isnan(task.score(out, y.nan_to_num())):
            raise UserError("the metric is NaN where a label is missing. Mask y.isnan() in it.")

    def _transform_all(self, name: str, settings: Settings) -> None:
        start, transform, graphs = time.perf_counter(), self._transform_of(name), self.graphs.graphs
        if transform is not _unchanged:
            seed_everything(derive_seed(self.config.seed, "transform"))
            shown = tqdm(graphs, f"preparing {label_of(name)}", **bar_options(settings, "graph"))
            graphs = list(map(transform, shown))
            self._check_labels(Graphs(graphs))
        self._lists[name] = graphs
        self._costs[name]["preparation_seconds"] = time.perf_counter() - start

    def _transform_of(self, name: str) -> Callable[[Any], Any]:
        if (variant := self.models.variants[name]) is not None:
            own = variant.transform
            return _unchanged if own is None else lambda graph: own(graph.clone())
        rewire = rewiring_of(name, self.graphs, self.config)
        return _unchanged if rewire is None else lambda graph: rewire(copy.copy(graph))

    def _check_labels(self, changed: Graphs) -> None:
        for number, (old, new) in enumerate(zip(self.graphs.ys, changed.ys, strict=True)):
            new = new[: len(old)] if self.scoring.targets.labels_nodes else new
            if old.shape != new.shape or not torch.allclose(old, new.to(old), 0, 0, equal_nan=True):
                raise UserError(
                    f"it changes the labels of graph {number}, or the order of their nodes, so its "
                    "scores would not compare with the others."
                )

    def task(self, variant: str, number: int) -> ScoredTask:
        return self._task(variant, number, self._lists[variant], None)

    def _task(self, name: str, number: int, graphs: Any, example: Tensor | None) -> ScoredTask:
        targets = self.scoring.targets
        feed = PygFeed(graphs, self.device, targets.sizes if targets.labels_nodes else None)
        example = self.graphs.sizes.argsort(descending=True) if example is None else example
        task = ScoredTask(self.scoring, partial(self._model, name, feed, example[:2]), feed, number)
        task.label = f"seed {number}, {label_of(name)}"
        return task

    def _model(self, name: str, feed: PygFeed, example: Tensor) -> Module:
        seed, variant = torch.initial_seed(), self.models.variants[name]
        model = _built((variant and variant.make_model) or self.models.make_model)
        if variant is None:
            model = changed_model(name, model.to(self.device), partial(feed.batch, example))
        elif variant.change_model is not None:
            changed = variant.change_model(model)
            model = model if changed is None else changed
        if any(map(is_lazy, model.to(self.device).parameters())):
            seed_everything(derive_seed(seed, "lazy"))  # Whatever the variant has drawn.
            with torch.no_grad():
                model.eval()(feed.batch(example))
        return model

    def tested(self) -> int:
        return int(self.scoring.parts(0)[2].counts.sum())

    def costs(self, variant_runs: dict[str, list[Record]]) -> dict[str, Record]:
        return {
            name: self._costs[name]
            | {
                "epoch_seconds": statistics.median(
                    run["seconds"] / max(run["epochs"], 1) for run in runs
                )
            }
            for name, runs in variant_runs.items()
        }


def _built(make_model: Callable[[], Module]) -> Module:
    if isinstance(make_model, Module) or not callable(make_model):
        raise UserError("make_model must be a function that builds a model, such as its class")
    try:
        model = make_model()
    except Exception as error:  # The user's code may raise anything.
        raise UserError(f"make_model() failed: {type(error).__name__}: {error}") from error
    if not isinstance(model, Module):
        raise UserError(f"make_model() must return a torch.nn.Module, not {model!r:.60}")
    return model


def _sample(make_model: Callable[[], Module]) -> Module:
    """The same model each time, which is looked at and never trained."""
    seed_everything(derive_seed("sample"))
    with forgetting_sequentials():
        return _built(make_model)


def _checked_sample(make_model: Callable[[], Module]) -> Module:
    model, other = _sample(make_model), _sample(make_model)
    if not (trained := {own for own in model.parameters() if own.requires_grad}):
        raise UserError("the model has no weights to train")
    if trained & set(other.parameters()):
        raise UserError(
            "make_model() returns the same weights each time, so one run would train on from "
            "another. Build a new model in it, or return copy.deepcopy(model)."
        )
    return model


def _unchanged(graph: Any) -> Any:
    return graph


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The user's code may raise anything.
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        if name == BASE:
            raise UserError(f"a trial step of the plain model failed: {cause}") from error
        cause = cause.replace("Pass symmetrize=True", _BOTH_WAYS) if name in REWIRINGS else cause
        raise UserError(f"{name} cannot apply: {cause.rstrip('.')}. {_WAY_OUT}") from error
