"""Follows a function's variables along its paths, with one use blanked."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

# What may have happened last on the way here: (type of edge, variable, node).
Facts = frozenset[tuple[str, str, ast.AST]]
_NOTHING: Facts = frozenset()
_MAX_REPEATED_LOOPS = 4  # Each level doubles the work.


def variable_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.arg):
        return node.arg
    return node.id if isinstance(node, ast.Name) else None


@dataclass
class _Exits:
    breaks: Facts = _NOTHING
    continues: Facts = _NOTHING


@dataclass
class Flow(ast.NodeVisitor):
    """The slot counts as no variable's use, so that no edge gives its variable away.

    `at_slot` has the edges that each variable would have had there.
    """

    variables: set[str]
    slot: ast.Name
    edges: set[tuple[str, ast.AST, ast.AST]] = field(default_factory=set)
    at_slot: Facts = _NOTHING
    _facts: Facts = _NOTHING
    _guards: Facts = _NOTHING
    _loops: list[_Exits] = field(default_factory=list)

    def visit_Name(self, node: ast.Name) -> None:
        if node is self.slot:
            self.at_slot |= self._facts | self._guards
        elif node.id in self.variables:
            self._access(node, node.id, is_write=not isinstance(node.ctx, ast.Load))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        for parameter in ast.walk(node.args):
            if isinstance(parameter, ast.arg):
                self._access(parameter, parameter.arg, is_write=True)
        self._each(node.body)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Assign(
        self, node: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr
    ) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value is not None:
            self._each([node.value, *targets])
            sources = [name for name in _names([node.value]) if name.id in self.variables]
            written = (name for name in _names(targets) if isinstance(name.ctx, ast.Store))
            self.edges |= {("ComputedFrom", name, source) for name in written for source in sources}

    visit_AugAssign = visit_AnnAssign = visit_NamedExpr = visit_Assign

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        self.visit(node.test)
        before, after = self._facts, _NOTHING
        for kind, branch in (("GuardedBy", node.body), ("GuardedByNegation", node.orelse)):
            self._facts = before
            self._guarded(kind, node.test, branch if isinstance(branch, list) else [branch])
            after |= self._facts
        self._facts = after

    visit_IfExp = visit_If

    def visit_While(self, node: ast.While) -> None:
        self._loop(
            [node.test], lambda: self._guarded("GuardedBy", node.test, node.body), node.orelse
        )

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self._loop([], lambda: self._each([node.target, *node.body]), node.orelse)

    visit_AsyncFor = visit_For

    def visit_ListComp(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> None:
        """Visits it as if it ran once, and its variables were the function's."""
        for clause in node.generators:
            self._each([clause.iter, clause.target, *clause.ifs])
        self._each([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt])

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Try(self, node: ast.Try) -> None:
        """A handler may follow any statement of the body."""
        raised = self._facts
        for statement in node.body:
            self.visit(statement)
            raised |= self._facts
        self._each(node.orelse)
        after = self._facts
        for handler in node.handlers:
            self._facts = raised
            self.visit(handler)
            after |= self._facts
        self._facts = after | raised if node.finalbody else after
        self._each(node.finalbody)

    def visit_Return(self, node: ast.Return | ast.Raise) -> None:
        self.generic_visit(node)
        self._facts = _NOTHING

    visit_Raise = visit_Return

    def visit_Break(self, node: ast.Break | ast.Continue) -> None:
        for exits in self._loops[-1:]:
            if isinstance(node, ast.Break):
                exits.breaks |= self._facts
            else:
                exits.continues |= self._facts
        self._facts = _NOTHING

    visit_Continue = visit_Break

    def _access(self, node: ast.AST, variable: str, is_write: bool) -> None:
        own = {fact for fact in self._facts | self._guards if fact[1] == variable}
        self.edges |= {(kind, node, earlier) for kind, _, earlier in own}
        kinds = ("LastUse", "LastWrite") if is_write else ("LastUse",)
        outdated = {fact for fact in own if fact[0] in kinds}
        self._facts = self._facts - outdated | {(kind, variable, node) for kind in kinds}

    def _each(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.visit(node)

    def _guarded(self, kind: str, test: ast.expr, body: Iterable[ast.AST]) -> None:
        outer = self._guards
        tested = (name.id for name in _names([test]) if name is not self.slot)
        self._guards |= {(kind, name, test) for name in tested}
        self._each(body)
        self._guards = outer

    def _loop(self, test: list[ast.expr], body: Callable[[], None], orelse: list[ast.stmt]) -> None:
        """A second pass meets what the first left behind."""
        self._loops.append(exits := _Exits())
        self._each(test)
        ended = self._facts
        for _ in range(2 if len(self._loops) <= _MAX_REPEATED_LOOPS else 1):
            body()
            self._facts |= exits.continues
            self._each(test)
            ended |= self._facts
        self._loops.pop()
        self._facts = ended
        self._each(orelse)
        self._facts |= exits.breaks


def _names(roots: Iterable[ast.AST]) -> list[ast.Name]:
    return [node for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)]
