import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._common.errors import UserError, brief
from oversquash_ext._common.files import check_size
from oversquash_ext._common.seeds import seeded_generator
from oversquash_ext._data.tu.files import File

FOLDS = 10
MAX_FOLD_FILE_BYTES = 2**26


class Fold(NamedTuple):
    train: Tensor
    validation: Tensor
    test: Tensor


def stratified_folds(labels: Tensor, seed: int) -> list[Fold]:
    """Ten folds, or one for each graph of a smaller set. A tenth of what is left validates."""
    if len(labels) < 3:
        raise UserError(
            f"training, validation and test need 3 graphs, and the set has {len(labels)}"
        )
    generator = seeded_generator(seed, "folds")

    def deal(graphs: Tensor, hands: int) -> Tensor:
        """Each graph's hand, when they are shuffled and dealt class by class."""
        shuffled = torch.randperm(len(graphs), generator=generator)
        return shuffled[labels[graphs[shuffled]].argsort(stable=True)].argsort() % hands

    graphs, folds = torch.arange(len(labels)), []
    tested_in = deal(graphs, FOLDS)
    for fold in range(min(FOLDS, len(labels))):
        rest = graphs[tested_in != fold]
        validates = deal(rest, FOLDS) == 0
        folds.append(Fold(rest[~validates], rest[validates], graphs[tested_in == fold]))
    return folds


def read_folds(file: File, graphs: int) -> list[Fold]:
    """Reads and checks a fold file in Errica et al.'s format."""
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
    part_of: dict[int, str] = {}
    for name, numbers in parts.items():
        if not numbers:
            raise UserError(f"{where}: {name} is empty")
        for number in numbers:
            if type(number) is not int or not 0 <= number < graphs:
                raise UserError(
                    f"{where}: {name} lists {brief(number)}, but graphs are 0 to {graphs - 1}"
                )
            if number in part_of:
                raise UserError(
                    f"{where}: graph {number} is in {part_of[number]} and again in {name}"
                )
            part_of[number] = name
    if len(part_of) != graphs:
        raise UserError(f"{where} lists {len(part_of):,} of the set's {graphs:,} graphs")
    return Fold(*map(torch.tensor, parts.values()))
