"""What the words of a header say about their columns."""

import re
from itertools import permutations, product

# The words for an edge's two ends, from the surest to those that may be mere letters or counters.
_ENDS = [
    [("source src", "target tgt trg dst dest destination sink")],
    [
        ("from", "to"),
        ("origin orig", "dest destination"),
        ("head subject", "tail object"),
        ("citing", "cited"),
        ("sender", "receiver recipient"),
        ("follower", "followee followed following"),
        ("parent", "child"),
        ("regulator tf", "target"),
        ("pre", "post"),
    ],
    [("1", "2"), ("a", "b"), ("u", "v"), ("i", "j"), ("row", "col column"), ("ego", "alter")],
    [("start", "end"), ("s", "o"), ("h", "t")],
]
SURE = 2  # The ranks below this are.
_RANKS = {
    ends: rank
    for rank, pairs in enumerate(_ENDS)
    for sources, targets in pairs
    for ends in product(sources.split(), targets.split())
}


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NODE = _set("node nodes vertex id name index idx")
ROW_NUMBER = _set("id index idx unnamed row no key")
WEIGHT = _set("weight weights w wt count freq frequency strength value")
MAYBE_WEIGHT = (
    _set("label score connected edge link exists adjacent y data n flow amount volume intensity")
    | _set("similarity correlation probability confidence gewicht peso poids")
)  # fmt: skip
ATTRIBUTE = (
    WEIGHT
    | _set("time timestamp date year type kind class category label score rating sign relation")
    | _set("predicate interaction note comment color colour distance length cost capacity")
    | _set("lat lon lng latitude longitude port organism taxid alias aliases synonyms alt")
)
NODE_LABEL = _set("target ml y group community cluster partition block fold split degree")
KINDS = (
    _set("user customer person author actor student member woman reader drug gene")
    | _set("item movie film product book song artist event group tag paper course disease")
)  # fmt: skip


_USUAL = KINDS | ATTRIBUTE | _NODE | _set("friend neighbor neighbour neighbors neighbours who whom")


def is_usual(name: str) -> bool:
    """Whether it is a common name for a column."""
    own = words_of(name)
    return bool(own) and {*own} <= _USUAL


def words_of(name: str) -> list[str]:
    """FromNodeId, from_node_id and "From node ID" all give from, node and id."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+", name)]


def named_ends(header: list[str]) -> tuple[int, list[tuple[int, int]]]:
    """The rank of the likeliest pairs of columns whose names differ only as two ends do."""
    words = {place: set(words_of(name[:100])) for place, name in enumerate(header[:200])}
    known = {word for ends in _RANKS for word in ends}
    found: dict[tuple[int, bool, bool], list[tuple[int, int]]] = {}
    for source, target in permutations((place for place in words if words[place] & known), 2):
        shared = words[source] & words[target]
        own = [" ".join(words[place] - shared - _NODE) for place in (source, target)]
        if (rank := _RANKS.get((own[0], own[1]))) is not None and not shared & ATTRIBUTE:
            order = (rank, bool(shared - _NODE), bool(shared) and "id" not in shared)
            found.setdefault(order, []).append((source, target))
    return (min(found)[0], found[min(found)]) if found else (len(_ENDS), [])


def is_generic(header: list[str]) -> bool:
    """Whether the names only count the columns, as R's V1, V2, V3 or pandas' 0, 1, 2."""
    stems = {re.sub(r"\d+$", "#", name) for name in header if name}
    return len(stems) == 1 and stems.pop().endswith("#")
