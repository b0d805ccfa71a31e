"""The metrics that have a name. Each takes a whole split, and passes over labels that are NaN."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Metric(NamedTuple):
    name: str  # As in the result's keys, such as test_accuracy.
    measure: Callable[[Tensor, Tensor], float | Tensor]
    higher_is_better: bool = True


def known_entries(out: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    is_known = ~y.isnan()
    return out.reshape(y.shape)[is_known], y[is_known]


def accuracy(out: Tensor, y: Tensor) -> float:
    """Of a logit for each class, or of one for each label."""
    if out.numel() == y.numel():
        out, y = known_entries(out, y)
        return ((out > 0) == (y > 0)).double().mean().item()
    return (out.argmax(1) == y.flatten()).double().mean().item()


def average_precision(out: Tensor, y: Tensor) -> float:
    def area(hits: Tensor, misses: Tensor) -> Tensor:
        return (hits.diff() * hits[1:] / (hits + misses)[1:]).sum() / hits[-1]

    return _mean_over_labels(out, y, area)


def roc_auc(out: Tensor, y: Tensor) -> float:
    return _mean_over_labels(
        out, y, lambda hits, misses: torch.trapezoid(hits / hits[-1], misses / misses[-1])
    )


def _mean_over_labels(out: Tensor, y: Tensor, area: Callable[[Tensor, Tensor], Tensor]) -> float:
    """`area` gets the counts above each threshold. A label with one class only is left out."""
    y, areas = y.reshape(len(y), -1), []
    if out.numel() != y.numel():  # A logit for each of two classes.
        out = out[:, 1] - out[:, 0]
    for column in zip(out.reshape(y.shape).T, y.T, strict=True):
        scores, labels = known_entries(*column)
        is_hit = labels > 0
        if is_hit.any() and not is_hit.all():
            thresholds, place = (-scores).unique(return_inverse=True)
            hits, misses = (
                (place[chosen] + 1).bincount(minlength=len(thresholds) + 1).cumsum(0).double()
                for chosen in (is_hit, ~is_hit)
            )
            areas.append(area(hits, misses).item())
    return statistics.fmean(areas) if areas else math.nan


def mae(out: Tensor, y: Tensor) -> float:
    out, y = known_entries(out, y)
    return (out.double() - y).abs().mean().item()


def rmse(out: Tensor, y: Tensor) -> float:
    out, y = known_entries(out, y)
    return (out.double() - y).square().mean().sqrt().item()


METRICS = {
    measure.__name__: Metric(measure.__name__, measure, measure not in (mae, rmse))
    for measure in (accuracy, average_precision, roc_auc, mae, rmse)
}
FRACTIONS = tuple(name for name, metric in METRICS.items() if metric.higher_is_better)
