"""Adapters for the PyG layers whose fully-adjacent form is a pooling over each graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.nn._adapters import Adapter, Formula
from oversquash_ext.nn._gated_graph import gated_graph
from oversquash_ext.nn._gcn import gcn_over_all_pairs
from oversquash_ext.nn._gin import gin
from oversquash_ext.nn._layer import aggregate_then
from oversquash_ext.nn._sage import sage
from oversquash_ext.pyg._message_passing import reduction_of, run_unless_explained


def _graph_conv(layer: Any, x: Tensor, graph: Complete, reduce: str) -> Tensor:
    return aggregate_then(layer.lin_rel, x, graph, reduce) + layer.lin_root(x)


def _adapt(formula: Callable[..., Tensor], layer: Any) -> Formula:
    reduce = reduction_of(layer, ("sum", "mean", "max", "min"))
    return partial(run_unless_explained, formula, (reduce,))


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
