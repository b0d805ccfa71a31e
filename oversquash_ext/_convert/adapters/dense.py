"""PyG's layers for a dense adjacency matrix. Their fast forms see only the real nodes' rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.adapters.attention import gat_method
from oversquash_ext._convert.adapters.common import POOL
from oversquash_ext._convert.plans import Adapter, CallSpec, Plan, Unsupported
from oversquash_ext._layers.gat import gat
from oversquash_ext._layers.neighbours import aggregate_then
from oversquash_ext._layers.normalised import normalised_hop, uniform_propagate
from oversquash_ext._layers.row_maps import commutes_with_sums
from oversquash_ext.graph import Complete
from oversquash_ext.ops import aggregate


def _gcn(layer: Any, spec: CallSpec) -> Plan:
    doubles_loops = spec.add_loop and layer.improved
    run = partial(_gcn_formula, adds_loops=spec.add_loop, doubles_loops=doubles_loops)
    is_equal = not doubles_loops and (spec.self_pairs or spec.add_loop)
    return Plan(run, "each graph's mean, transformed once", makes_nodes_equal=is_equal)


def _gcn_formula(
    layer: Any, x: Tensor, graph: Complete, adds_loops: bool, doubles_loops: bool
) -> Tensor:
    pools_first = commutes_with_sums(layer.lin)

    def finish(rows: Tensor) -> Tensor:
        out = layer.lin(rows) if pools_first else rows
        return out if layer.bias is None else out + layer.bias

    x = x if pools_first else layer.lin(x)
    if doubles_loops:
        return finish(normalised_hop(graph._with_self_pairs(False), 1.0, 2.0, "sum", x.dtype)(x))
    return uniform_propagate(graph, "sum", adds_loops, finish)(x)


def _gin(layer: Any, spec: CallSpec) -> Plan:
    def run(layer: Any, x: Tensor, graph: Complete) -> Tensor:
        out = aggregate(x, graph)
        return torch.addcmul(out, 1 + layer.eps, x) if spec.add_loop else out

    return Plan(run, POOL, then="nn", makes_nodes_equal=spec.self_pairs and not spec.add_loop)


def _with_root(layer: Any, spec: CallSpec) -> Plan:
    """Plans DenseGraphConv, and DenseSAGEConv, which always takes the mean."""

    def run(layer: Any, x: Tensor, graph: Complete) -> Tensor:
        reduce = getattr(layer, "aggr", "mean")
        out = aggregate_then(layer.lin_rel, x, graph, reduce) + layer.lin_root(x)
        normalize = getattr(layer, "normalize", False)
        return torch.nn.functional.normalize(out, dim=-1) if normalize else out

    return Plan(run, POOL)


def _gat(layer: Any, spec: CallSpec) -> Plan:
    def run(layer: Any, x: Tensor, graph: Complete) -> Tensor:
        return gat(_AsSparseGat(layer, spec.add_loop), x, graph)

    return Plan(run, *gat_method(layer, spec.self_pairs or spec.add_loop))


class _AsSparseGat:
    """A DenseGATConv under the attribute names that `gat` reads."""

    def __init__(self, layer: Any, adds_loops: bool) -> None:
        self.lin, self.bias, self.res = layer.lin, layer.bias, None
        self.att_src, self.att_dst = layer.att_src[0], layer.att_dst[0]
        self.heads, self.out_channels, self.concat = layer.heads, layer.out_channels, layer.concat
        self.negative_slope, self.add_self_loops = layer.negative_slope, adds_loops
        self.dropout, self.training = layer.dropout, layer.training


def _pairs_only(plan: Callable[[Any, CallSpec], Plan]) -> Adapter:
    def checked(layer: Any, spec: CallSpec) -> Plan | Unsupported:
        if spec.edges and spec.pairs:
            raise ValueError(
                f"{type(layer).__name__} takes a dense matrix, which cannot hold the real edges "
                "beside the pairs."
            )
        return Unsupported("it takes a dense matrix") if spec.edges else plan(layer, spec)

    return Adapter(checked, ("nn",), is_dense=True)


ADAPTERS = {
    f"torch_geometric.nn.dense.{name}": _pairs_only(plan)
    for name, plan in {
        "dense_gcn_conv.DenseGCNConv": _gcn,
        "dense_gin_conv.DenseGINConv": _gin,
        "dense_graph_conv.DenseGraphConv": _with_root,
        "dense_sage_conv.DenseSAGEConv": _with_root,
        "dense_gat_conv.DenseGATConv": _gat,
    }.items()
}
