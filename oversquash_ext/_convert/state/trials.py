"""Runs copies of a layer on three small graphs, to see which attributes hold on to a graph.

An attribute does if the layer derives it from the edges, and then keeps it when given other edges.
One that every call renews, as a penalty or a recurrent state is renewed, does not.
"""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from oversquash_ext._compat import modules, pyg
from oversquash_ext._compat.tensors import tree_leaves
from oversquash_ext._convert.arguments import EDGE_ARGUMENTS, Call, as_edge_index
from oversquash_ext._convert.copying import trial_copy
from oversquash_ext._convert.patch import runner_of
from oversquash_ext._convert.state.attributes import ABSENT, Attribute, is_users_code, owners

Contents = dict[Attribute, Any]
FIRST, SAME_SIZE, LARGER = GRAPHS = range(3)


class Memo(NamedTuple):
    """Attributes that hold on to a graph. The layer refills them if it finds `trigger` `blank`."""

    trigger: Attribute
    blank: Any
    members: tuple[Attribute, ...]


class Undecidable(Exception):
    """Says why a layer's memory of a graph cannot be told from the rest of its state."""


class Trials:
    """`call` gives the layer's other arguments, and one row for each of its per-edge ones."""

    def __init__(
        self, layer: nn.Module, call: Call, edges_name: str, nodes: int, suspects: list[Attribute]
    ) -> None:
        self.call, self.edges_name, self.suspects = call, edges_name, suspects
        self.device = call.arguments[edges_name].device
        loops = torch.arange(nodes, device=self.device).expand(2, -1)
        ring, hub = torch.stack([loops[0].roll(1), loops[0]]), torch.zeros_like(loops)
        hub[0] = nodes - 1
        extra = [ring], [hub], [ring, ring.flip(0), hub[:, :1]]
        self.graphs = [torch.cat([loops, *parts], 1) for parts in extra]
        self.graphs = [edges[:, edges[1].argsort(stable=True)] for edges in self.graphs]
        # Two graphs share one tensor, which exposes a memory that goes by the tensor's identity.
        self.reused_edges = self.graphs[FIRST].clone()
        self.error: Exception | None = None
        self.shared_objects = _uncopyable(layer)
        try:
            self.start = trial_copy(layer, self.shared_objects | _without_hooks(layer))
        except Exception as error:
            raise Undecidable(f"it cannot be copied for a trial ({error})") from error
        for suspect in suspects:  # One that lies on the class would be shared with the original.
            shared = getattr(type(suspect.owner(self.start)), suspect.name, None)
            if suspect.read(self.start) is ABSENT and isinstance(shared, (dict, list, set)):
                suspect.write(self.start, trial_copy(shared))
        for owner in self.start.modules():
            vars(owner).update({name: None for name in pyg.CACHE_ATTRIBUTES if name in vars(owner)})

    def memos(self) -> list[Memo]:
        """Raises `Undecidable` where emptying an attribute would lose other state."""
        warm = self._warmed_up()
        kept = self._contents(warm)
        later = [self._contents(self._after(warm, graph)) for graph in GRAPHS]
        renewed = [_differences(kept, own) | _differences(kept, later[SAME_SIZE]) for own in later]
        if not later[LARGER]:  # It failed, so go by the code: what that never reads is no memo.
            renewed[LARGER] |= set(kept) - set(self.suspects)

        def stale(fresh: list[Contents]) -> set[Attribute]:
            found = (_differences(fresh[FIRST], fresh[graph]) - renewed[graph] for graph in GRAPHS)
            return {one for part in found for one in part if not _is_weight(warm, one)}

        memos: list[Memo] = []
        for suspect in self.suspects:
            for blank in _blanks(suspect.read(self.start), suspect.read(warm)):
                fresh = self._on_each_graph(warm, {suspect: blank})
                is_per_edge = fresh[LARGER] and not later[LARGER] and suspect in renewed[SAME_SIZE]
                if is_per_edge and not memos:
                    self._check_not_per_edge(suspect, fresh)
                if found := stale(fresh):
                    refilled = (_differences(kept, fresh[own]) - renewed[own] for own in GRAPHS)
                    members = sorted({suspect}.union(found, *refilled))
                    _check_members(warm, suspect, members, found, renewed[SAME_SIZE])
                    memos.append(Memo(suspect, blank, tuple(members)))
                    break
        explained = {member for memo in memos for member in memo.members}
        if left := stale(self._on_each_graph(self.start, {})) - explained:
            raise Undecidable(f"it derives '{min(left)}' from its first graph, and never again")
        return memos

    def _check_not_per_edge(self, suspect: Attribute, fresh: list[Contents]) -> None:
        if suspect in _differences(fresh[FIRST], fresh[LARGER]):
            raise Undecidable(f"'{suspect}' passes from call to call, and fits only one graph")

    def _warmed_up(self) -> nn.Module:
        """Runs the layer once. What it holds now may not fit, so then some of that is emptied."""
        held = {suspect: suspect.read(self.start) for suspect in self.suspects}
        options = [{one: blank} for one, value in held.items() for blank in _blanks(value, value)]
        every = {one: blank for option in reversed(options) for one, blank in option.items()}
        error = None
        for blanks in ({}, *options, every):
            if (warm := self._after(self.start, FIRST, blanks)) is not None:
                return trial_copy(warm, self.shared_objects)
            error = error or self.error
        raise Undecidable(f"a trial on a small graph failed ({error!r})") from error

    def _on_each_graph(self, layer: nn.Module, blanks: Contents) -> list[Contents]:
        first = self._contents(self._after(layer, FIRST, blanks))
        others = (self._after(layer, graph, blanks) if first else None for graph in GRAPHS[1:])
        return [first, *map(self._contents, others)]

    def _after(
        self, layer: nn.Module, graph: int, blanks: Contents | None = None
    ) -> nn.Module | None:
        """Returns a copy of the layer after one call, or None if that raises."""
        layer, given = trial_copy((layer, self.call.arguments), self.shared_objects)
        edges = self.graphs[graph]
        given[self.edges_name] = (
            edges.clone() if graph == LARGER else self.reused_edges.copy_(edges)
        )
        for name in EDGE_ARGUMENTS:
            if isinstance(row := given.get(name), Tensor):
                given[name] = row.expand(edges.size(1), *row.shape[1:]).contiguous()
        cards = [self.device.index] if self.device.type == "cuda" else []
        try:
            for attribute, blank in (blanks or {}).items():
                attribute.write(layer, trial_copy(blank))
            with torch.random.fork_rng(devices=cards):  # So each trial draws the same numbers.
                self.call._replace(arguments=given).run(layer)
        except Exception as error:
            self.error = error
            return None
        return layer

    @staticmethod
    def _contents(layer: nn.Module | None) -> Contents:
        """Returns comparable values of all attributes. It is empty for a trial that failed."""
        return {
            Attribute(path, name): _digest(getattr(owner, name))
            for path, owner in (() if layer is None else owners(layer))
            for name in modules.attribute_names(owner)
            if name not in pyg.CACHE_ATTRIBUTES
        }


