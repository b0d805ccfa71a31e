"""Hides what a layer remembers of any graph while it runs on the pairs."""

import operator
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from oversquash_ext._compat.pyg import CACHE_ATTRIBUTES
from oversquash_ext._compat.tracing import is_traced, object_at, runs_while_tracing
from oversquash_ext._convert.arguments import EDGE_ARGUMENTS, Call
from oversquash_ext._convert.lazy_edges.tensor import is_unread
from oversquash_ext._convert.state.attributes import Attribute, owners, preserved
from oversquash_ext._convert.state.suspects import find_suspects
from oversquash_ext._convert.state.trials import Memo, Trials, Undecidable

Forward = Callable[[Call, nn.Module], Any]

# Or one thread would find what the layer has just made of another's graph.
_HIDING = threading.RLock()


class GraphMemory:
    """What one layer remembers of a graph. `label` names the layer in messages."""

    def __init__(self, layer: nn.Module, label: str) -> None:
        self.label = label
        self.suspects = find_suspects(layer)
        caches = [
            Attribute(path, name)
            for path, owner in owners(layer)
            for name in CACHE_ATTRIBUTES
            if name in vars(owner)
        ]
        self.memos = [Memo(cache, None, (cache,)) for cache in caches]
        self.settings_tried: set[tuple[bool, ...]] = set()

    def run(
        self, layer: nn.Module, call: Call, edges_name: str, nodes: int, forward: Forward
    ) -> Any:
        """Runs `forward` with the memory emptied, and then puts back what it held."""
        if self.suspects and _needs_trials(id(self), id(layer)):
            self._learn(layer, call, edges_name, nodes)
        return self.run_emptied(layer, call, forward)

    def run_emptied(self, layer: nn.Module, call: Call, forward: Forward) -> Any:
        """Like `run`, for the memory that is known so far."""
        if not self.memos:
            return forward(call, layer)
        if torch.compiler.is_compiling():
            return self._run_hidden(layer, call, forward)
        with _HIDING:
            return self._run_hidden(layer, call, forward)

    def _run_hidden(self, layer: nn.Module, call: Call, forward: Forward) -> Any:
        held = [(member, member.read(layer)) for memo in self.memos for member in memo.members]
        try:
            for member, value in held:
                member.write(layer, _own_copy(value))
            for memo in self.memos:
                memo.trigger.write(layer, _own_copy(memo.blank))
            return forward(call, layer)
        finally:
            for member, value in held:
                member.write(layer, value)

    def _learn(self, layer: nn.Module, call: Call, edges_name: str, nodes: int) -> None:
        if torch.compiler.is_dynamo_compiling():  # It has shapes, but no values.
            names = [name for name, value in call.arguments.items() if name != edges_name]
            given = [_described(name, call.arguments[name]) for name in names]
            device = call.arguments[edges_name].device
            order = tuple(call.arguments)
            nodes = operator.index(nodes)
            _learn_from_shapes(
                id(self), id(layer), order, call.positional, edges_name, nodes, device, *given
            )
        elif is_traced():
            raise ValueError(
                f"{self.label} keeps '{self.suspects[0]}' from call to call. To tell whether that "
                "belongs to one graph, call the model once before torch.func or torch.export does."
            )
        else:
            rows = {name: _first_row(call.arguments.get(name)) for name in EDGE_ARGUMENTS}
            rows[edges_name] = torch.empty(2, 0, device=call.arguments[edges_name].device)
            changes = {name: row for name, row in rows.items() if row is not None}
            for name in () if call.packing is None else call.packing.held:
                if name not in changes:  # Such as a field that must not be read on the pairs.
                    changes[name] = getattr(call.arguments[call.packing.holder], name)  # type: ignore[union-attr]
            self.run_trials(layer, call.changed(changes), edges_name, nodes)

    def run_trials(self, layer: nn.Module, call: Call, edges_name: str, nodes: int) -> None:
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                warnings.catch_warnings(action="ignore"),
                preserved(layer),
            ):
                memos = (
                    Trials(layer, call, edges_name, nodes, self.suspects).memos() if nodes else []
                )
        except Undecidable as error:
            raise ValueError(
                f"{self.label} keeps state, and what it remembers of one graph cannot be told from "
                f"the rest: {error}. Have it compute what depends on the edges in every call."
            ) from error.__cause__
        known = [memo.trigger for memo in self.memos]
        self.memos += [memo for memo in memos if memo.trigger not in known]
        if nodes > 1:  # Or the trials' graphs were too much alike.
            self.settings_tried.add(_settings(layer))


def _settings(layer: nn.Module) -> tuple[bool, ...]:
    """Returns the mode and the switches, such as `cached`, on which remembering may depend."""
    return tuple(
        own for part in layer.modules() for own in vars(part).values() if type(own) is bool
    )


@runs_while_tracing
def _needs_trials(memory: int, layer: int) -> bool:
    return _settings(object_at(layer)) not in object_at(memory).settings_tried


@runs_while_tracing
def _learn_from_shapes(
    memory: int,
    layer: int,
    order: tuple[str, ...],
    positional: int,
    edges_name: str,
    nodes: int,
    device: torch.device,
    *described: tuple[Any, ...],
) -> bool:
    random, given = torch.Generator().manual_seed(0), {edges_name: torch.empty(2, 0, device=device)}

    def made(dtype: Any, value: Any) -> Any:
        if dtype == "tuple":
            return tuple(made(*own[1:]) for own in value)
        return value if dtype is None else torch.rand(value, generator=random).to(device, dtype)

    given |= {name: made(dtype, value) for name, dtype, value in described}
    call = Call({name: given[name] for name in order}, positional)
    object_at(memory).run_trials(object_at(layer), call, edges_name, nodes)
    return True


def _described(name: str, value: Any) -> tuple[Any, ...]:
    if type(value) is tuple:
        return name, "tuple", tuple([_described(name, own) for own in value])
    if not isinstance(value, Tensor):
        return name, None, value
    shape = (1, *value.shape[1:]) if name in EDGE_ARGUMENTS else value.shape
    return name, value.dtype, tuple([operator.index(size) for size in shape])


def _first_row(value: Any) -> Tensor | None:
    """Returns a row for every edge of a trial, without listing the pairs for it."""
    if not isinstance(value, Tensor):
        return None
    if is_unread(value) or value.size(0) == 0:
        ones = torch.ones(1, *value.shape[1:], dtype=value.dtype, device=value.device)
        return ones if value.is_floating_point() else 0 * ones
    return value[:1].detach().clone()


def _own_copy(value: Any) -> Any:
    """Copies what a call could change in place."""
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, (dict, list, set)) else value
