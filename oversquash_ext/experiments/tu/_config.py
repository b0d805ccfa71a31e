"""Errica et al.'s grids, and the smaller presets."""

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError, check_choice, check_range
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

    def __post_init__(self) -> None:
        check_choice("model", self.model, MODELS)
        check_choice("precision", self.precision, PRECISIONS)
        check_range("final_runs", self.final_runs, 1, 1000)
        if self.fa and self.model == "nostruct":
            raise UserError("nostruct has no graph layer to make fully adjacent")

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


def _product(**axes: list[Any]) -> list[Record]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def paper_grid(model: str, has_attributes: bool) -> tuple[Point, ...]:
    """Errica et al.'s grid. The baseline's is that of ENZYMES with attributes, else NCI1's."""
    shapes: list[Record] = [{}]
    axes: dict[str, list[Any]] = {"epochs": [1000], "batch_size": [32], "width": [32, 64]}
    if model == "gin":
        shapes = [{"width": w, "layers": n} for w, n in [(64, 4), (32, 4), (64, 1), (32, 2)]]
        axes = {"epochs": [1000], "batch_size": [32, 128], "learning_rate": [0.01]}
        axes |= {"train_eps": [True, False], "pooling": ["mean", "sum"], "dropout": [0.5, 0.0]}
    elif model == "sage":
        axes |= {"learning_rate": [1e-4, 1e-2, 1e-3], "layers": [3, 5]}
        axes |= {"aggregation": ["sum", "max", "mean"]}
    elif model == "dgcnn":
        axes |= {"batch_size": [50], "learning_rate": [1e-4, 1e-5], "layers": [2, 3, 4]}
        axes |= {"quantile": [0.9, 0.6]}
    elif model == "diffpool":
        axes = {"epochs": [3000], "batch_size": [8], "width": [64], "layers": [2]}
        axes |= {"learning_rate": [1e-3, 1e-4, 1e-5]}
    elif has_attributes:
        axes |= {"epochs": [5000], "width": [32, 64, 128, 256]}
        axes |= {"learning_rate": [1e-5, 1e-4, 1e-3], "weight_decay": [1e-2, 1e-4, 1e-5]}
    else:
        axes = {"epochs": [5000], "batch_size": [32, 128], "width": [32, 128, 256]}
        axes |= {"learning_rate": [1e-6, 1e-3, 0.1], "weight_decay": [1e-4, 1e-3, 1e-2]}
    points = _product(**axes, stop=list(CHOICES["stop"]))
    return tuple(Point(**shape, **point) for shape in shapes for point in points)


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
    for name in fixed.keys() - quick.record().keys():
        raise UserError(f"--{name.replace('_', '-')} does not apply to {model}")
    return tuple(dict.fromkeys(replace(point, **fixed) for point in grid))
