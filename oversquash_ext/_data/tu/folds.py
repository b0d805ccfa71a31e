"""A set's folds: those of a file in Errica et al.'s format, or drawn ones."""

import json
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError, brief
from oversquash_ext._common.files import check_size
from oversquash_ext._data.splits import FOLDS, Fold, check_folds, draw_folds
from oversquash_ext._data.tu.files import File

MAX_FOLD_FILE_BYTES = 2**26


def folds_of(
    file: File | None, groups: Tensor, labels: Tensor, seed: int, split: bool, notes: list[str]
) -> list[Fold]:
    """With `split`, copies of a graph may lie in different parts of a fold."""
    together = torch.arange(len(groups)) if split else groups
    if file is not None:
        check_folds(folds := read_folds(file, len(groups)), together, str(file))
        return folds
    folds = draw_folds(together, labels, seed)
    notes.append(f"no fold file: drew {len(folds)} stratified folds from seed {seed}")
    if copies := len(groups) - len(groups.unique()):
        kept = "may be parted from it" if split else "stay with it"
        notes[-1] += f"; {copies:,} graphs are copies of an earlier one, and {kept}"
        if len(folds) < FOLDS and not split:
            notes[-1] += ". To test only whether these few can be fitted, pass --split-copies"
    return folds


def read_folds(file: File, graphs: int) -> list[Fold]:
    check_size(file.path, file.size(), MAX_FOLD_FILE_BYTES)
    try:
        with file.opened() as text:
            entries = json.load(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not JSON, or is cut short: {error}") from error
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{file} must hold a list of folds")
    return [_fold(entry, graphs, f"{file}, fold {number}") for number, entry in enumerate(entries)]


def _fold(entry: Any, graphs: int, where: str) -> Fold:
    match entry:
        case {"test": [*test], "model_selection": [{"train": [*train], "validation": [*valid]}]}:
            parts = dict(zip(Fold._fields, (train, valid, test), strict=True))
        case _:
            raise UserError(
                f'{where} must be {{"test": [...], "model_selection": [{{"train": [...], '
                '"validation": [...]}]}'
            )
    for name, numbers in parts.items():
        if not numbers:
            raise UserError(f"{where}: {name} is empty")
        for number in numbers:
            if type(number) is not int or not 0 <= number < graphs:
                raise UserError(
                    f"{where}: {name} lists {brief(number)}, but graphs are 0 to {graphs - 1}"
                )
    if (listed := len({*train, *valid, *test})) != graphs:
        raise UserError(f"{where} lists {listed:,} of the set's {graphs:,} graphs")
    return Fold(*map(torch.tensor, parts.values()))
