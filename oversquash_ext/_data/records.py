"""Streams the records of a JSON file: one on each line, or all in a list. It may be gzipped."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial, reduce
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
# Python writes these words, which ijson refuses. They pass it as numbers, also within strings.
_STAND_INS = {"NaN": " 7e-70707 ", "Infinity": "7e70707 "}
_NAN = Decimal(_STAND_INS["NaN"])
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
        """Whole lines go to Python's parser, which is faster. From any other on, ijson streams."""
        pieces, is_first = iter(partial(_next_piece, file), ""), True
        for piece in pieces:
            if piece.isspace():
                self.line += piece.endswith("\n")
                continue
            self.place = f"line {self.line}"
            if is_first and piece.lstrip().startswith("["):
                yield from self._of_stream(chain([piece], pieces), is_list=True)
                return
            line, is_first = list(_rest_of_line(piece, pieces)), False
            try:
                record = json.loads(text := "".join(line))
            except (ValueError, RecursionError):
                yield from self._of_stream(chain(line, pieces), is_list=False)
                return
            _check_length(len(text.removesuffix("\n")))
            yield record
            self.line += text.endswith("\n")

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
                    builder.event(event, _as_written(value))
                    if depth == 0:
                        yield builder.value
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            if is_list:
                self.place = f"line {self.line}, from record {max(number, 1)} on"
            elif depth == 0:
                self.place = f"line {self.line}"
            raise BadRecord(f"not valid JSON ({str(error).splitlines()[0]})") from error

    def _encoded(self, pieces: Iterable[str]) -> Iterator[bytes]:
        for piece in pieces:
            if _LONG_NUMBER.search(piece):
                raise BadRecord("it has too long a number")
            _check_length(self.length - _PIECE)  # The first piece may hold earlier records.
            yield reduce(lambda text, pair: text.replace(*pair), _STAND_INS.items(), piece).encode()
            self.line, self.length = self.line + piece.endswith("\n"), self.length + len(piece)


def _next_piece(file: TextIO) -> str:
    """A line, or a part of a long one that cuts no word of `_STAND_INS`."""
    piece = file.readline(_PIECE)
    for _ in range(max(map(len, _STAND_INS))):
        if not piece[-1:].isalpha():
            break
        piece += file.read(1)
    return piece


def _rest_of_line(piece: str, pieces: Iterator[str]) -> Iterator[str]:
    """Stops soon after the length that a record may have."""
    length = 0
    for own in chain([piece], pieces):
        yield own
        if own.endswith("\n") or (length := length + len(own)) > MAX_RECORD_CHARACTERS:
            return


def _as_written(value: Any) -> Any:
    if type(value) is Decimal:
        return math.nan if value == _NAN else float(value)
    if type(value) is str and "70707 " in value:
        for word, number in _STAND_INS.items():
            value = value.replace(number, word)
    return value


def _check_length(length: int) -> None:
    if length > MAX_RECORD_CHARACTERS:
        raise BadRecord(f"a record may have at most {MAX_RECORD_CHARACTERS:,} characters")
