"""Finds what separates a table's cells."""

import re

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.edge_table.lines import SPACE, Lines, split

_MARKS = "\t;,|"  # A later one is more often part of a cell.
_WORDS = {"tab": "\t", "\\t": "\t", "space": SPACE}
_BRACKETED = re.compile(r" *[(\[].*[)\]],? *")
_WHOLE_NUMBERS = re.compile(r"[\d\s,;]+")


def settle_separator(lines: Lines, sample: list[str], given: str | None) -> None:
    """`sample` holds the first lines that are not blank. Its later half is free of titles."""
    later = [text.rstrip("\n") for text in sample[len(sample) // 2 :]]
    if len(sample) > 1 and len(later) == 1 and later[0].count('"') % 2:  # Cut within a quote.
        later = [sample[0].rstrip("\n")]
    lines.has_tuples = all(map(_BRACKETED.fullmatch, later))
    if given is not None:
        lines.separator = _WORDS.get(given, given)
        if not re.fullmatch(r"[\t -!#-~]", lines.separator):
            raise UserError(f"--separator must be one ASCII character, tab or space, not {given!r}")
        return
    if declared := re.fullmatch(r'"?sep=([\t;,|])"?\s*', sample[0]):  # Excel's hint.
        lines.separator = declared[1]
        return
    counts = {
        mark: _count(sample, mark) for mark in _MARKS if 2 * _count(later, mark) >= len(later)
    }
    if all(re.search(r"[,;]\t", text) for text in later):  # The tabs only align.
        counts.pop("\t", None)
    mark = max(counts, key=counts.__getitem__, default=SPACE)
    numbers = [text for text in sample if _WHOLE_NUMBERS.fullmatch(text) and text.strip(",;\t \n")]
    is_numeric = all(map(_WHOLE_NUMBERS.fullmatch, later))
    if mark != SPACE and _is_spaced(later, numbers, mark):
        mark = SPACE
    elif is_numeric and (mark == SPACE or _is_mixed(numbers, mark)):
        mark, lines.has_any_separator = SPACE, any(re.search("[,;]", text) for text in numbers)
    for other in ",;":
        is_tied = other != mark and mark != SPACE and counts.get(other) == counts[mark]
        ends = (" ".join(row.cells[:2]) for text in later for row in split([text], mark))
        if is_tied and all(re.search(rf"{other}\S", text) for text in ends):
            raise UserError(
                f"{lines.path}: both {mark!r} and {other!r} may separate the cells. Say which "
                "with --separator"
            )
    lines.separator = mark


def _count(texts: list[str], mark: str) -> int:
    """How many lines the mark cuts into two or more cells."""
    return sum(row.filled > 1 for text in texts if mark in text for row in split([text], mark))


def _is_mixed(numbers: list[str], mark: str) -> bool:
    """Whether some lines of numbers use the mark, and others as many of another."""
    widths = {len(re.findall(r"\d+", text)) for text in numbers}
    return len(widths) == 1 and _count(numbers, mark) < len(numbers)


def _is_spaced(later: list[str], numbers: list[str], mark: str) -> bool:
    """Whether spaces stand between the nodes, although the mark is there too."""
    rows = [row.cells for row in split(later, SPACE)]
    if len(set(map(len, rows))) != 1 or len(rows[0]) < 2:
        return False
    if mark != "\t":  # As in "a b 0,5".
        return not any(mark in cell for row in rows for cell in row[:2]) and all(
            re.fullmatch(r"[-+\d.,;|e]+", cell) and cell != mark for row in rows for cell in row[2:]
        )
    has_uneven_tabs = len({text.rstrip().count("\t") for text in (*numbers, *later)}) > 1
    are_words_apart = all(re.match(r" *\d+ +\d+\s", text) for text in later)
    if all(re.fullmatch(r"\S+ \S+\t[-\d.\t]+", text) for text in later):  # Or a name of two words.
        sources, targets = ({row[place] for row in rows} for place in (0, 1))
        are_words_apart |= 10 * len(sources & targets) > len(sources | targets)
    return are_words_apart or (has_uneven_tabs and not any(re.search(r"\S +\D", t) for t in later))
