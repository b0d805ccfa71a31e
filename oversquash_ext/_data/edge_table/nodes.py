"""Numbers the nodes that a table names."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

_WHOLE, _WHOLE_AS_FLOAT = re.compile(r"\d+"), re.compile(r"\d+\.0")


class Nodes(NamedTuple):
    ends: list[np.ndarray]  # The columns, as numbers of nodes.
    names: np.ndarray  # Integers or text.


def number_nodes(columns: list[np.ndarray]) -> Nodes:
    """Nodes are the names that occur, so memory does not depend on how large a number is."""
    if columns[0].dtype.kind in "OS":
        return _number_text(columns)
    # The parser narrows a column only if none of it is negative.
    is_narrow = all(column.dtype == np.int32 for column in columns)
    if is_narrow and (top := max(map(int, map(np.max, columns)))) < 8 * len(columns[0]):
        occurs = np.zeros(top + 1, bool)
        for column in columns:
            occurs[column] = True
        names = np.flatnonzero(occurs)
        if names[-1] - names[0] == len(names) - 1:
            first = int(names[0])
            return Nodes([column - first if first else column for column in columns], names)
        numbers = occurs.cumsum(dtype=np.int32) - 1
        return Nodes([numbers[column] for column in columns], names)
    codes, names = pd.factorize(np.concatenate(columns))
    return Nodes(np.split(codes, len(columns)), names)


def _factorized(column: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each cell's number, and the distinct cells."""
    if column.dtype == object:
        codes, names = pd.factorize(column)
        return codes, names.tolist()
    # pandas would make an object of each cell, so number them by eight bytes at a time.
    words = [word for word in column[:, None].view(np.int64).T if word.any()]
    codes, distinct = pd.factorize(words[0] if words else np.zeros(len(column), np.int64))
    for word in words[1:]:
        more, values = pd.factorize(word)
        codes, distinct = pd.factorize(codes * len(values) + more)
    rows = np.empty(len(distinct), np.int64)
    rows[codes] = np.arange(len(codes))
    return codes, [name.decode() for name in column[rows].tolist()]


def _number_text(columns: list[np.ndarray]) -> Nodes:
    found = list(map(_factorized, columns))
    texts = [[name.strip() for name in names] for _, names in found]
    # pandas writes a column that once had a gap as floats. Anywhere else, 2.0 is not 2.
    for floats, wholes in (texts, texts[::-1]) if len(texts) == 2 else ():
        are_floats = len(floats) > 1 and all(map(_WHOLE_AS_FLOAT.fullmatch, floats))
        if are_floats and all(map(_WHOLE.fullmatch, wholes)):
            floats[:] = [name[:-2] for name in floats]
    merged, names = pd.factorize(np.array([name for own in texts for name in own], object))
    numbers = np.split(merged, np.cumsum(list(map(len, texts)))[:-1])
    return Nodes([own[codes] for own, (codes, _) in zip(numbers, found, strict=True)], names)