def kept_out_of_copies(
    layer: nn.Module, *, keeps_runners: bool = False, keeps_hooks: bool = False
) -> dict[int, Any]:
    """Returns the substitutes for a `trial_copy`, by default one without the user's hooks."""
    substitutes = _uncopyable(layer) | ({} if keeps_hooks else _without_hooks(layer))
    return {key: own for key, own in substitutes.items() if own is not None or not keeps_runners}


def _uncopyable(layer: nn.Module) -> dict[int, Any]:
    """Returns, by identity, the locks, files and the like that the copies must share."""
    found, substitutes = {}, _without_hooks(layer)
    for _, owner in owners(layer):
        held = [getattr(owner, name) for name in modules.attribute_names(owner)]
        for value in tree_leaves(held):
            if not (
                isinstance(value, (Tensor, dict, list, int, float, str))
                or is_users_code(type(value).__module__)
            ):
                try:
                    trial_copy(value, substitutes)
                except TypeError:
                    found[id(value)] = value
    return found


def _without_hooks(layer: nn.Module) -> dict[int, Any]:
    """Returns substitutes that keep the user's hooks, and our runners, out of a copy."""
    tables = [table for module in layer.modules() for table in modules.hook_tables(module)]
    tables += [table for module in layer.modules() for _, table in pyg.step_hook_tables(module)]
    substitutes: dict[int, Any] = {
        id(table): OrderedDict()
        for table in tables
        if not all(map(modules.makes_weights, table.values()))
    }
    runners = filter(None, map(runner_of, layer.modules()))
    return substitutes | dict.fromkeys(map(id, runners))


def _blanks(at_start: Any, filled: Any) -> Iterable[Any]:
    """Lists what an attribute may have held before the layer's first call."""
    guesses: list[Any] = [None, ABSENT]
    if isinstance(filled, bool):
        guesses = [not filled]
    elif isinstance(filled, (int, float)):
        guesses = [None, 0, -1, ABSENT]
    elif isinstance(filled, (dict, list, set)):
        (empty := trial_copy(filled)).clear()
        guesses = [empty, None]
    elif isinstance(filled, Tensor) and filled.layout == torch.strided:
        guesses += [filled.new_empty(0), torch.zeros_like(filled)]
    return guesses if _digest(at_start) == _digest(filled) else [at_start, *guesses]


def _check_members(
    layer: nn.Module,
    trigger: Attribute,
    members: list[Attribute],
    stale: set[Attribute],
    renewed: set[Attribute],
) -> None:
    remembered = f"it remembers '{min(stale)}' of one graph"
    if trigger in renewed:
        raise Undecidable(
            f"{remembered}, and refills that by '{trigger}', which other calls update"
        )
    for member in members:
        is_saved = member != trigger and modules.is_saved_buffer(member.owner(layer), member.name)
        if is_saved or _is_weight(layer, member):
            raise Undecidable(f"{remembered}, and sets '{member}' with it, which checkpoints hold")


def _is_weight(layer: nn.Module, attribute: Attribute) -> bool:
    return isinstance(getattr(attribute.owner(layer), attribute.name, None), nn.Parameter)


def _differences(before: Contents, after: Contents) -> set[Attribute]:
    return {name for name, value in after.items() if before.get(name, ABSENT) != value}


def _digest(value: Any, depth: int = 4) -> Any:
    if isinstance(value, Tensor):
        if nn.parameter.is_lazy(value):
            return "lazy"
        if value.layout != torch.strided:
            listed = value.to_sparse_coo().coalesce()
            return _digest([listed.indices(), listed.values()])
        data = value.detach().flatten().cpu().contiguous().view(torch.uint8).numpy()
        return value.shape, hashlib.blake2b(data.data).digest()
    if isinstance(value, (str, int, float, type(None))) or value is ABSENT:
        return repr(value)
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, (list, tuple, set, deque)):
        return [_digest(item, depth - 1) for item in value] if depth else len(value)
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return value.tobytes()
    # What the user's own objects hold is listed under their names.
    return type(value) if callable(value) else _digest(as_edge_index(value))
