"""What each experiment's part of a report is made from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from oversquash_ext._common import Record
from oversquash_ext.training._shapes import Shape
from oversquash_ext.training._task import DIVERGED, OUT_OF_TIME

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CUT_SHORT, OFF_PROTOCOL = "†", "‡"
LEGEND = f"{CUT_SHORT} cut short. {OFF_PROTOCOL} left the paper's protocol."
Cell = str | int | float | None
# For each kind of run that a report takes, what it needs of the configuration and of the result.
Shapes = dict[str, tuple[Shape, Shape]]


@dataclass(frozen=True)
class StoredRun:
    name: str  # Its folder, from the report's.
    experiment: str
    config: Record
    result: Record

    @property
    def is_cut_short(self) -> bool:
        return self.result["stopped"] in (OUT_OF_TIME, DIVERGED)

    @property
    def marks(self) -> str:
        return CUT_SHORT * self.is_cut_short + OFF_PROTOCOL * bool(self.result["departures"])


class Section(NamedTuple):
    stem: str  # Of its files.
    title: str
    caption: str
    table: list[list[str]]  # To read. The first row is the header.
    records: list[dict[str, Cell]]  # To compute with.
    figure: "Figure | None" = None
