"""What the comments above a table declare, in the manner of KONECT or SNAP."""

import re
from pathlib import Path
from typing import NamedTuple

from oversquash_ext._common.errors import UserError

_KONECT = re.compile(
    r"\s*%[ \t]*(sym|asym|bip)\b[ \t]*(\w*).*\n"
    r"(?:\s*%[ \t]*(\d{1,18})((?:[ \t]+\d{1,18}){0,2})\s*\n)?"
)
_TOP = re.compile(r"(?:\s*[#%].*\n)*")
_SNAP_DIRECTION = re.compile(r"^[#%] *(directed|undirected) (graph|network)", re.I | re.M)
_SNAP_COUNTS = re.compile(r"^[#%] *Nodes: *\d+,?\s+Edges: *(\d{1,18})\s*$", re.I | re.M)
_RATINGS = ("weighted", "multiweighted")  # KONECT's scales on which 0 is a grade like any other.


class Declared(NamedTuple):
    format: str = "an edge table"
    direction: str | None = None
    edges: int = 0
    sides: tuple[int, ...] = ()  # The nodes of each column, which are numbered from 1.
    is_bipartite: bool | None = None
    weight: int | str | None = None
    columns: tuple[int, int] | None = None


def read_declared(path: Path, start: str) -> Declared:
    if konect := _KONECT.match(start):
        kind, weights, edges, sides = konect.groups("")
        if weights == "dynamic":
            raise UserError(
                f"{path} is a dynamic KONECT network, whose rows add and remove edges. Save the "
                "edges of one moment, or pass --format table to take each row for an edge"
            )
        return Declared(
            "a bipartite KONECT file" if kind == "bip" else "a KONECT file",
            "directed" if kind == "asym" else "undirected",
            int(edges or 0),
            tuple(map(int, sides.split())),
            kind == "bip",
            "none" if weights in _RATINGS or weights == "unweighted" else 3,
            (1, 2),
        )
    top = _TOP.match(start)[0]  # type: ignore[index]
    direction, counts = _SNAP_DIRECTION.search(top), _SNAP_COUNTS.search(top)
    return Declared(
        direction=direction[1].lower() if direction else None, edges=int(counts[1]) if counts else 0
    )
