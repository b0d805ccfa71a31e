"""Runs the attention of PyG's `GPSConv` without padding. Its local layer is a layer of its own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.arguments import Signature, unchanged_type
from oversquash_ext._convert.patch import has_own_forward
from oversquash_ext._convert.shared_graphs import SharedGraphs
from oversquash_ext._layers.gps import gps
from oversquash_ext._layers.layer import qualified_name
from oversquash_ext.graph import Complete

METHOD = "attention within each graph, without padding; cost n² d time, n d memory"


def is_gps_conv(module: torch.nn.Module) -> bool:
    return qualified_name(unchanged_type(module)) == "torch_geometric.nn.conv.gps_conv.GPSConv"


def obstacle(block: Any) -> str | None:
    """Why the block must keep its own attention."""
    attn = block.attn
    if has_own_forward(block):
        return "its forward was replaced"
    if type(attn) is not torch.nn.MultiheadAttention:
        return f"its attention is a {type(attn).__name__}"
    if attn.bias_k is not None or attn.add_zero_attn or attn.in_proj_weight is None:
        return "its attention has add_bias_kv, add_zero_attn, kdim or vdim"
    hooks = (attn._forward_hooks, attn._forward_pre_hooks, attn._backward_hooks)
    if any(hooks) or attn._backward_pre_hooks or has_own_forward(attn) or not attn.batch_first:
        return "its attention has a hook, or was changed"
    return None


class AcceleratedGPS:
    title = "Accelerated"

    def __init__(self, block: torch.nn.Module, scope: SharedGraphs) -> None:
        self.signature = Signature(block)
        self.scope = scope

    def run(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.signature.bind(args, kwargs)
        given = call.arguments
        x, batch = given.get("x"), given.get("batch")
        is_usual = "edge_index" in given and len(args) <= 3 and obstacle(block) is None
        if not (is_usual and isinstance(x, Tensor) and x.dim() == 2):
            return call.run(block, {})
        for_conv = {name: given[name] for name in given if name not in self.signature.names}
        self.scope.start_pairs(batch)
        pairs = partial(self.scope.pairs, x, batch, self_pairs=True)
        for_norms = batch.batch if isinstance(batch, Complete) and block.norm_with_batch else batch
        return gps(block, x, given["edge_index"], pairs, for_norms, for_conv)
