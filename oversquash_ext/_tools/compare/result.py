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
    """The result of `compare`. It prints as a table, and a notebook shows its figure too.

    Examples:
        >>> from torch_geometric.datasets import KarateClub
        >>> class Net(ox.nn.GCNConv):
        ...     def forward(self, batch):
        ...         return super().forward(batch.x, batch.edge_index)
        >>> brief = dict(splits=torch.arange(34).chunk(3), seeds=1, epochs=1, quiet=True)
        >>> result = ox.compare(lambda: Net(34, 4), KarateClub(), variants=[], **brief)
        >>> "plain" in str(result)
        True
    """

    def __init__(self, _report: dict[str, Any]) -> None:
        self._report = _report

    def to_dict(self) -> dict[str, Any]:
        """Gives the result as plain values.

        `ok` is false if a run diverged, and that variant's means are None. `metric` names the
        metric, and is "score" for a function. With "accuracy", each row of `variants` has
        `variant`, `verdict`, `test_accuracy`, `test_accuracy_std`, `validation_accuracy`,
        `difference`, `half_interval`, `diverged_seeds`, `parameters`, and each seed's `runs`.

        Returns:
            A copy of what `oversquash compare --json` prints.

        Examples:
            >>> from torch_geometric.datasets import KarateClub
            >>> class Net(ox.nn.GCNConv):
            ...     def forward(self, batch):
            ...         return super().forward(batch.x, batch.edge_index)
            >>> brief = dict(splits=torch.arange(34).chunk(3), seeds=1, epochs=1, quiet=True)
            >>> result = ox.compare(lambda: Net(34, 4), KarateClub(), variants=[], **brief)
            >>> result.to_dict()["metric"], result.to_dict()["variants"][0]["parameters"]
            ('accuracy', 140)
        """
        return copy.deepcopy(self._report)

    def figure(self) -> "Figure":
        """Draws each seed's score, the differences from plain, and the times.

        Returns:
            A new Matplotlib figure, which its `savefig` writes to a file.

        Examples:
            >>> from torch_geometric.datasets import KarateClub
            >>> class Net(ox.nn.GCNConv):
            ...     def forward(self, batch):
            ...         return super().forward(batch.x, batch.edge_index)
            >>> brief = dict(splits=torch.arange(34).chunk(3), seeds=1, epochs=1, quiet=True)
            >>> result = ox.compare(lambda: Net(34, 4), KarateClub(), variants=[], **brief)
            >>> result.figure()
            <Figure size ...>
        """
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
