"""Text and pictures for the user."""

import io
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from oversquash_ext._common import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Controls, marks of direction, line separators, and the bytes of a file's name that are not UTF-8.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def progress(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def as_png(figure: "Figure") -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=130)
    return image.getvalue()


def printable(text: str) -> str:
    """Escapes what would command a terminal, start a line, or reorder the text around it."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def all_printable(value: Any) -> Any:
    """A report with every text in it made printable."""
    if isinstance(value, dict):
        return {all_printable(key): all_printable(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(all_printable, value))
    return printable(value) if isinstance(value, str) else value


def shown(value: float | None, digits: int) -> str:
    return "none" if value is None else f"{value:.{digits}f}"


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # Slow to import, and training does not need it.

    return Figure(figsize=(width, height), layout="constrained")


def assumed(report: Record) -> list[str]:
    """A line for each thing that the reader of the data had to assume."""
    return [f"Assumed: {note}." for note in report["assumptions"]]
