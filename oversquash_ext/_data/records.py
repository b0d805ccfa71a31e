"""Streams the records of a JSON file: one on each line, or all in a list. It may be gzipped."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

from oversquash_ext._common.errors import UserError, brief
from oversquash_ext._data.text import opened_text

Parsed = TypeVar("Parsed")
MAX_RECORD_CHARACTERS = 2**24
_SPACE = re.compile(r"\s*")
_KINDS = {dict: "an object", list: "a list", str: "text", int: "an integer", bool: "true or false"}


class BadRecord(Exception):
    """The cause of a record's refusal. `read_records` adds the place."""


def read_records(path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> Iterator[Parsed]:
    cursor = _Cursor()
    try:
        with opened_text(path) as cursor.file:
            for record in cursor.records():
                yield parse(of_kind(record, dict, "a record"))
    except BadRecord as error:
        place = f"line {cursor.line}" + f", record {cursor.number}" * cursor.is_list
        raise UserError(f"{path}, {place}: {error}") from error


def of_kind(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind:
        raise BadRecord(f"{name} must be {_KINDS[kind]}, not {brief(value)}")
    return value


def field(record: dict[str, Any], name: str, kind: type) -> Any:
    if name not in record:
        raise BadRecord(f"{name} is missing")
    return of_kind(record[name], kind, name)


class _Cursor:
    """Parses from a window longer than any record, so an error in parsing is the file's own."""

    file: TextIO

    def __init__(self) -> None:
        self.text, self.position, self.has_all = "", 0, False
        self.line, self.counted, self.number, self.is_list = 1, 0, 0, False
        self.decode = json.JSONDecoder().raw_decode

    def records(self) -> Iterator[Any]:
        self.is_list = self._take("[")
        if not self.is_list:
            while self._peek():
                yield self._value()
            return
        while not self._take("]"):
            if self.number and not self._take(","):
                raise BadRecord("a comma must follow" if self._peek() else "the list has no end")
            yield self._value()
        if self._peek():
            raise BadRecord("there is more text after the list of records")

    def _peek(self) -> str:
        """Moves to the next character that is not white space."""
        while True:
            self.position = _SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
            self.line += self.text.count("\n", self.counted, self.position)
            self.counted = self.position
            if self.has_all or len(self.text) - self.position > MAX_RECORD_CHARACTERS:
                return self.text[self.position : self.position + 1]
            more = self.file.read(MAX_RECORD_CHARACTERS)
            self.text, self.has_all = self.text[self.position :] + more, not more
            self.position = self.counted = 0

    def _take(self, mark: str) -> bool:
        is_next = self._peek() == mark
        self.position += is_next
        return is_next

    def _value(self) -> Any:
        self._peek()
        self.number += 1
        start = self.position
        too_long = BadRecord(f"a record may have at most {MAX_RECORD_CHARACTERS:,} characters")
        try:
            value, self.position = self.decode(self.text, start)
        except json.JSONDecodeError as error:
            reach = len(self.text) if error.msg.startswith("Unterminated") else error.pos
            if reach - start > MAX_RECORD_CHARACTERS:
                raise too_long from error
            raise BadRecord(
                f"not valid JSON at character {error.pos - start + 1} of the record ({error.msg})"
            ) from error
        except (RecursionError, ValueError) as error:
            raise BadRecord("its JSON is nested too deeply, or has too long a number") from error
        if self.position - start > MAX_RECORD_CHARACTERS:
            raise too_long
        return value
