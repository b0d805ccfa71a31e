"""Runs a layer that takes an adjacency matrix on the matrix of all pairs."""

import math
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import may_break_graph
from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.arguments import Call, LayerSignature
from oversquash_ext._convert.bytecode import names_used
from oversquash_ext._convert.call import Bound
from oversquash_ext._convert.lazy_call import TRACED, also, can_be_lazy, route_of, run_lazily
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.padded.arguments import MatrixArguments
from oversquash_ext._convert.padded.memory import MatrixMemory
from oversquash_ext._convert.padded.padding import on_first
from oversquash_ext._convert.padded.recognise import attends, only_rank
from oversquash_ext._convert.padded.rules import WatchingDiagonals
from oversquash_ext._convert.pair_arguments import Pairs
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.plans import Plan, Route, Unsupported
from oversquash_ext._convert.state.memory import Forward
from oversquash_ext._layers.layer import keep_in_backward
from oversquash_ext.graph import Complete
from oversquash_ext.graph._checks import holds_for_certain

_ON_LAZY_MATRIX = "its own code, on a lazy matrix"
_EXPECTED = Plan(None, _ON_LAZY_MATRIX, "known after a call", _ON_LAZY_MATRIX)


def takes_matrix(layer: torch.nn.Module) -> bool:
    return LayerSignature(layer).takes_matrix


class OnMatrix(FullyAdjacentForward):
    """With `Pairs.padding`, the call's `x` is padded. Without, it holds the real nodes' rows."""

    is_dense = True
    memory: MatrixMemory

    def __init__(
        self,
        layer: torch.nn.Module,
        values: PairValues,
        label: str,
        *,
        self_pairs: bool,
        keep_edges: bool = False,
    ) -> None:
        super().__init__(layer, values, label, self_pairs=self_pairs, keep_edges=keep_edges)
        if values.edge_attr is not None or values.edge_type is not None:
            raise ValueError(
                f"{type(layer).__name__} takes a matrix, which holds only edge_weight."
            )
        self.matrix = self.signature.edges or ""
        self.is_users = not adapter_of(layer).is_dense
        self.rank = only_rank(layer) if self.is_users else 3
        self.dense = MatrixArguments(
            self.signature,
            values,
            label,
            is_users=self.is_users,
            rank=self.rank,
            keep_edges=keep_edges,
        )
        self.attends_by_mask = self.signature.mask is not None and attends(layer)
        self.makes_diagonals = not WatchingDiagonals.NAMES.isdisjoint(names_used(layer))
        self.memory = MatrixMemory(layer, label)

    def static_plans(self, layer: Any) -> list[Plan | Unsupported]:
        return [own if isinstance(own, Plan) else _EXPECTED for own in super().static_plans(layer)]

    def warn_if_explicit(self, plan: Plan | Unsupported) -> None:
        if isinstance(plan, Unsupported) and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"{self.label} lists every pair in a real matrix, which takes quadratic memory, "
                f"up to max_pairs={self.values.max_pairs:,}: {plan.reason}.",
                stacklevel=3,
            )

    def bind(self, layer: Any, call: Call, graph: Pairs) -> Bound:
        if not isinstance(graph.graph, Complete):
            raise ValueError(
                f"{self.label} takes a dense matrix, and no list of edges. Call it in a model, and "
                "use fully_adjacent(model, keep_edges=True)."
            )
        if graph.padding is None and self.attends_by_mask and graph.graph.num_graphs > 1:
            raise ValueError(
                f"{self.label} attends to all that its mask allows, which would mix the graphs of "
                "a batch. Hand it padded [B, N, d] input, with mask=."
            )
        if graph.padding is None or self.is_users:
            return super().bind(layer, call, graph)
        rows = graph.padding.pack(call.arguments["x"].expand(*graph.padding.shape, -1))
        return super().bind(layer, call.changed({"x": rows}), graph)._replace(call=call)

    def plan(self, layer: Any, bound: Bound) -> Plan | Unsupported:
        spec = bound.spec._replace(edges=self.keep_edges)
        return super().plan(layer, bound._replace(spec=spec))

    def finish(self, layer: Any, bound: Bound, plan: Plan, out: Tensor) -> Tensor:
        padding, given = bound.source.padding, bound.call.arguments
        if padding is not None:
            out = padding.unpack(out)
            out = out if plan.then is None else padding.zeroed(getattr(layer, plan.then)(out))
        elif plan.then is not None:  # That network is written for three dimensions.
            out = getattr(layer, plan.then)(out.unsqueeze(0)).squeeze(0)
        if padding is not None and given.get("mask") is not None:
            # Under autocast, PyG's product with the mask brings back the input's precision.
            out = out.to(torch.promote_types(out.dtype, bound.x.dtype))
        return super().finish(layer, bound, plan._replace(then=None), out)

    def run_own_forward(self, layer: Any, bound: Bound, why: Unsupported) -> tuple[Any, Route]:
        if self._prefers_graph_break(bound):
            return torch.compiler.disable(self.run_own_forward)(layer, bound, why)
        adj, padding = bound.call.arguments.get(self.matrix), bound.source.padding
        if adj is not None and not torch.compiler.is_compiling():
            self.memory.layout = adj.layout
        call, scope = self.with_pairs(layer, bound, can_be_lazy())
        out, route = self.run_listed(layer, call, scope, bound.source, why, Call.run)
        if padding is not None and not self.is_users:
            out = padding.zeroed(out.reshape(*padding.shape, out.size(-1)))
        if isinstance(adj, Tensor):
            out = on_first(partial(keep_in_backward, unused=[adj]), out)
        return out, route

    def _prefers_graph_break(self, bound: Bound) -> bool:
        if not torch.compiler.is_dynamo_compiling() or not may_break_graph():
            return False
        return not holds_for_certain(
            math.prod(self.dense.shape(bound.source)) <= self.values.max_pairs
        )

    def with_pairs(self, layer: Any, bound: Bound, is_lazy: bool) -> tuple[Call, Scope | None]:
        return self.dense.with_pairs(bound, is_lazy)

    def run_listed(
        self,
        layer: Any,
        call: Call,
        scope: Scope | None,
        pairs: Pairs,
        why: Unsupported,
        forward: Forward,
    ) -> tuple[Any, Route]:
        run = forward if scope is None else partial(self._run_lazily, scope, forward)
        out = self.memory.run(layer, call, self.matrix, call.arguments[self.matrix].size(-1), run)
        route = also(why, TRACED) if scope is None else route_of(scope, why)
        if scope is not None:
            self.warn_if_explicit(route)
        if pairs.padding is None and self.rank == 3:
            out = on_first(partial(torch.squeeze, dim=0), out)
        return out, route

    def _run_lazily(self, scope: Scope, forward: Forward, call: Call, layer: Any) -> Any:
        with WatchingDiagonals(scope) if self.makes_diagonals else nullcontext():
            return run_lazily(scope, forward, call, layer)
