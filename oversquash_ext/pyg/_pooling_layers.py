"""Adapters for the PyG layers whose fully-adjacent form is a pooling over each graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.nn._adapters import Adapter, Formula, qualified_name
from oversquash_ext.nn._gated_graph import gated_graph
from oversquash_ext.nn._gcn import gcn_over_all_pairs
from oversquash_ext.nn._gin import gin
from oversquash_ext.nn._layer import aggregate_then
from oversquash_ext.nn._sage import sage

_REDUCTIONS = {
    f"torch_geometric.nn.aggr.basic.{name.title()}Aggregation": name
    for name in ("sum", "mean", "max", "min")
}


def _graph_conv(layer: Any, x: Tensor, graph: Complete, reduce: str) -> Tensor:
    return aggregate_then(layer.lin_rel, x, graph, reduce) + layer.lin_root(x)


def _adapt(formula: Callable[..., Tensor], layer: Any) -> Formula:
    reduce = _REDUCTIONS.get(qualified_name(type(layer.aggr_module)))
    if reduce is None:
        raise ValueError(
            f"{type(layer).__name__} with aggr={layer.aggr!r} has no fully-adjacent form: the "
            "aggregation must be sum, mean, max or min."
        )
    return partial(_run, formula, reduce)


def _run(
    formula: Callable[..., Tensor], reduce: str, layer: Any, x: Tensor, graph: Complete
) -> Tensor:
    if layer.explain:
        raise RuntimeError(
            f"PyG's explainers mask edges, and a fully-adjacent {type(layer).__name__} lists none."
        )
    return formula(layer, x, graph, reduce)


ADAPTERS: dict[str, Adapter] = {
    f"torch_geometric.nn.conv.{name}": partial(_adapt, formula)
    for name, formula in {
        "gcn_conv.GCNConv": gcn_over_all_pairs,
        "gin_conv.GINConv": gin,
        "sage_conv.SAGEConv": sage,
        "graph_conv.GraphConv": _graph_conv,
        "gated_graph_conv.GatedGraphConv": gated_graph,
    }.items()
}
