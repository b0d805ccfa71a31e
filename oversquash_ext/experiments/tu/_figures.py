"""Figures over the results of several folds, or of several seeds."""

import statistics

from oversquash_ext._common import Record

WITHOUT_REPEATS = "test_accuracy_without_repeats"


def accuracy_over(folds: list[Record]) -> Record:
    accuracies = [fold["test_accuracy"] for fold in folds]
    if not accuracies:
        return {"test_accuracy": None, "test_accuracy_std": None}
    return {
        "test_accuracy": statistics.fmean(accuracies),
        "test_accuracy_std": statistics.pstdev(accuracies),
    }


def repeats_over(folds: list[Record]) -> Record:
    """How many test graphs repeat one that was trained on, and the accuracy without them."""
    return {
        "test_repeats": total_of_all(folds, "test_repeats"),
        WITHOUT_REPEATS: mean_of_all(folds, WITHOUT_REPEATS),
    }


def joined(results: list[Record]) -> Record:
    """One fold's results under several seeds, as one."""
    return results[0] | {
        "test_accuracy": mean_of_all(results, "test_accuracy"),
        WITHOUT_REPEATS: mean_of_all(results, WITHOUT_REPEATS),
        "dead_runs": total_of_all(results, "dead_runs"),
        "runs": [run for result in results for run in result["runs"]],
    }


def total_of_all(folds: list[Record], key: str) -> int | None:
    """None unless every fold has the count."""
    counts = [fold.get(key) for fold in folds]
    return None if None in counts else sum(filter(None, counts))


def mean_of_all(records: list[Record], key: str) -> float | None:
    values = [record[key] for record in records if record.get(key) is not None]
    return statistics.fmean(values) if 0 < len(values) == len(records) else None
