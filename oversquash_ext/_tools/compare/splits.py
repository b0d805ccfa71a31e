"""Reads splits in the forms that people have them in, or draws folds, and looks for leaks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.splits import Fold, check_folds, draw_folds, repeated_tests
from oversquash_ext._tools.compare.objective import CLASSES, LABELS, Objective
from oversquash_ext._tools.compare.targets import Targets

PARTS = (("train",), ("val", "valid", "validation"), ("test",))
_WAY_OUT = (
    "If the task is to recognise these very graphs, pass split_copies=True, or --split-copies."
)
_FORMS = (
    'a split is {"train": ..., "val": ..., "test": ...} or a tuple of these three, each a list '
    "of numbers or a mask, and several folds are a list of splits"
)


class Splits(NamedTuple):
    folds: list[Fold]
    of_nodes: bool
    groups: Tensor  # Copies share theirs.

    def fold(self, number: int) -> Fold:
        return self.folds[number % len(self.folds)]

    def repeats(self, number: int) -> Tensor:
        """The test graphs that are copies of training or validation graphs."""
        fold = self.fold(number)
        return fold.test[repeated_tests(fold, self.groups)]

    @property
    def has_repeats(self) -> bool:
        return any(len(self.repeats(number)) for number in range(len(self.folds)))

    def retests(self, seeds: int) -> bool:
        """Whether two seeds have the same test part, whose luck they then share."""
        tests = [fold.test.sort().values.numpy().tobytes() for fold in self.folds[:seeds]]
        return len(set(tests)) < seeds

    def notes(self, seeds: int) -> list[str]:
        used = range(min(seeds, len(self.folds)))
        repeats = sum(len(self.repeats(number)) for number in used)
        tested = sum(len(self.fold(number).test) for number in used)
        note = f"{repeats:,} of the {tested:,} test graphs repeat a training or validation graph"
        return [note] if repeats else []


def three_parts(split: Any, what: str) -> list[Any]:
    """The training, validation and test part of a mapping."""
    found = [[split[name] for name in names if name in split] for names in PARTS]
    if any(len(own) != 1 for own in found):
        raise UserError(
            f"{what} needs one each of train, val (or valid) and test, and has "
            f"{', '.join(map(str, split)) or 'none'}. The validation part chooses the epoch."
        )
    return [own[0] for own in found]


def make_splits(
    given: Any,
    of_nodes: bool,
    groups: Tensor,
    targets: Targets,
    objective: Objective,
    seed: int,
    notes: list[str],
) -> Splits:
    """`groups` has a number for each graph, or each node, that the splits deal out."""
    if given is None:
        folds = _drawn(of_nodes, groups, targets, objective, seed)
        items = "nodes" if of_nodes else "graphs"
        notes.append(f"no splits were given: drew {len(folds)} folds of {items} from seed {seed}")
    elif not of_nodes:
        check_folds(folds := _read(given, len(groups)), groups, "the splits", _WAY_OUT)
    else:
        # The published splits of one graph's nodes are drawn one by one, so their tests overlap.
        for number, fold in enumerate(folds := _read(given, len(groups))):
            try:
                check_folds([fold], groups, f"split {number}")
            except UserError as error:
                raise UserError(str(error).replace("graph", "node")) from None
    return Splits(folds, of_nodes, groups)


def _drawn(
    of_nodes: bool, groups: Tensor, targets: Targets, objective: Objective, seed: int
) -> list[Fold]:
    known = targets.is_known.nonzero()[:, 0]
    members = known if of_nodes else targets.graph_of[known].unique()
    is_one_label = targets.y[0].numel() == 1 and of_nodes == targets.labels_nodes
    has_classes = is_one_label and objective.kind in (CLASSES, LABELS)
    classes = targets.y[members].flatten().long() if has_classes else None
    folds = draw_folds(groups[members], classes, seed, _WAY_OUT)
    return [Fold(*(members[part] for part in fold)) for fold in folds]


def _read(given: Any, count: int) -> list[Fold]:
    if isinstance(given, Mapping):
        given = three_parts(given, "a split")
    elif not isinstance(given, Sequence) or isinstance(given, str) or len(given) == 0:
        raise UserError(f"cannot read the splits: {_FORMS}")
    elif all(map(_is_split, given)):
        return [fold for split in given for fold in _read(split, count)]
    if len(given) != 3:
        raise UserError(f"cannot read the splits: {_FORMS}")
    parts = [_columns(part, count) for part in given]
    folds = max(map(len, parts))
    if any(len(columns) not in (1, folds) for columns in parts):
        raise UserError("the masks have different numbers of columns")
    return [Fold(*(own[number % len(own)] for own in parts)) for number in range(folds)]


def _is_split(value: Any) -> bool:
    if isinstance(value, Mapping):
        return True
    is_listed = isinstance(value, list | tuple) and len(value) > 0
    return is_listed and (isinstance(value[0], Sequence) or getattr(value[0], "ndim", 0) > 0)


def _columns(part: Any, count: int) -> list[Tensor]:
    """The numbers in a part: several lists of them, if it is a mask with a column for each fold."""
    values = np.asarray(part.cpu() if isinstance(part, Tensor) else part)
    if values.size == 0:
        return [torch.zeros(0, dtype=torch.int64)]
    is_numeric = values.dtype.kind in "biuf" and values.ndim in (1, 2)
    if is_numeric and len(values) == count and np.isin(values, (0, 1)).all():
        return [torch.tensor(np.flatnonzero(own)) for own in values.reshape(count, -1).T]
    if values.dtype.kind not in "iu" or values.ndim != 1:
        raise UserError(
            f"a part of a split must list whole numbers, or be a mask with {count:,} rows; this "
            f"one holds {values.dtype} in the shape {list(values.shape)}"
        )
    return [torch.tensor(values.astype(np.int64))]
