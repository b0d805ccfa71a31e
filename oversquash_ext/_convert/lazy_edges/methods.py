"""What `explain` says about each way to lower a reduction, from the cheapest to the dearest."""

from typing import NamedTuple

# Up to this many values for each edge are weights or coordinates, and not worth a word.
SCALARS = 4


class Method(NamedTuple):
    rank: int
    text: str
    cost: str


_QUADRATIC = "n² d time, n d memory"
AGGREGATE = Method(0, "fused aggregation", "E d")
FUSED_MESSAGES = Method(1, "fused messages", "E d")
MESSAGES = Method(2, "a message for each edge", "E d")
POOL = Method(3, "pool and broadcast", "n d")
FUSED_PAIRS = Method(4, "fused messages over all pairs", _QUADRATIC)
ATTENTION = Method(5, "fused attention over all pairs", _QUADRATIC)
TILES = Method(6, "all pairs in tiles, recomputed in backward", _QUADRATIC)
