"""Checks a record of the release, and makes the arrays that a model needs from it."""

from typing import Any, NamedTuple

import numpy as np

from oversquash_ext._common.errors import brief
from oversquash_ext._data.records import BadRecord, field, of_kind
from oversquash_ext._data.varmisuse.labels import LENGTH, character_codes, subtokens

STORED_TYPES = (
    "Child",
    "NextToken",
    "LastUse",
    "LastWrite",
    "LastLexicalUse",
    "ComputedFrom",
    "GuardedByNegation",
    "GuardedBy",
    "FormalArgName",
    "ReturnsTo",
)
USES_SUBTOKEN = len(STORED_TYPES)
CANDIDATES = 5
MAX_NODES = 200_000


class Sample(NamedTuple):
    characters: np.ndarray  # uint8 [distinct labels, LENGTH]. The others are int32.
    labels: np.ndarray  # Each node's row of `characters`. Subtoken nodes come last.
    edges: np.ndarray  # [edges, 3]: source, target, type. Forward edges only.
    scored: np.ndarray  # The slot, the correct candidate, and up to four wrong ones.
    off_star: np.ndarray  # The nodes that the star leaves out.


def parse_sample(record: dict[str, Any]) -> Sample:
    graph = field(record, "ContextGraph", dict)
    labels = _labels(field(graph, "NodeLabels", dict))
    stored, listed = len(labels), field(graph, "Edges", dict)
    by_type = [_edges(listed.get(name, []), name, stored) for name in STORED_TYPES]
    slot = _node(record, "SlotDummyNode", stored)
    candidates = [_candidate(one, stored) for one in field(record, "SymbolCandidates", list)]
    right, wrong = ([c.node for c in candidates if c.is_correct == kind] for kind in (True, False))
    if len(right) != 1:
        raise BadRecord(f"one of the SymbolCandidates must have IsCorrect true, not {len(right)}")

    by_type.append(_add_subtoken_nodes(labels))
    types = np.repeat(np.arange(len(by_type)), list(map(len, by_type)))
    # The authors' star goes by the first five in the file, which may not be the five scored.
    names = {candidate.name for candidate in candidates[:CANDIDATES]}
    off_star = {candidate.node for candidate in candidates[:CANDIDATES]}
    off_star |= {node for node, label in enumerate(labels) if label in names}
    row_of = {label: row for row, label in enumerate(dict.fromkeys(labels))}
    return Sample(
        np.frombuffer(b"".join(map(character_codes, row_of)), np.uint8).reshape(-1, LENGTH),
        np.array([row_of[label] for label in labels], np.int32),
        np.column_stack([np.concatenate(by_type), types]).astype(np.int32),
        np.array([slot, *right, *wrong[: CANDIDATES - 1]], np.int32),
        np.array(sorted(off_star - {slot}), np.int32),
    )


class _Candidate(NamedTuple):
    node: int
    name: str
    is_correct: bool


def _candidate(record: Any, nodes: int) -> _Candidate:
    of_kind(record, dict, "each of the SymbolCandidates")
    node = _node(record, "SymbolDummyNode", nodes)
    return _Candidate(node, field(record, "SymbolName", str), field(record, "IsCorrect", bool))


def _node(record: dict[str, Any], name: str, nodes: int) -> int:
    node = field(record, name, int)
    if not 0 <= node < nodes:
        raise BadRecord(f"{name} is {brief(node)}, outside the nodes 0 to {nodes - 1}")
    return node


def _labels(by_id: dict[str, Any]) -> list[str]:
    if not 1 <= len(by_id) <= MAX_NODES:
        raise BadRecord(f"NodeLabels must have 1 to {MAX_NODES:,} nodes, not {len(by_id):,}")
    try:
        labels = [by_id[str(node)] for node in range(len(by_id))]
    except KeyError as error:
        raise BadRecord(f"NodeLabels must number its nodes from 0, but lacks {error}") from error
    if set(map(type, labels)) != {str}:
        for node, label in enumerate(labels):
            of_kind(label, str, f"the label of node {node}")
    return labels


def _edges(pairs: Any, name: str, nodes: int) -> np.ndarray:
    for pair in of_kind(pairs, list, f"the edges of type {name}"):
        if type(pair) is not list or list(map(type, pair)) != [int, int]:
            raise BadRecord(f"an edge of type {name} must be [source, target], not {brief(pair)}")
        if not (0 <= pair[0] < nodes and 0 <= pair[1] < nodes):
            raise BadRecord(f"the {name} edge {brief(pair)} names a node outside 0 to {nodes - 1}")
    return np.array(pairs, np.int32).reshape(-1, 2)


def _add_subtoken_nodes(labels: list[str]) -> np.ndarray:
    """Appends their labels, and returns the edges into them."""
    node_of: dict[str, int] = {}
    edges = [
        (node, node_of.setdefault(part, len(labels) + len(node_of)))
        for node, label in enumerate(labels)
        for part in subtokens(label)
    ]
    labels += node_of
    if len(labels) > MAX_NODES:
        raise BadRecord(f"with its subtokens, the graph has more than {MAX_NODES:,} nodes")
    return np.array(edges, np.int32).reshape(-1, 2)
