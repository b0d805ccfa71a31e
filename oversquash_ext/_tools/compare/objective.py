"""Tells the kind of a task from its labels and the model's output, and fills in loss and metric."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, l1_loss

from oversquash_ext._common.errors import UserError, check_choice
from oversquash_ext._tools.compare.metrics import FRACTIONS, METRICS, Metric, known_entries

Loss = Callable[[Tensor, Tensor], Tensor]
Measure = Callable[[Tensor, Tensor], float | Tensor]
CLASSES, LABELS, NUMBERS = "classes", "yes-or-no labels", "regression"


class Goal(NamedTuple):
    """What the user asked for. None stands for the default."""

    loss: Loss | None = None
    metric: str | Measure | None = None
    higher_is_better: bool | None = None


class Objective(NamedTuple):
    kind: str | None
    loss: Loss
    metric: Metric
    is_known: Tensor  # Whether each row has a label.


def _class_loss(out: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(out, y.flatten().long())


def _label_loss(out: Tensor, y: Tensor) -> Tensor:
    out, y = known_entries(out, y)
    return binary_cross_entropy_with_logits(out, (y > 0).to(out.dtype))


def _number_loss(out: Tensor, y: Tensor) -> Tensor:
    return l1_loss(*known_entries(out, y))


_DEFAULTS = {
    CLASSES: (_class_loss, "cross-entropy", "accuracy"),
    LABELS: (_label_loss, "binary cross-entropy", "average_precision"),
    NUMBERS: (_number_loss, "the absolute error", "mae"),
}


def kind_of(y: Tensor, outputs: int) -> str | None:
    """`outputs` counts the numbers that the model gives for each row."""
    values, columns = y[~y.isnan()], y[0].numel()
    if outputs == columns:
        is_binary = any(bool(((values == no) | (values == 1)).all()) for no in (0, -1))
        return LABELS if is_binary else NUMBERS
    return CLASSES if columns == 1 and not (values.double() % 1).any() else None


def choose_objective(goal: Goal, y: Tensor, row: torch.Size, notes: list[str]) -> Objective:
    """`row` is the shape of the model's output for one graph or node."""
    if y.isnan().all() or y.isinf().any():
        raise UserError("y must have finite labels, and NaN only where one is missing")
    kind, is_known = kind_of(y, row.numel()), ~y.isnan().reshape(len(y), -1).all(1)
    is_named = not callable(goal.metric)
    if kind == CLASSES and _has_classes(y[is_known], row):
        is_known &= y.flatten() >= 0
    elif kind == CLASSES and (goal.loss is None or is_named):
        raise UserError(
            f"the classes run from {int(y[is_known].min())} to {int(y[is_known].max())}, and the "
            f"model gives {list(row)} logits. Number two or more classes from 0, and give a logit "
            "for each."
        )
    if missing := int((~is_known).sum()):
        notes.append(f"left out {missing:,} graphs or nodes whose label is NaN, or a class below 0")
    if kind is None and (goal.loss is None or is_named):
        raise UserError(
            f"the model gives {row.numel()} numbers for {y[0].numel()} labels of type {y.dtype}, "
            "which fits neither classes, yes-or-no labels nor regression. Give loss and metric."
        )
    loss, metric = goal.loss, goal.metric
    if kind is not None and loss is None:
        loss, name, _ = _DEFAULTS[kind]
        notes.append(f"the task is {kind}, so the loss is {name}")
    if kind is not None and metric is None:
        is_two = kind == CLASSES and row[0] == 2
        # Where one of two classes is rare, accuracy hardly tells models apart.
        is_skewed = is_two and not 0.1 <= y[is_known].double().mean() <= 0.9
        metric = "roc_auc" if is_skewed else _DEFAULTS[kind][2]
    assert loss is not None
    assert metric is not None
    if goal.loss is not None and kind in (LABELS, NUMBERS):
        loss = _passing_over_gaps(loss, y[is_known], row, notes)
    return Objective(kind, loss, _metric(metric, goal.higher_is_better, kind, row), is_known)


def _has_classes(y: Tensor, row: torch.Size) -> bool:
    """Whether each has a logit, but for one number below 0 that stands for no label."""
    values = y.unique()
    fits = len(row) == 1 and values[-1] < row[0]
    return bool(fits and (values < 0).sum() <= 1 < (values >= 0).sum())


def _metric(
    metric: str | Measure, higher: bool | None, kind: str | None, row: torch.Size
) -> Metric:
    if callable(metric):
        return Metric("score", metric, higher is None or bool(higher))
    check_choice("metric", metric, METRICS)
    if kind == CLASSES:
        fits = metric == "accuracy" or (metric in FRACTIONS and row[0] == 2)
    else:
        fits = kind == LABELS or metric not in FRACTIONS
    if not fits:
        raise UserError(f"{metric} is no metric for {kind}. Name another, or give a function.")
    if higher not in (None, METRICS[metric].higher_is_better):
        raise UserError(f"{metric} has its own direction, so do not say whether higher is better")
    return METRICS[metric]


def _passing_over_gaps(loss: Loss, y: Tensor, row: torch.Size, notes: list[str]) -> Loss:
    """Keeps the missing labels from a loss that does not mask them itself."""
    gapped = y[y.isnan().reshape(len(y), -1).any(1)][:8]
    if len(gapped) == 0:
        return loss
    out = torch.full((len(gapped), *row), 0.5, dtype=y.dtype, requires_grad=True)
    try:
        value = loss(out, gapped).mean()
        is_spoilt = bool(value.isnan() or torch.autograd.grad(value, out)[0].isnan().any())
    except RuntimeError:  # It may need another device or type. The trial step will show.
        return loss
    if not is_spoilt:
        return loss
    notes.append("the loss is NaN where a label is missing, so it gets the known ones, flattened")
    return partial(_on_known_entries, loss)


def _on_known_entries(loss: Loss, out: Tensor, y: Tensor) -> Tensor:
    return loss(*known_entries(out, y))
