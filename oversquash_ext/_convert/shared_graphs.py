"""Builds each graph once for a forward pass, and never keeps one beyond it.

On a GPU the host waits once in a pass. It does so for the first graph's check, so that a bad index
never reaches the model's own code. A model that builds several graphs reads all their checks at the
end of its pass instead, once it is known to.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from oversquash_ext._convert.arguments import Call, Signature
from oversquash_ext._convert.given_graphs import GivenGraphs
from oversquash_ext._convert.scope import Scope, scopes_of
from oversquash_ext._layers.layer import GraphLayer, complete_graph
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._csr import MeasuredSegments, can_check_later
from oversquash_ext.graph._sorting import Limit, RangeCheck, SegmentSort
from oversquash_ext.graph._value import stream_key

Built = TypeVar("Built")


class _Seen(NamedTuple):
    """Recognises a tensor again, unless it was changed in place."""

    tensor: Tensor | None
    mark: Tensor | int | None

    @staticmethod
    def of(tensor: Tensor | None) -> "_Seen":
        if tensor is None or not tensor.is_inference():
            return _Seen(tensor, None if tensor is None else tensor._version)
        # A tensor made under inference_mode does not count its changes. To compare it with a copy
        # would make the host wait for a GPU, which sorts it again sooner.
        return _Seen(tensor, tensor.clone() if tensor.is_cpu else None)

    def matches(self, tensor: Tensor | None) -> bool:
        if tensor is None or tensor is not self.tensor:
            return tensor is self.tensor
        if isinstance(self.mark, Tensor):
            return torch.equal(self.mark, tensor)
        return self.mark is not None and self.mark == tensor._version

    def can_match(self) -> bool:
        return self.tensor is None or self.mark is not None


class _Pass:
    """One running forward pass."""

    def __init__(self) -> None:
        self.built: list[tuple[list[_Seen], object, Any]] = []
        self.checks: list[RangeCheck] = []
        self.has_checked = False
        self.given = GivenGraphs()

    def once(self, tensors: list[Tensor | None], how: object, build: Callable[[], Built]) -> Built:
        for seen, own_how, built in self.built:
            if own_how == how and all(map(_Seen.matches, seen, tensors)):
                return built
        built, seen = build(), list(map(_Seen.of, tensors))
        if all(map(_Seen.can_match, seen)):
            self.built.append((seen, how, built))
        return built

    def finish_checks(self) -> None:
        while self.checks:
            self.checks.pop(0).finish()


class SharedGraphs(Scope):
    """`accelerate` and `fully_adjacent` share one on a model."""

    def __init__(self) -> None:
        super().__init__()
        self.is_accelerated = self.builds_several = False
        # The model's positional parameters, if its layers need a tensor for an `edge_index`.
        self.unpacks: list[str] | None = None

    @staticmethod
    def of(model: torch.nn.Module) -> "SharedGraphs":
        for scope in scopes_of(model, nested=False):
            if isinstance(scope, SharedGraphs):
                return scope
        (scope := SharedGraphs()).attach(model)
        return scope

    def enter(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.local.call = running = _Pass()
        return None if self.unpacks is None else running.given.unpack(self.unpacks, args, kwargs)

    def leave(self, model: torch.nn.Module, args: Any, output: Any) -> None:
        running = self.current()
        super().leave(model, args, output)
        if running is not None:
            running.given.put_back()
            for *_, built in running.built:
                if isinstance(built, Adjacency):
                    built._derived = None  # It may refer back to the graph, which delays freeing.
            running.finish_checks()

    def _eager_pass(self) -> _Pass | None:
        # The compiler cannot see in-place changes here, but it merges repeated builds itself.
        return None if torch.compiler.is_compiling() else self.current()

    def given_graph(self, edges: Any) -> Adjacency | None:
        """The graph that the model's caller built, if `edges` is or stands for one."""
        if isinstance(edges, Adjacency):
            return edges
        running = self.current()
        return None if running is None else running.given.graph_of(edges)

    def adjacency(
        self,
        edges: Tensor | Adjacency,
        edge_type: Tensor | None,
        sizes: tuple[int, int],
        reverse: bool,
    ) -> Adjacency:
        running, given = self._eager_pass(), self.given_graph(edges)
        if given is not None and given is not edges:
            built_for = given.num_sources, given.num_targets
            if (built_for[::-1] if reverse else built_for) != sizes:  # The model added nodes.
                edge_type, given = given.edge_type if edge_type is None else edge_type, None

        def build() -> Adjacency:
            if given is not None:
                graph = given._for_one_pass(edge_type, reverse)
            else:
                assert isinstance(edges, Tensor)
                listed = edges.flip(0) if reverse else edges
                if running is None:
                    return Adjacency(listed, sizes, edge_type=edge_type)
                graph, check = Adjacency._checked_later(listed, sizes, edge_type)
                if check is not None:
                    self._schedule(running, check, is_sorted_again=edges.is_inference())
            graph._derived = {}
            return graph

        if running is None:
            return build()
        how = given, sizes, reverse, stream_key(edges.device)
        return running.once([None if given else edges, edge_type], how, build)  # type: ignore[list-item]

    def _schedule(self, running: _Pass, check: RangeCheck, is_sorted_again: bool) -> None:
        if running.has_checked and not is_sorted_again:
            self.builds_several = True
        running.has_checked = True
        running.checks.append(check)
        if not (self.builds_several or is_sorted_again):
            running.finish_checks()

    def start_pairs(self, batch: Any) -> None:
        """Starts to check `batch` on a GPU, so that the result is there when a layer needs it."""
        is_batch = type(batch) is Tensor and batch.is_cuda and batch.layout == torch.strided
        if is_batch and batch.dim() == 1 and batch.dtype in (torch.int32, torch.int64):
            running = self._eager_pass()
            if running is not None and can_check_later(batch) and not batch.is_inference():
                self._sort_of(running, batch)

    def pairs(self, x: Tensor, batch: Tensor | Complete | None, self_pairs: bool) -> Complete:
        """All pairs among the rows of `x`, which are one graph if there is no `batch`."""
        running = self._eager_pass()
        if running is None or not isinstance(batch, Tensor):
            return complete_graph(x, batch, self_pairs)

        def build() -> Complete:
            Complete._check_batch(batch)
            if not can_check_later(batch):
                return Complete(batch, self_pairs=self_pairs)
            return Complete._of(
                MeasuredSegments.of(self._sort_of(running, batch).finish()), self_pairs
            )

        return running.once([batch], ("pairs", self_pairs, stream_key(batch.device)), build)

    @staticmethod
    def _sort_of(running: _Pass, batch: Tensor) -> SegmentSort:
        limit, how = Limit("batch", None, "num_graphs"), ("sort", stream_key(batch.device))
        return running.once([batch], how, lambda: SegmentSort(batch, limit, measures=True))

    def as_tensors(self, layer: Any, signature: Signature, call: Call) -> dict[str, Any]:
        """What to change in a call with a built graph, for a layer that runs its own code."""
        if (running := self._eager_pass()) is not None:
            running.finish_checks()  # That code would trust an index that has not been read yet.
        name = signature.edges or "edge_index"
        graph = self.given_graph(call.arguments.get(name))
        if graph is None:
            return {}
        changes: dict[str, Any] = {}
        if graph is call.arguments[name]:
            if isinstance(layer, GraphLayer):
                return {}
            changes[name] = graph.edge_index
        takes_types = "edge_type" in signature.names and call.arguments.get("edge_type") is None
        if takes_types and graph._types is not None:
            changes["edge_type"] = graph.edge_type
        return changes


class UnpackGraph:
    """The pre-hook of a layer that `accelerate` leaves alone, by which it takes an `Adjacency`."""

    def __init__(self, layer: torch.nn.Module, scope: SharedGraphs) -> None:
        self.signature, self.scope = Signature(layer), scope

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.signature.bind(args, kwargs)
        changes = self.scope.as_tensors(layer, self.signature, call)
        return call.changed(changes) if changes else None
