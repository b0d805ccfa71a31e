"""Runs the attention of PyG's `GPSConv` without padding. Its local layer is a layer of its own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.modules import has_pre_hooks, is_observed
from oversquash_ext._compat.tracing import is_jit_tracing
from oversquash_ext._convert.arguments import Call
from oversquash_ext._convert.call import (
    JIT_TRACED,
    NOT_FLOATS,
    OTHER_ARGUMENTS,
    Bound,
    LayerRunner,
    is_features,
)
from oversquash_ext._convert.context import ModelContext
from oversquash_ext._convert.lazy_call import run_on_real_edges
from oversquash_ext._convert.patch import has_own_forward, unchanged_type
from oversquash_ext._convert.plans import CallSpec, Plan, Route, Unsupported
from oversquash_ext._layers.gps import gps
from oversquash_ext._layers.row_maps import qualified_name
from oversquash_ext.graph import Complete

_PLAN = Plan(
    gps,
    "attention within each graph, without padding",
    "n² d time, n d memory",
    arguments=("edge_index", "batch", "for_conv"),
)


def is_gps_conv(module: torch.nn.Module) -> bool:
    return qualified_name(unchanged_type(module)) == "torch_geometric.nn.conv.gps_conv.GPSConv"


def unsupported_reason(block: Any) -> Unsupported | None:
    """Says why the block must keep its own attention, if it must."""
    attn = block.attn
    if has_own_forward(block) and type(block) is unchanged_type(block):
        return Unsupported("its forward was replaced")
    if type(attn) is not torch.nn.MultiheadAttention:
        return Unsupported(f"its attention is a {type(attn).__name__}")
    if attn.bias_k is not None or attn.add_zero_attn or attn.in_proj_weight is None:
        return Unsupported("its attention has add_bias_kv, add_zero_attn, kdim or vdim")
    if is_observed(attn) or has_pre_hooks(attn) or not attn.batch_first:
        return Unsupported("its attention has a hook, or was changed")
    return None


class AcceleratedGPS(LayerRunner):
    title = "Accelerated"

    def __init__(self, block: torch.nn.Module, context: ModelContext) -> None:
        super().__init__(block)
        self.context = context

    def static_plans(self, layer: Any) -> list[Plan | Unsupported]:
        return [unsupported_reason(layer) or _PLAN] * 2

    def bind(self, layer: Any, call: Call, graph: None) -> Bound:
        given = call.arguments
        x, batch = given.get("x"), given.get("batch")
        inputs = {
            "edge_index": given.get("edge_index"),
            "batch": batch.batch
            if isinstance(batch, Complete) and layer.norm_with_batch
            else batch,
            "for_conv": {name: given[name] for name in given if name not in self.signature.names},
        }
        return Bound(call, CallSpec(pairs=True), x, inputs, batch)

    def plan(self, layer: Any, bound: Bound) -> Plan | Unsupported:
        if not (is_features(bound.x) and bound.x.dim() == 2):
            return NOT_FLOATS
        if "edge_index" not in bound.call.arguments or bound.call.positional > 3:
            return OTHER_ARGUMENTS
        if is_jit_tracing():
            return JIT_TRACED
        return unsupported_reason(layer) or _PLAN

    def graph(self, layer: Any, bound: Bound, plan: Plan) -> Any:
        """Returns a function, which `gps` calls once the local layer has begun its own check."""
        graphs, x = self.context.graphs(), bound.x
        graphs.start_pairs(bound.source)
        return partial(graphs.pairs, x.size(0), x.device, bound.source, self_pairs=True)

    def run_own_forward(self, layer: Any, bound: Bound, why: Unsupported) -> tuple[Tensor, Route]:
        return run_on_real_edges(Call.run, bound.call, layer), why
