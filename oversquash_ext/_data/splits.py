"""Draws folds that keep copies together, and checks given ones for leaks.

`groups` has a number for each example, which copies share: see `copies.py`. With
`torch.arange(count)`, nothing counts as a copy.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.seeds import seeded_generator

FOLDS = 10
# Published folds may hold many repeats: four in five of IMDB-MULTI's graphs have a copy.
MAX_REPEATED = 0.98
SPLIT_COPIES = "If the task is to recognise these very graphs, pass --split-copies."


class Fold(NamedTuple):
    train: Tensor
    validation: Tensor
    test: Tensor


def draw_folds(
    groups: Tensor, classes: Tensor | None, seed: int, way_out: str = SPLIT_COPIES
) -> list[Fold]:
    """Ten stratified folds, or one for each group if fewer. A tenth of what is left validates."""
    classes = torch.zeros_like(groups) if classes is None else classes
    _check_drawable(groups, classes, way_out)
    generator = seeded_generator(seed, "folds")
    graphs, folds = torch.arange(len(groups)), []
    tested_in = _deal(groups, classes, generator)
    for fold in range(int(tested_in.max()) + 1):
        rest = graphs[tested_in != fold]
        hands = _deal(groups[rest], classes[rest], generator)
        sizes = hands.bincount()
        # Not a hand that a large group has swollen, which training would miss in every fold.
        validates = hands == (sizes <= -(-len(rest) // len(sizes))).int().argmax()
        folds.append(Fold(rest[~validates], rest[validates], graphs[tested_in == fold]))
    return folds


def _check_drawable(groups: Tensor, classes: Tensor, way_out: str) -> None:
    count, distinct = len(groups), len(groups.unique())
    if count < 3:
        raise UserError(f"training, validation and test need 3 graphs, and the set has {count}")
    if distinct < 3:
        raise UserError(
            f"the {count:,} graphs are copies of only {distinct}, and training, validation and "
            f"test need 3 that differ. {way_out}"
        )
    _, class_of, sizes = classes.unique(return_inverse=True, return_counts=True)
    span = int(groups.max()) + 1
    kinds = ((class_of * span + groups).unique() // span).bincount()
    if 2 * sizes[(kinds == 1) & (sizes > 1)].sum() > count:
        raise UserError(
            f"the {count:,} graphs are copies of only {distinct:,}, and most belong to a class "
            f"that is one graph repeated, which cannot be both trained and tested. {way_out}"
        )


def _deal(groups: Tensor, classes: Tensor, generator: torch.Generator) -> Tensor:
    """Each graph's hand, when the groups are shuffled and dealt class by class, largest first."""
    _, group_of, sizes = groups.unique(return_inverse=True, return_counts=True)
    own_classes = classes.new_zeros(len(sizes)).scatter_reduce(
        0, group_of, classes, "amin", include_self=False
    )
    order = torch.randperm(len(sizes), generator=generator)
    order = order[sizes[order].argsort(stable=True, descending=True)]
    order = order[own_classes[order].argsort(stable=True)]
    hands, dealt = [(0, 0, hand) for hand in range(min(FOLDS, len(sizes)))], []
    for own in sizes[order].split(own_classes.unique(return_counts=True)[1].tolist()):
        hands = sorted((0, total, hand) for _, total, hand in hands)
        for size in own.tolist():  # To the hand with least of this class, then least of all.
            of_class, total, hand = hands[0]
            heapq.heapreplace(hands, (of_class + size, total + size, hand))
            dealt.append(hand)
    return torch.tensor(dealt)[order.argsort()][group_of]


def repeated_tests(fold: Fold, groups: Tensor) -> Tensor:
    """Whether each test graph is a copy of a training or validation graph."""
    return torch.isin(groups[fold.test], groups[torch.cat([fold.train, fold.validation])])


def check_folds(
    folds: Sequence[Fold], groups: Tensor, where: str, way_out: str = SPLIT_COPIES
) -> list[Tensor]:
    """Refuses given folds that leak, and returns the `repeated_tests` of each."""
    tested_in = torch.full_like(groups, -1)
    for number, fold in enumerate(folds):
        place = f"{where}, fold {number}" if len(folds) > 1 else where
        _check_parts(fold, len(groups), place)
        train, validation, test = (groups[part] for part in fold)
        check_not_copies(train, validation, test, place, way_out)
        if len(again := fold.test[tested_in[fold.test] >= 0]):
            raise UserError(
                f"{where}: folds {tested_in[again[0]]} and {number} both test graph {again[0]}, "
                "so their scores are not independent. Give each fold test graphs of its own, or "
                "give a single fold."
            )
        tested_in[fold.test] = number
    return [repeated_tests(fold, groups) for fold in folds]


def _check_parts(fold: Fold, count: int, where: str) -> None:
    part_of = torch.full((count,), -1)
    for part, (name, numbers) in enumerate(zip(Fold._fields, fold, strict=True)):
        if len(numbers) == 0:
            raise UserError(f"{where}: {name} is empty")
        if len(wrong := numbers[(numbers < 0) | (numbers >= count)]):
            raise UserError(f"{where}: {name} lists {wrong[0]}, but graphs are 0 to {count - 1}")
        is_again = (part_of[numbers] >= 0) | (numbers.bincount()[numbers] > 1)
        if len(again := numbers[is_again]):
            first = Fold._fields[earlier] if (earlier := int(part_of[again[0]])) >= 0 else name
            raise UserError(f"{where}: graph {again[0]} is in {first} and again in {name}")
        part_of[numbers] = part


def check_not_copies(
    train: Tensor, validation: Tensor, test: Tensor, where: str, way_out: str = ""
) -> None:
    """Takes the groups of each part, and refuses one that only repeats those before it."""
    known = torch.cat([train, validation])
    check_new("test", test, "training or validation", known, where, way_out)
    check_new("validation", validation, "training", train, where, way_out)


def check_new(
    name: str, groups: Tensor, others: str, known: Tensor, where: str, way_out: str = ""
) -> None:
    repeats = int(torch.isin(groups, known).sum())
    if repeats and repeats >= MAX_REPEATED * len(groups):
        raise UserError(
            f"{where}: {repeats:,} of the {len(groups):,} {name} graphs are copies of {others} "
            f"graphs, so their score means nothing. Give splits that keep copies together. "
            f"{way_out}".rstrip()
        )
