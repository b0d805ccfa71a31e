"""Streams the records of a JSON file: one on each line, or all in a list. It may be gzipped."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO, TypeVar

from oversquash_ext._common.errors import UserError, brief
from oversquash_ext._data.text import opened_text

Parsed = TypeVar("Parsed")
MAX_RECORD_CHARACTERS = 2**24
_PIECE, _MAX_DEPTH = 2**16, 1000
# ijson crashes on an integer of over 4,300 digits, of which some piece would hold these.
_LONG_NUMBER = re.compile(r"(?<![0-9])[0-9]{2000}")
_DEPTH = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_KINDS = {dict: "an object", list: "a list", str: "text", int: "an integer", bool: "true or false"}


class BadRecord(Exception):
    """The cause of a record's refusal. `read_records` adds the place."""


def read_records(path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> Iterator[Parsed]:
    reader = _Reader()
    try:
        with opened_text(path) as file:
            for record in reader.records(file):
                yield parse(of_kind(record, dict, "a record"))
    except BadRecord as error:
        raise UserError(f"{path}, {reader.place}: {error}") from error


def of_kind(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind:
        raise BadRecord(f"{name} must be {_KINDS[kind]}, not {brief(value)}")
    return value


def field(record: dict[str, Any], name: str, kind: type) -> Any:
    if name not in record:
        raise BadRecord(f"{name} is missing")
    return of_kind(record[name], kind, name)


class _Reader:
    """Knows where the latest record began."""

    def __init__(self) -> None:
        self.line, self.length, self.place = 1, 0, "line 1"

    def records(self, file: TextIO) -> Iterator[Any]:
        while (first := file.readline(_PIECE)).isspace():
            self.line += first.endswith("\n")
        if (is_list := first.lstrip().startswith("[")) or first.strip() == "{":
            pieces = chain([first], iter(partial(file.readline, _PIECE), ""))
            return self._of_stream(pieces, is_list)
        next_line = partial(file.readline, MAX_RECORD_CHARACTERS + 1)
        first += "" if first.endswith("\n") else next_line()
        return self._of_lines(chain([first], iter(next_line, "")))

    def _of_lines(self, lines: Iterable[str]) -> Iterator[Any]:
        """Python's parser is faster than ijson, and takes NaN for a missing label."""
        for number, line in enumerate(lines, self.line):
            self.place = f"line {number}"
            _check_length(len(line.removesuffix("\n")))
            try:
                yield from [json.loads(line)] if line.strip() else []
            except (ValueError, RecursionError) as error:
                raise BadRecord(f"not valid JSON ({error})") from error

    def _of_stream(self, pieces: Iterable[str], is_list: bool) -> Iterator[Any]:
        """Builds from events, since `ijson.items` takes memory quadratic in the nesting."""
        import ijson

        depth, number, source = -is_list, 0, ijson.from_iter(self._encoded(pieces))
        try:
            for event, value in ijson.basic_parse(source, multiple_values=not is_list):
                before, depth = depth, depth + _DEPTH.get(event, 0)
                if before == 0 <= depth:
                    builder, number, self.length = ijson.ObjectBuilder(), number + 1, 0
                    self.place = f"line {self.line}" + f", record {number}" * is_list
                if depth > _MAX_DEPTH:
                    raise BadRecord("its JSON is nested too deeply")
                if before >= 0 <= depth:
                    builder.event(event, float(value) if type(value) is Decimal else value)
                    if depth == 0:
                        yield builder.value
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            self.place = f"line {self.line}" + f", from record {max(number, 1)} on" * is_list
            raise BadRecord(f"not valid JSON ({str(error).splitlines()[0]})") from error

    def _encoded(self, pieces: Iterable[str]) -> Iterator[bytes]:
        for piece in pieces:
            if _LONG_NUMBER.search(piece):
                raise BadRecord("it has too long a number")
            _check_length(self.length - _PIECE)  # The first piece may hold earlier records.
            yield piece.encode()
            self.line, self.length = self.line + piece.endswith("\n"), self.length + len(piece)


def _check_length(length: int) -> None:
    if length > MAX_RECORD_CHARACTERS:
        raise BadRecord(f"a record may have at most {MAX_RECORD_CHARACTERS:,} characters")
