"""A function's samples: its syntax tree and data flow, with one use of a variable blanked."""

import ast
import random
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from oversquash_ext._data.varmisuse.python.flow import Flow, variable_of
from oversquash_ext._data.varmisuse.samples import CANDIDATES, STORED_TYPES

Function = ast.FunctionDef | ast.AsyncFunctionDef
MAX_NODES = 300
# These bind names in ways that `Flow` does not follow.
_UNFOLLOWED = (Function, ast.ClassDef, ast.Lambda, ast.Global, ast.Nonlocal, ast.Match, ast.TryStar)


def samples_of(function: Function, chance: random.Random) -> Iterator[dict[str, Any]]:
    """One for each use that has a rival, in random order. Strips the function's annotations."""
    _strip(function)
    inner = [node for node in ast.walk(function) if not isinstance(node, ast.expr_context)][1:]
    if len(inner) > MAX_NODES or any(isinstance(node, _UNFOLLOWED) for node in inner):
        return
    variables = {node.arg for node in inner if isinstance(node, ast.arg)}
    variables |= {n.id for n in inner if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    uses = [node for node in inner if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    # There are no types to narrow the candidates, and these two would be given away by their dot.
    choices = variables - {"self", "cls"}
    slots = [use for use in uses if use.id in choices] if len(choices) > 1 else []
    for slot in chance.sample(slots, len(slots)):
        (flow := Flow(variables, slot)).visit(function)
        written = {name for kind, name, _ in flow.at_slot if kind == "LastWrite"} & choices
        if slot.id in written and len(written) > 1:
            rivals = sorted(written - {slot.id})
            chosen = [slot.id, *chance.sample(rivals, min(len(rivals), CANDIDATES - 1))]
            yield sample_at(function, flow, sorted(chosen))


def outline(function: Function) -> tuple[list[str], list[tuple[int, int]]]:
    """All that the samples show of a function. Strips its docstring and annotations."""
    _strip(function)
    tree = _Tree(function, None)
    return tree.labels, tree.edges["Child"]


def _strip(function: Function) -> None:
    if ast.get_docstring(function) is not None:
        del function.body[0]
    function.decorator_list, function.returns = [], None
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None


def sample_at(function: Function, flow: Flow, candidates: list[str]) -> dict[str, Any]:
    tree = _Tree(function, flow.slot)
    edges, number = tree.edges, tree.number
    for kind, source, target in flow.edges:
        edges[kind].append((number[source], number[target]))
    dummy = {name: tree.add(name) for name in candidates}
    for kind, name, target in flow.at_slot:
        if name in dummy:
            edges[kind].append((dummy[name], number[target]))
    last: dict[str, int] = {}
    for node in number:
        if node is flow.slot:
            edges["LastLexicalUse"] += [(dummy[name], last[name]) for name in dummy if name in last]
        elif (variable := variable_of(node)) in flow.variables:
            if variable in last:
                edges["LastLexicalUse"].append((number[node], last[variable]))
            last[variable] = number[node]
    return {
        "ContextGraph": {
            "Edges": {kind: sorted(own) for kind, own in edges.items() if own},
            "NodeLabels": {str(node): label for node, label in enumerate(tree.labels)},
        },
        "SlotDummyNode": number[flow.slot],
        "SymbolCandidates": [
            {"SymbolDummyNode": node, "SymbolName": name, "IsCorrect": name == flow.slot.id}
            for name, node in dummy.items()
        ],
    }


class _Tree:
    """A syntax tree. Inner nodes are labelled by their kind, and the leaves are the tokens."""

    def __init__(self, function: Function, slot: ast.Name | None) -> None:
        self.labels: list[str] = []
        self.number: dict[ast.AST, int] = {}
        self.edges: dict[str, list[tuple[int, int]]] = {kind: [] for kind in STORED_TYPES}
        self._slot, self._leaves = slot, list[int]()
        self._visit(function)
        self.edges["NextToken"] += pairwise(self._leaves)

    def add(self, label: str) -> int:
        self.labels.append(label)
        return len(self.labels) - 1

    def _visit(self, node: ast.AST | str) -> int:
        token = "<SLOT>" if node is self._slot else _token(node)
        own = self.add(type(node).__name__ if token is None else token)
        children = [] if token is not None else list(map(self._visit, _parts(node)))
        if isinstance(node, ast.AST):
            self.number[node] = own
        if not children:
            self._leaves.append(own)
        self.edges["Child"] += [(own, child) for child in children]
        if isinstance(node, ast.Return):
            self.edges["ReturnsTo"].append((own, self._leaves[0]))  # The function's name.
        if isinstance(node, ast.keyword) and node.arg is not None:
            self.edges["FormalArgName"].append((children[1], children[0]))
        return own


def _token(node: ast.AST | str) -> str | None:
    if isinstance(node, ast.Constant):
        is_huge = isinstance(node.value, int) and node.value.bit_length() > 64
        return (hex(node.value) if is_huge else repr(node.value))[:30]  # type: ignore[arg-type]
    return node if isinstance(node, str) else variable_of(node)


def _parts(node: Any) -> Iterator[ast.AST | str]:
    for _, value in ast.iter_fields(node):
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, ast.AST | str) and not isinstance(part, ast.expr_context):
                yield part
