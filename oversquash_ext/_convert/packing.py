"""Hands a layer its per-edge arguments in the form, and under the names, in which it takes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from oversquash_ext.graph import Adjacency


class Packing(NamedTuple):
    """How a call's arguments differ from those of the `forward`.

    Attributes:
        holder: the argument that is a Data.
        held: fields of that Data, which are shown as arguments.
        rows: the argument that is a list of the two rows of the edge_index, or the two that are
            one row each. Those two are shown as a further argument, `edge_index`.
        aliases: our name and the layer's, for each argument that is shown under ours.
    """

    holder: str = ""
    held: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()

    def for_forward(self, shown: dict[str, Any]) -> dict[str, Any]:
        names = dict(self.aliases)
        given = {names.get(name, name): own for name, own in shown.items() if name not in self.held}
        if len(self.rows) == 1:
            given[self.rows[0]] = list(given[self.rows[0]].unbind(0))
        elif self.rows:
            given[self.rows[0]], given[self.rows[1]] = given.pop("edge_index").unbind(0)
        return given

    def lending_fields(self, shown: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Calls `run` with the changed fields in the Data, and takes back those that it leaves."""
        data, out = shown[self.holder], None
        own = {name: getattr(data, name) for name in self.held}
        lent = {name: shown[name] for name in own if shown[name] is not own[name]}
        try:
            for name, value in lent.items():
                _put(data, name, value)
            out = run()
        finally:  # The layer may return a copy of the Data.
            for holder in [data, *(out if isinstance(out, (tuple, list)) else [out])]:
                for name, value in lent.items() if holds_edges(holder) else ():
                    if getattr(holder, name, None) is value:
                        _put(holder, name, own[name])
        return out


def _put(data: Any, name: str, value: Any) -> None:
    if hasattr(data, "edge_stores"):  # torch.compile cannot trace the setters of PyG's Data.
        data[name] = value
    else:
        setattr(data, name, value)


def holds_edges(value: Any) -> bool:
    is_graph = isinstance(value, (Tensor, Adjacency))
    return not is_graph and getattr(value, "edge_index", None) is not None
