"""Text and pictures for the user."""

import io
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oversquash_ext._common import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def as_png(figure: "Figure") -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=130)
    return image.getvalue()


def printable(text: str) -> str:
    """Escapes the bytes that are not UTF-8, which a file's name may have."""
    return text.encode(errors="backslashreplace").decode()


def shown(value: float | None, digits: int) -> str:
    return "none" if value is None else f"{value:.{digits}f}"


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # Slow to import, and training does not need it.

    return Figure(figsize=(width, height), layout="constrained")


def assumed(report: Record) -> list[str]:
    """A line for each thing that the reader of the data had to assume."""
    return [f"Assumed: {note}." for note in report["assumptions"]]
