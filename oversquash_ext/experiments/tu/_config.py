"""Errica et al.'s grids, and the smaller presets."""

import itertools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError, check_choice, check_range
from oversquash_ext.training._run import without_defaults
from oversquash_ext.training._task import PRECISIONS

MODELS = ("nostruct", "diffpool", "sage", "dgcnn", "gin")
CHOICES = {
    "stop": ("accuracy", "loss"),
    "pooling": ("mean", "sum"),
    "aggregation": ("sum", "max", "mean"),
}
_RANGES = {
    "epochs": (1, 10**9),
    "patience": (1, 10**9),
    "batch_size": (1, 10**9),
    "learning_rate": (0, 1e30),
    "width": (1, 4096),
    "layers": (1, 64),
    "weight_decay": (0, 1e30),
    "dropout": (0, 1),
    "quantile": (0, 1),
}


@dataclass(frozen=True)
class Point:
    """One setting of the hyperparameters. What a model lacks is None."""

    epochs: int
    batch_size: int
    learning_rate: float
    width: int
    stop: str  # The validation figure that picks the best epoch.
    patience: int = 500
    weight_decay: float = 0.0
    layers: int | None = None  # DiffPool's blocks; DGCNN adds one of width 1.
    train_eps: bool | None = None
    pooling: str | None = None
    dropout: float | None = None
    aggregation: str | None = None
    quantile: float | None = None  # Of the graphs' sizes: how many nodes DGCNN keeps.
    logit_relu: bool | None = None  # False drops it from the baseline without attributes.

    def __post_init__(self) -> None:
        for name, value in self.record().items():
            if name in CHOICES:
                check_choice(name, value, CHOICES[name])
            elif name in _RANGES:
                check_range(name, value, *_RANGES[name])

    def record(self) -> Record:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class TUConfig:
    model: str
    fa: bool
    grid: tuple[Point, ...]
    folds: tuple[int, ...]
    final_runs: int
    precision: str
    seed: int
    # Whether points that differ only in `stop` are scored from one training.
    shares_trainings: bool = False

    def __post_init__(self) -> None:
        check_choice("model", self.model, MODELS)
        check_choice("precision", self.precision, PRECISIONS)
        check_range("final_runs", self.final_runs, 1, 1000)
        if self.fa and self.model == "nostruct":
            raise UserError("nostruct has no graph layer to make fully adjacent")

    def record(self) -> Record:
        lists = {"grid": [point.record() for point in self.grid], "folds": list(self.folds)}
        return without_defaults(self) | lists

    def continuing(self, stored: Record) -> "TUConfig":
        """A begun run keeps its grid's order, which decides ties, and its trainings."""
        order = stored.get("grid")
        if not isinstance(order, list) or any(point.record() not in order for point in self.grid):
            return self
        grid = tuple(sorted(self.grid, key=lambda point: order.index(point.record())))
        return replace(self, grid=grid, shares_trainings="shares_trainings" in stored)

    def departures(self, has_attributes: bool) -> list[str]:
        """Lists where it leaves the protocol. Folds do not count: runs on several add up."""
        paper, found = paper_grid(self.model, has_attributes), []
        if set(self.grid) != set(paper):
            found.append(f"{_describe(self.grid)} (paper: a grid of {len(paper)})")
        if self.final_runs != 3:
            found.append(f"final_runs {self.final_runs} (paper: 3)")
        if self.precision != "float32":
            found.append(f"precision {self.precision} (paper: float32)")
        return found


def _describe(grid: tuple[Point, ...]) -> str:
    values = {
        name: "/".join(dict.fromkeys(str(getattr(point, name)) for point in grid))
        for name in grid[0].record()
    }
    return ", ".join(f"{name} {value}" for name, value in values.items())


def paper_grid(model: str, has_attributes: bool) -> tuple[Point, ...]:
    """Errica et al.'s grid. The baseline's is that of ENZYMES with attributes, else NCI1's.

    The axes come in the order of their files, the last changing fastest, since that decides ties.
    """
    stop = _axes(stop=CHOICES["stop"])
    if model == "gin":
        axes = [
            *_axes(epochs=[1000], learning_rate=[0.01], batch_size=[32, 128]),
            [{"width": w, "layers": n} for w, n in [(64, 4), (32, 4), (64, 1), (32, 2)]],
            *_axes(train_eps=[True, False], pooling=["mean", "sum"], dropout=[0.5, 0.0]),
            *stop,
        ]
    elif model == "sage":
        axes = _axes(epochs=[1000], batch_size=[32], learning_rate=[1e-4, 1e-2, 1e-3]) + stop
        axes += _axes(width=[32, 64], layers=[3, 5], aggregation=["sum", "max", "mean"])
    elif model == "dgcnn":
        axes = _axes(epochs=[1000], batch_size=[50], quantile=[0.9, 0.6])
        axes += _axes(learning_rate=[1e-4, 1e-5]) + stop + _axes(width=[32, 64], layers=[2, 3, 4])
    elif model == "diffpool":
        axes = _axes(epochs=[3000], batch_size=[8], width=[64], layers=[2])
        axes += _axes(learning_rate=[1e-3, 1e-4, 1e-5]) + stop
    elif has_attributes:
        axes = _axes(epochs=[5000], batch_size=[32], width=[32, 64, 128, 256])
        axes += _axes(learning_rate=[1e-5, 1e-4, 1e-3], weight_decay=[1e-2, 1e-4, 1e-5]) + stop
    else:
        axes = _axes(epochs=[5000], batch_size=[32, 128], width=[32, 128, 256])
        axes += _axes(learning_rate=[1e-6, 1e-3, 0.1], weight_decay=[1e-4, 1e-3, 1e-2]) + stop
    return tuple(Point(**ChainMap(*parts)) for parts in itertools.product(*axes))


def _axes(**values: Sequence[Any]) -> list[list[Record]]:
    return [[{name: value} for value in own] for name, own in values.items()]


_QUICK = {
    # At this learning rate, sum pooling takes far more epochs to settle.
    "gin": Point(
        30, 128, 0.01, 32, "accuracy", layers=4, train_eps=False, pooling="mean", dropout=0.0
    ),
    "sage": Point(30, 32, 1e-3, 32, "accuracy", layers=3, aggregation="max"),
    "dgcnn": Point(20, 50, 1e-3, 32, "accuracy", layers=3, quantile=0.6),
    "diffpool": Point(5, 32, 1e-3, 32, "accuracy", layers=2),
    "nostruct": Point(100, 128, 1e-3, 128, "accuracy", weight_decay=1e-4),
}


def preset_grid(preset: str, model: str, has_attributes: bool, **fixed: Any) -> tuple[Point, ...]:
    """Returns a preset's grid, with the `fixed` values in every point."""
    quick = _QUICK[model]
    grid = {
        "paper": paper_grid(model, has_attributes),
        "quick": (quick,),
        "smoke": tuple(replace(quick, epochs=2, width=8, stop=stop) for stop in CHOICES["stop"]),
    }[preset]
    if model == "nostruct" and (logit_relu := fixed.pop("logit_relu", None)) is not None:
        if has_attributes:
            raise UserError("--logit-relu does not apply: with attributes, nostruct has none")
        grid = grid if logit_relu else tuple(replace(point, logit_relu=False) for point in grid)
    for name in fixed.keys() - quick.record().keys():
        raise UserError(f"--{name.replace('_', '-')} does not apply to {model}")
    return tuple(dict.fromkeys(replace(point, **fixed) for point in grid))
