"""Checks a split that comes with a data set."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.splits import Fold
from oversquash_ext._topology.partition import Integers


def checked_split(path: Path, parts: Sequence[Integers], count: int, items: str) -> Fold:
    """The training, validation and test rows, each of which must exist and be listed once."""
    for name, rows in zip(Fold._fields, parts, strict=True):
        if len(rows) == 0:
            raise UserError(f"{path}: the {name} part is empty")
        if len(outside := rows[(rows < 0) | (rows >= count)]):
            raise UserError(
                f"{path}: the {name} part lists number {outside[0]:,}, but there are {count:,} "
                f"{items}, numbered from 0. Their file may be cut short, or from another set"
            )
    if len(repeated := np.flatnonzero(np.bincount(np.concatenate(parts)) > 1)):
        raise UserError(f"{path} lists number {repeated[0]:,} twice; the parts must not overlap")
    return Fold(*map(torch.tensor, parts))
