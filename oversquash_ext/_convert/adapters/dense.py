"""PyG's layers for a dense adjacency matrix. Their fast forms see only the real nodes' rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.adapters.attention import gat_method
from oversquash_ext._convert.adapters.registry import POOL
from oversquash_ext._convert.plans import Adapter, Case, Plan
from oversquash_ext._layers.gat import gat
from oversquash_ext._layers.neighbours import aggregate_then
from oversquash_ext._layers.normalised import normalised_hop, uniform_propagate
from oversquash_ext._layers.row_maps import commutes_with_sums
from oversquash_ext.graph import Complete
from oversquash_ext.ops import aggregate


def _adds_loops(case: Case) -> bool:
    return case.options.get("add_loop", True)


def _gcn(layer: Any, case: Case) -> Plan:
    doubles_loops = _adds_loops(case) and layer.improved
    pools_first = commutes_with_sums(layer.lin)

    def finish(rows: Tensor) -> Tensor:
        out = layer.lin(rows) if pools_first else rows
        return out if layer.bias is None else out + layer.bias

    def run(x: Tensor, graph: Complete) -> Tensor:
        x = x if pools_first else layer.lin(x)
        if doubles_loops:
            hop = normalised_hop(graph._with_self_pairs(False), 1.0, 2.0, "sum", x.dtype)
            return finish(hop(x))
        return uniform_propagate(finish, x, graph, "sum", _adds_loops(case))

    is_equal = not doubles_loops and (case.self_pairs or _adds_loops(case))
    return Plan(run, "each graph's mean, transformed once", makes_nodes_equal=is_equal)


def _gin(layer: Any, case: Case) -> Plan:
    def run(x: Tensor, graph: Complete) -> Tensor:
        out = aggregate(x, graph)
        out = torch.addcmul(out, 1 + layer.eps, x) if _adds_loops(case) else out
        # The network is written for three dimensions, and in a model for that model's padding.
        padding = case.options.get("padding")
        if padding is None:
            return layer.nn(out.unsqueeze(0)).squeeze(0)
        return padding.pack(layer.nn(padding.unpack(out)))

    return Plan(run, POOL, makes_nodes_equal=case.self_pairs and not _adds_loops(case))


def _with_root(layer: Any, case: Case) -> Plan:
    """DenseGraphConv, and DenseSAGEConv, which always takes the mean."""

    def run(x: Tensor, graph: Complete) -> Tensor:
        reduce = getattr(layer, "aggr", "mean")
        out = aggregate_then(layer.lin_rel, x, graph, reduce) + layer.lin_root(x)
        normalize = getattr(layer, "normalize", False)
        return torch.nn.functional.normalize(out, dim=-1) if normalize else out

    return Plan(run, POOL)


def _gat(layer: Any, case: Case) -> Plan:
    def run(x: Tensor, graph: Complete) -> Tensor:
        return gat(_AsSparseGat(layer, _adds_loops(case)), x, graph)

    return Plan(run, *gat_method(layer, case.self_pairs or _adds_loops(case)))


class _AsSparseGat:
    """A DenseGATConv under the attribute names that `gat` reads."""

    def __init__(self, layer: Any, adds_loops: bool) -> None:
        self.lin, self.bias, self.res = layer.lin, layer.bias, None
        self.att_src, self.att_dst = layer.att_src[0], layer.att_dst[0]
        self.heads, self.out_channels, self.concat = layer.heads, layer.out_channels, layer.concat
        self.negative_slope, self.add_self_loops = layer.negative_slope, adds_loops
        self.dropout, self.training = layer.dropout, layer.training


def _pairs_only(plan: Callable[[Any, Case], Plan]) -> Adapter:
    def checked(layer: Any, case: Case) -> Plan | str:
        if case.edges and case.pairs:
            raise ValueError(
                f"{type(layer).__name__} takes a dense matrix, which cannot hold the real edges "
                "beside the pairs."
            )
        return "it takes a dense matrix" if case.edges else plan(layer, case)

    return Adapter(checked, is_dense=True)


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
