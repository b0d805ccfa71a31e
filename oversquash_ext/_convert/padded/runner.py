"""Runs a layer that takes an adjacency matrix on the matrix of all pairs."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.arguments import Call
from oversquash_ext._convert.call import Bound
from oversquash_ext._convert.lazy_call import can_be_lazy
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.padded.padding import Padding
from oversquash_ext._convert.pair_arguments import Pairs
from oversquash_ext._convert.plans import Plan, Route, Unsupported
from oversquash_ext._convert.state.memory import Forward
from oversquash_ext._layers.layer import keep_in_backward
from oversquash_ext.graph._checks import check_dense


def takes_matrix(layer: torch.nn.Module) -> bool:
    return adapter_of(layer).is_dense


def padded_features(x: Any, adj: Any) -> Tensor:
    check_dense(x, "x")
    if x.dim() not in (2, 3):
        raise ValueError(f"x must have shape [N, d] or [B, N, d], not {list(x.shape)}")
    graphs = adj.size(0) if adj is not None and adj.dim() == 3 else 1
    return x if x.dim() == 3 else x.expand(graphs, -1, -1)


class OnMatrix(FullyAdjacentForward):
    """With `Pairs.padding`, the call's `x` is padded. Without, it holds the real nodes' rows."""

    is_dense = True

    def bind(self, layer: Any, call: Call, graph: Pairs) -> Bound:
        if graph.padding is None:
            return super().bind(layer, call, graph)
        x = padded_features(call.arguments.get("x"), call.arguments.get("adj"))
        bound = super().bind(layer, call.changed({"x": graph.padding.pack(x)}), graph)
        return bound._replace(call=call)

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

    def with_pairs(self, layer: Any, bound: Bound, is_lazy: bool) -> tuple[Call, Scope | None]:
        x, pairs = bound.x, bound.source
        padding = pairs.padding or Padding(x.unsqueeze(0), None)

        def matrix() -> Tensor:
            return padding.matrix(pairs.complete, self.values.max_pairs, self.label).to(x.dtype)

        shape = padding.graphs, padding.length, padding.length
        scope = Scope({}, x.device, self.label, self.values.max_pairs) if is_lazy else None
        adj = (
            matrix()
            if scope is None
            else LazyTensor.of(scope, Storage(matrix), None, shape, x.dtype)
        )
        x = x if pairs.padding is None else padding.unpack(x)
        return bound.call.changed({"x": x, "adj": adj}), scope

    def run_own_forward(self, layer: Any, bound: Bound, why: Unsupported) -> tuple[Any, Route]:
        call, scope = self.with_pairs(layer, bound, can_be_lazy())
        out, route = self.run_listed(layer, call, scope, bound.source, why, Call.run)
        if bound.source.padding is not None:
            out = bound.source.padding.zeroed(out)
        adj = bound.call.arguments.get("adj")
        if isinstance(adj, Tensor) and adj.requires_grad:
            out = keep_in_backward(out, [adj])
        return out, route

    def run_listed(
        self,
        layer: Any,
        call: Call,
        scope: Scope | None,
        pairs: Pairs,
        why: Unsupported,
        forward: Forward,
    ) -> tuple[Any, Route]:
        if self.values.is_mean:
            raise ValueError(
                f"{self.label} cannot weigh its pairs by edge_weight='mean': {why.reason}."
            )
        out = forward(call, layer)
        self.warn_if_explicit(why)
        return out.squeeze(0) if pairs.padding is None else out, why
