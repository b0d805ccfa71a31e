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
from oversquash_ext._layers.neighbours import PairWeight, Weight, aggregate_then
from oversquash_ext._layers.normalised import normalised_hop, uniform_propagate
from oversquash_ext._layers.row_maps import commutes_with_sums
from oversquash_ext.graph import Complete


def _gcn(layer: Any, spec: CallSpec) -> Plan:
    is_uneven = spec.add_loop and (layer.improved or spec.pairs_weigh_mean)
    return Plan(
        partial(_gcn_formula, spec=spec),
        "each graph's mean, transformed once",
        makes_nodes_equal=not is_uneven and (spec.self_pairs or spec.add_loop),
        weighs_pairs=True,
    )


def _gcn_formula(layer: Any, x: Tensor, graph: Complete, spec: CallSpec) -> Tensor:
    """The matrix holds the pairs' weights, and the layer's loops replace its diagonal."""
    pools_first = commutes_with_sums(layer.lin)

    def finish(rows: Tensor) -> Tensor:
        out = layer.lin(rows) if pools_first else rows
        return out if layer.bias is None else out + layer.bias

    x = x if pools_first else layer.lin(x)
    if spec.add_loop and (layer.improved or spec.pairs_weigh_mean):
        weight: Weight = _weight(spec) if spec.pairs_weigh_mean else 1.0
        loops = 2.0 if layer.improved else 1.0
        hop = normalised_hop(graph._with_self_pairs(False), weight, loops, "sum", x.dtype)
        return finish(hop(x))
    if spec.pairs_weigh_mean:  # No degree is above 1, and the layer raises each to that.
        return aggregate_then(finish, x, graph, "sum", _weight(spec))
    return uniform_propagate(graph, "sum", spec.add_loop, finish)(x)


def _weight(spec: CallSpec, reduce: str = "sum") -> PairWeight | None:
    """Among pairs alone, only a sum is changed by their weight."""
    return PairWeight("mean") if spec.pairs_weigh_mean and reduce in ("sum", "add") else None


def _gin(layer: Any, spec: CallSpec) -> Plan:
    def run(layer: Any, x: Tensor, graph: Complete) -> Tensor:
        out = aggregate_then(None, x, graph, "sum", _weight(spec))
        return torch.addcmul(out, 1 + layer.eps, x) if spec.add_loop else out

    is_equal = spec.self_pairs and not spec.add_loop
    return Plan(run, POOL, then="nn", makes_nodes_equal=is_equal, weighs_pairs=True)


def _with_root(layer: Any, spec: CallSpec) -> Plan:
    """Plans DenseGraphConv, and DenseSAGEConv, which always takes the mean."""

    def run(layer: Any, x: Tensor, graph: Complete) -> Tensor:
        reduce = getattr(layer, "aggr", "mean")
        out = aggregate_then(layer.lin_rel, x, graph, reduce, _weight(spec, reduce))
        out = out + layer.lin_root(x)
        normalize = getattr(layer, "normalize", False)
        return torch.nn.functional.normalize(out, dim=-1) if normalize else out

    return Plan(run, POOL, weighs_pairs=True)


def _gat(layer: Any, spec: CallSpec) -> Plan:
    def run(layer: Any, x: Tensor, graph: Complete) -> Tensor:
        return gat(_AsSparseGat(layer, spec.add_loop), x, graph)

    return Plan(run, *gat_method(layer, spec.self_pairs or spec.add_loop))


class _AsSparseGat:
    """A DenseGATConv under the attribute names that `gat` reads."""

    def __init__(self, layer: Any, adds_loops: bool) -> None:
        self.lin, self.bias, self.res, self.lin_edge = layer.lin, layer.bias, None, None
        self.att_src, self.att_dst = layer.att_src[0], layer.att_dst[0]
        self.heads, self.out_channels, self.concat = layer.heads, layer.out_channels, layer.concat
        self.negative_slope, self.add_self_loops = layer.negative_slope, adds_loops
        self.dropout, self.training = layer.dropout, layer.training


def _pairs_only(plan: Callable[[Any, CallSpec], Plan]) -> Adapter:
    def checked(layer: Any, spec: CallSpec) -> Plan | Unsupported:
        if spec.edges:
            return Unsupported("it keeps the real edges")
        return (
            plan(layer, spec)
            if spec.pair_weight is None
            else Unsupported("the pairs have a weight")
        )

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
