"""What `compare` returns."""

import base64
import copy
import html
from typing import TYPE_CHECKING, Any

from oversquash_ext._common import Record
from oversquash_ext._common.output import as_png
from oversquash_ext._tools.compare import text
from oversquash_ext._tools.compare.plot import plot

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison:
    """The result of `compare`. It prints as a table, and a notebook shows its figure too."""

    def __init__(self, report: dict[str, Any]) -> None:
        self._report = report

    def to_dict(self) -> dict[str, Any]:
        """What `oversquash compare --json` prints."""
        return copy.deepcopy(self._report)

    def figure(self) -> "Figure":
        """Each seed's score, the differences from plain, and the times, as a Matplotlib figure."""
        return plot(self._report)

    def __repr__(self) -> str:
        return "\n".join(text.lines(self._report))

    def _repr_html_(self) -> str:
        report = self._report
        before, after = (
            f"<p>{'<br>'.join(map(html.escape, own))}</p>"
            for own in (text.opening(report), text.closing(report))
        )
        if not report["variants"]:
            return before + after
        header, *rows = text.cells(report)
        table = "".join([_row(header, "th"), *(_row(row, "td") for row in rows)])
        image = base64.b64encode(as_png(self.figure())).decode()
        picture = f'<img alt="The comparison" src="data:image/png;base64,{image}">'
        return f"{before}<table>{table}</table>{after}{picture}"


def _row(cells: list[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"


def with_status(report: Record) -> Record:
    """A report is not ok if a run diverged."""
    if failures := text.divergences(report):
        advice = "Try a lower learning rate, or float32."
        return report | {"ok": False, "error": " ".join([*failures, advice])}
    return report
