"""Streams the records of a JSON file: one on each line, or all in a list. It may be gzipped."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO, TypeVar

from oversquash_ext._common.errors import UserError, brief
from oversquash_ext._data.text import opened_text

Parsed = TypeVar("Parsed")
MAX_RECORD_CHARACTERS = 2**24
_PIECE = 2**12
# ijson takes memory quadratic in the nesting, and Python's own parser stops at about this depth.
_DEEP = re.compile(r'(?:\[\s*|\{\s*"\w*":\s*){500}')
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
    """Knows the place of the record that it reads."""

    def __init__(self) -> None:
        self.place, self.length = "line 1", 0

    def records(self, file: TextIO) -> Iterator[Any]:
        line = 1
        while (first := file.readline(_PIECE)).isspace():
            line += first.endswith("\n")
        if (is_list := first.lstrip().startswith("[")) or first.strip() == "{":
            return self._of_stream(chain([first], iter(partial(file.read, _PIECE), "")), is_list)
        next_line = partial(file.readline, MAX_RECORD_CHARACTERS + 1)
        first += "" if first.endswith("\n") else next_line()
        return self._of_lines(enumerate(chain([first], iter(next_line, "")), line))

    def _of_lines(self, lines: Iterator[tuple[int, str]]) -> Iterator[Any]:
        for number, line in lines:
            self.place = f"line {number}"
            _check_length(len(line.removesuffix("\n")))
            try:
                yield from [json.loads(line)] if line.strip() else []
            except (ValueError, RecursionError) as error:
                raise BadRecord(f"not valid JSON, with one record on a line ({error})") from error

    def _of_stream(self, pieces: Iterator[str], is_list: bool) -> Iterator[Any]:
        import ijson

        source, self.place = ijson.from_iter(map(self._encoded, pieces)), "record 1"
        records = ijson.items(source, "item" * is_list, use_float=True, multiple_values=not is_list)
        try:
            for number, record in enumerate(records, 1):
                yield record
                self.place, self.length = f"record {number + 1}", 0
        except ijson.JSONError as error:
            raise BadRecord(
                f"not valid JSON here or soon after ({str(error).splitlines()[0]}). NaN and "
                "integers beyond 64 bits need a file with one record on each line"
            ) from error

    def _encoded(self, piece: str) -> bytes:
        if _DEEP.search(piece):
            raise BadRecord("its JSON is nested too deeply")
        _check_length(self.length)
        self.length += len(piece)
        return piece.encode()


def _check_length(length: int) -> None:
    if length > MAX_RECORD_CHARACTERS:
        raise BadRecord(f"a record may have at most {MAX_RECORD_CHARACTERS:,} characters")
