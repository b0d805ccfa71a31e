"""What the user says about a file that could be read in two ways."""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields

from oversquash_ext._common.errors import UserError, check_choice, check_range

FORMATS = (
    *("table", "adjacency", "adjlist", "matrix-market", "graphml", "gexf", "gml", "node-link"),
    *("pajek", "dimacs", "metis"),
)
DIRECTIONS = ("directed", "undirected")


@dataclass(frozen=True)
class ReadOptions:
    """Each field is a flag of the same name. None leaves it to the file."""

    format: str | None = None
    direction: str | None = None
    header: bool | None = None
    columns: Sequence[str | int] | None = None  # Source and target, by name or by number from 1.
    weight: str | int | None = None  # Likewise, or "none".
    separator: str | None = None
    skip: int | None = None
    comments: bool | None = None
    bipartite: bool | None = None

    def __post_init__(self) -> None:
        if self.format is not None:
            check_choice("--format", self.format, FORMATS)
        if self.direction is not None:
            check_choice("--direction", self.direction, DIRECTIONS)
        if self.columns is not None and (isinstance(self.columns, str) or len(self.columns) != 2):
            raise UserError(f"--columns takes a source and a target, not {self.columns!r}")
        if self.skip is not None:
            check_range("--skip", self.skip, 0)

    def check_unused(self, data: str, but: Collection[str] = ()) -> None:
        """Refuses a flag for tables, which would otherwise do nothing without a word."""
        for name, value in vars(self).items():
            if value is not None and name not in ("format", "direction", *but):
                raise UserError(f"--{name} does not apply to {data}")

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> "ReadOptions":
        return cls(**{field.name: getattr(arguments, field.name) for field in fields(cls)})


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, argparse.BooleanOptionalAction
    add("--format", choices=FORMATS, help="by default, known from the file's name and start")
    add("--direction", choices=DIRECTIONS, help="by default, as the file declares")
    add("--header", action=either, help="whether a table names its columns")
    add("--columns", nargs=2, metavar="COLUMN", help="source and target: names, or numbers from 1")
    add("--weight", metavar="COLUMN", help="the column in which 0 means no edge, or none")
    add("--separator", metavar="MARK", help="between a table's cells: a character, tab or space")
    add("--skip", type=int, metavar="LINES", help="how many lines stand above the table")
    add("--comments", action=either, help="whether lines that start with #, %% or // are comments")
    add("--bipartite", action=either, help="whether the two columns number their nodes apart")
