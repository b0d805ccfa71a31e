"""Which of a layer's steps in one pass the user chose."""

import operator
from collections.abc import Sequence
from typing import Any


class PlacementError(ValueError, RuntimeError):
    """The options do not say where FA belongs in the model, which only a call could show."""


class ChosenSteps:
    """Steps are numbered as a list is: from 0, or from the end."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = tuple(numbers)
        self.counts_from_end = min(numbers) < 0
        self.fewest = max(number + 1 if number >= 0 else -number for number in numbers)

    def among(self, first: int, count: int, total: int) -> tuple[bool, ...]:
        """Marks the chosen ones of `count` steps from `first` on, in a pass of `total`."""
        chosen = [number + total if number < 0 else number for number in self.numbers]
        return tuple([step in chosen for step in range(first, first + count)])

    def check_range(self, name: str, total: int) -> None:
        if total < self.fewest:
            raise PlacementError(
                f"steps={list(self.numbers)} needs {self.fewest} steps, but '{name}' took {total}. "
                "Steps count from 0."
            )


def parse_steps(steps: Any) -> ChosenSteps | None:
    """Returns None for all steps."""
    if steps is None or (isinstance(steps, str) and steps == "all"):
        return None
    wrong = f"steps must be a whole number, a list of them or 'all', not {steps!r}"
    if isinstance(steps, str):
        raise ValueError(wrong)
    listed = list(steps) if isinstance(steps, (Sequence, set)) else [steps]
    if any(isinstance(own, bool) or not hasattr(own, "__index__") for own in listed):
        raise TypeError(wrong)
    if not listed:
        raise ValueError("steps is empty: choose at least one, or leave it out")
    return ChosenSteps([operator.index(own) for own in listed])
