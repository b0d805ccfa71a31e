"""Splits the lines of an edge list into cells, and skips what is not data."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.text import opened_text

MAX_CHARACTERS, MAX_LINES, MAX_LINE_LENGTH = 2**29, 10_000_000, 10_000
_COMMENTS = ("#", "%", "//")
_COMMENT = re.compile(r'("[^"]*")|\s#(?!\d).*')  # "Room #3" is a name, and no comment.
# NetworkX appends each edge's attributes as a dict.
_COMMENT_OR_DICT = re.compile(rf"{_COMMENT.pattern}|\s\{{.*")
_QUOTED = re.compile(r'"[^"]*"')
_ANY_CELL = re.compile(r'"([^"]*)"|([^\s,;]+)')
_SPACED_NUMBERS = re.compile(r"\d+ +\d+ ")


class Lines:
    def __init__(self, path: Path) -> None:
        self.path, self.texts, self.numbers = path, list[str](), list[int]()
        text = _read_text(path)
        for number, line in enumerate(text.split("\n"), 1):
            if line.lstrip().startswith(_COMMENTS):
                continue
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(
                    f"{path}, line {number} has over {MAX_LINE_LENGTH:,} characters; each line "
                    "must hold one edge"
                )
            if line.endswith("}"):
                line = _COMMENT_OR_DICT.sub(r"\1", line)
            elif "#" in line:
                line = _COMMENT.sub(r"\1", line)
            if line.strip().strip(' \t,;"'):
                self.texts.append(line.strip(" "))
                self.numbers.append(number)
        if text.startswith("%%MatrixMarket"):  # Its first line of numbers is the matrix's size.
            del self.texts[:1], self.numbers[:1]
        if not self.texts:
            raise UserError(f"{path} holds no edges")
        if all(line[0] == "\t" for line in self.texts):  # An indent, and no empty column.
            self.texts = list(map(str.lstrip, self.texts))
        # In "1 2 0,5" the comma belongs to a weight. None stands for any of the separators.
        marks = "" if _SPACED_NUMBERS.match(self.texts[-1]) else "\t;,"
        self.separator = next(filter(self._is_in_every_line, marks), None)

    def _is_in_every_line(self, mark: str) -> bool:
        return all(mark in _QUOTED.sub("_", line).rstrip(" \t,;") for line in self.texts)

    def rows(self, start: int = 0) -> Iterator[list[str]]:
        for place, line in enumerate(self.texts[start:], start):
            if line.count('"') % 2:
                self.fail(place, "a quote is not closed")
            if self.separator is None:
                yield [quoted or bare for quoted, bare in _ANY_CELL.findall(line)]
            elif '"' in line:
                yield [cell.strip() for cell in self._unquoted(place, line)]
            else:
                # Several tabs in a row only align the columns.
                line = re.sub("\t\t+", "\t", line) if "\t\t" in line else line
                yield [cell.strip(" \t,;") for cell in line.split(self.separator)]

    def _unquoted(self, place: int, line: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=self.separator or ",", skipinitialspace=True))
        except csv.Error as error:
            self.fail(place, str(error))

    def fail(self, place: int, cause: str) -> NoReturn:
        line = f"line {self.numbers[place]} ({self.texts[place][:40]!r})"
        raise UserError(f"{self.path}, {line}: {cause}")


def _read_text(path: Path) -> str:
    blocks, lines, characters = [], 0, 0
    with opened_text(path) as file:
        while block := file.read(2**16):
            if "\0" in block:
                raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
            lines, characters = lines + block.count("\n"), characters + len(block)
            if characters > MAX_CHARACTERS or lines > MAX_LINES:
                raise UserError(
                    f"{path} is past the limit of {MAX_LINES:,} lines or {MAX_CHARACTERS:,} "
                    "characters"
                )
            blocks.append(block)
    return "".join(blocks)
