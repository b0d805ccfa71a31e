import base64
import copy
import html
from collections.abc import Callable

from matplotlib.figure import Figure

from oversquash_ext._common import Record
from oversquash_ext._common.output import all_printable, as_png
from oversquash_ext._tools.diagnose import summary


class Diagnosis:
    """What `diagnose` found. It prints as a summary, and a notebook shows a table and the plots.

    Examples:
        >>> import networkx as nx
        >>> "The diameter is 4." in str(ox.diagnose(nx.path_graph(5)))
        True
    """

    def __init__(self, _report: Record, _draw: Callable[[], dict[str, Figure]]) -> None:
        self._report, self._draw = _report, _draw

    def to_dict(self) -> Record:
        """Gives the figures as plain values.

        Returns:
            A copy of what `oversquash diagnose --json` prints. The manual lists its keys.

        Examples:
            >>> import networkx as nx
            >>> found = ox.diagnose(nx.DiGraph([("a", "b"), ("b", "c")])).to_dict()
            >>> found["edges"], found["directed"], "curvature" in found["left_out"]
            (2, True, True)
        """
        return copy.deepcopy(self._report)

    def figures(self) -> dict[str, Figure]:
        """Draws the plots.

        Returns:
            New Matplotlib figures: "overview" and, for undirected graphs, "bottlenecks".

        Examples:
            >>> import networkx as nx
            >>> list(ox.diagnose(nx.barbell_graph(3, 0)).figures())
            ['overview', 'bottlenecks']
        """
        return self._draw()

    def __repr__(self) -> str:
        return "\n".join(summary.lines(all_printable(self._report)))

    def _repr_html_(self) -> str:
        report = all_printable(self._report)
        rows = "".join(
            f'<tr><th style="text-align:left">{title}</th>'
            f'<td style="text-align:left">{_markup(text)}</td></tr>'
            for title, text in summary.sections(report).items()
        )
        images = "".join(
            f'<img alt="{name}" style="max-width:min(100%,720px)" '
            f'src="data:image/png;base64,{base64.b64encode(as_png(figure)).decode()}">'
            for name, figure in self.figures().items()
        )
        heading = "<br>".join(map(_markup, summary.heading(report)))
        # The classes keep MathJax from reading a name's dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p>'
            f"<table>{rows}</table>{images}</div>"
        )


def _markup(text: str) -> str:
    return html.escape(text).replace("$", "<span>$</span>")
