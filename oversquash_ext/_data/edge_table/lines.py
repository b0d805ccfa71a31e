"""The text of a table without its comments and wrappings. Every line keeps its number."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from oversquash_ext._common.errors import UserError

SPACE = " "  # As a separator, any run of spaces and tabs.
MAX_LINE_LENGTH = 100_000
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SHEET_ERRORS = "#N/A #REF! #VALUE! #DIV/0! #NAME? #NUM!"
MISSING = {*f"NA N/A n/a NaN nan NULL null None <NA> \\N - ? {_SHEET_ERRORS}".split()}
_MARK = rf"(?!{'|'.join(map(re.escape, _SHEET_ERRORS.split()))})(?:#|%|//)"
_MARKED_LINE = re.compile(rf"\n[ \t]*{_MARK}")
_QUOTED_OR_COMMENT = re.compile(rf'(?<![^\s,;|])("[^"]*")|^[ \t]*({_MARK}.*)', re.MULTILINE)
# "Room #3" is a name, but nothing after two bare numbers is.
_AFTER_NUMBERS = re.compile(r"^([ \t]*\d+[ \t,;][-+\d \t,;.e]*\d) +#.*", re.MULTILINE)
_QUOTED_OR_REMARK = re.compile(r'("[^"\n]*")|[ \t]#(?:[ \t].*)?$', re.MULTILINE)
_TUPLE = re.compile(r"^ *\[?[(\[]([^()\[\]\n]*)[)\]]\]?,? *$", re.MULTILINE)
# NetworkX appends each edge's attributes as a dict.
_DICT = re.compile(r"(?<=[ \t,;])\{(?:'.*)?\}[ \t]*$", re.MULTILINE)
_ZERO_IN_DICT = re.compile(r"'weight': (np\.\w+\()?-?0(\.0)?[,)}]")
_SPACED_CELL = re.compile(r'"((?:[^"]|"")*)"|([^ \t\n]+)')


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


@dataclass
class Lines:
    path: Path
    blocks: list[str]
    has_comments: bool
    separator: str | None = None
    has_tuples: bool = False  # Each line is in brackets, as Python prints it.
    has_any_separator: bool = False  # Commas and semicolons between numbers count as spaces.
    has_dicts: bool = False  # Found in reading. Each is then a last cell, 0 for a weight of 0.
    comments: dict[str, None] = field(default_factory=dict)  # Those met so far, in order.

    def cleaned(self, skipped: int = 0) -> Iterator[str]:
        """The blocks from the line after the first `skipped`."""
        for block in self.blocks:
            if skipped and (count := block.count("\n")) < skipped:
                skipped -= count
                continue
            block, skipped = block.split("\n", skipped)[-1] if skipped else block, 0
            if len(block) - block.rfind("\n", 0, -1) > MAX_LINE_LENGTH:
                self._fail_as_long()
            if self.has_comments and ("#" in block or "%" in block or "/" in block):
                block = self._without_comments(block)
            if self.has_tuples:
                block = _TUPLE.sub(r"\1", block)
            if "{" in block:
                block = _DICT.sub(self._dict, block)
            if self.has_any_separator:
                block = block.replace(",", SPACE).replace(";", SPACE)
            yield block.replace("\f", SPACE)

    def texts(self, skipped: int = 0) -> Iterator[str]:
        for block in self.cleaned(skipped):
            for text in io.StringIO(block):
                if len(text) > MAX_LINE_LENGTH:
                    self._fail_as_long()
                yield text

    def rows(self, skipped: int = 0) -> Iterator[Row]:
        """The lines that pandas takes for rows. This is slow, so only for samples and errors."""
        try:
            yield from split(self.texts(skipped), self.separator or SPACE, skipped)
        except csv.Error as error:
            self.fail_at_quote(error)

    def cells(self, text: str) -> list[str]:
        return next(split([text[:MAX_LINE_LENGTH]], self.separator or SPACE), Row(0, [])).cells

    def fail(self, row: Row, cause: str) -> NoReturn:
        text = (self.separator or SPACE).join(row.cells)
        raise UserError(f"{self.path}, line {row.line} ({text[:40]!r}): {cause}")

    def fail_at_quote(self, error: Exception) -> NoReturn:
        odd = (number for number, text in enumerate(self.texts(), 1) if text.count('"') % 2)
        raise UserError(
            f"{self.path}, line {next(odd, 1)} or later: a quote is not closed. The file is cut "
            "short, or a quote within a cell must be doubled"
        ) from error

    def _fail_as_long(self) -> NoReturn:
        raise UserError(
            f"{self.path} has a line of over {MAX_LINE_LENGTH:,} characters; a table has one edge "
            "on each line. For another layout, pass --format"
        )

    def _without_comments(self, block: str) -> str:
        # Each search is far faster than the substitution that it guards.
        if _MARKED_LINE.search(f"\n{block}"):
            block = _QUOTED_OR_COMMENT.sub(self._comment, block)
        if "#" in block and (" #" in block or "\t#" in block):
            block = _AFTER_NUMBERS.sub(r"\1", block)
            if self.separator == SPACE:
                block = _QUOTED_OR_REMARK.sub(r"\1", block)
        return block

    def _comment(self, found: re.Match[str]) -> str:
        if found[2]:
            self.comments[found[2]] = None
        return found[1] or ""

    def _dict(self, found: re.Match[str]) -> str:
        before = found.string[found.string.rfind("\n", 0, found.start()) + 1 : found.start()]
        if len(re.findall(r"[^\s,;]+", before)) < 2:
            raise UserError(
                f"{self.path} has attributes after a single node, as NetworkX's multiline "
                "adjacency lists do, which are not read. Save the graph with write_edgelist"
            )
        self.has_dicts = True
        return "0" if _ZERO_IN_DICT.search(found[0]) else "1"


def is_number(cell: str) -> bool:
    """Whether it may stand in a column of numbers."""
    return not cell or cell in MISSING or NUMBER.fullmatch(cell) is not None


def value_of(cell: str) -> float:
    return float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else 0


def split(texts: Iterable[str], separator: str, skipped: int = 0) -> Iterator[Row]:
    if separator == SPACE:
        for line, text in enumerate(texts, skipped + 1):
            if cells := [quoted or bare for quoted, bare in _SPACED_CELL.findall(text)]:
                yield Row(line, cells)
        return
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if len(cells) > 1 or (cells and cells[0].strip(" \t")):
            yield Row(reader.line_num + skipped, [cell.strip() for cell in cells])
