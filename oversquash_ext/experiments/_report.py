"""What each experiment's part of a report is made from."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from oversquash_ext._common import Record
from oversquash_ext.training._shapes import Shape
from oversquash_ext.training._task import DIVERGED, OUT_OF_TIME

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEGEND = (
    "† cut short. ‡ left the paper's protocol. A repeat is a test graph that is a copy of a "
    "training or validation graph."
)
Cell = str | int | float | None
# For each kind of run that a report takes, what it needs of the configuration and of the result.
# The latter may depend on the result.
Shapes = dict[str, tuple[Shape, Shape | Callable[[Record], Shape]]]


def marked(is_cut_short: bool, is_off_protocol: bool) -> str:
    return "†" * is_cut_short + "‡" * is_off_protocol


class StoredRun(NamedTuple):
    name: str  # Its folder, from the report's.
    experiment: str
    config: Record
    result: Record

    @property
    def is_cut_short(self) -> bool:
        return self.result["stopped"] in (OUT_OF_TIME, DIVERGED)

    @property
    def marks(self) -> str:
        return marked(self.is_cut_short, bool(self.result["departures"]))


class Section(NamedTuple):
    stem: str  # Of its files.
    title: str
    caption: str
    table: list[list[str]]  # To read. The first row is the header.
    records: list[dict[str, Cell]]  # To compute with.
    figure: "Figure | None" = None


def without_repeats(repeats: int | None, score: str) -> str:
    """The cell beside a score whose test graphs may repeat training or validation graphs."""
    if repeats is None:
        return "not counted"
    return f"{score} (repeats: {repeats:,})" if repeats else ""


def published_mean(cell: str) -> float | None:
    return float(cell.partition("±")[0]) if cell else None
