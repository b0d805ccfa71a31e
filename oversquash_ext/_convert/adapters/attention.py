"""Layers with a softmax over each node's sources."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from oversquash_ext._convert.adapters.pairwise import QUADRATIC
from oversquash_ext._convert.adapters.registry import REVERSED, serve
from oversquash_ext._convert.aggregations import basic_reduce, no_fast_aggregation
from oversquash_ext._convert.plans import Case, Plan
from oversquash_ext._layers.gat import GATConv, gat
from oversquash_ext._layers.gatv2 import GATv2Conv, gatv2
from oversquash_ext._layers.layer import is_reversed
from oversquash_ext._layers.transformer import TransformerConv, transformer

# A method and its cost.
SORTED = "a sort and running sums", "n log n + n d"
TILED = "all pairs in tiles, recomputed in backward", QUADRATIC


def _attend(
    formula: Callable[..., Tensor], layer: Any, case: Case, wants_weights: bool
) -> Plan | str:
    if wants_weights and case.pairs:
        raise ValueError(
            f"A fully-adjacent {type(layer).__name__} cannot return_attention_weights: it never "
            "holds all n² of them. To see them, run the unchanged layer on explicit edges."
        )
    if wants_weights:
        return "it is asked for its attention weights"
    if case.edges and case.pairs:
        return "one softmax spans the real edges and the pairs"
    reduce = basic_reduce(layer)
    if reduce != "sum" and (reduce != "mean" or case.edges):
        return no_fast_aggregation(layer)
    has_features = case.edge_attr is not None or not case.pair_attr_is_zero
    if layer.lin_edge is None and has_features and formula is not gat:
        return "it gets edge features without edge_dim"
    pair_attr = None if layer.lin_edge is None else case.pair_attr

    def run(x: Tensor, graph: Any) -> Tensor:
        return formula(layer, x, graph, case.edge_attr, pair_attr=pair_attr, mean=reduce == "mean")

    return Plan(run, *TILED, on_edges="fused edge attention", takes_bipartite=True)


def _with_added_loops(formula: Callable[..., Tensor], layer: Any, case: Case) -> Plan | str:
    plan = _attend(formula, layer, case, bool(case.options.get("return_attention_weights")))
    if is_reversed(layer):
        return REVERSED
    has_features = layer.lin_edge is not None and case.pair_attr is not None
    if has_features and layer.add_self_loops and not _loops_are_as_pairs(layer.fill_value, case):
        return "its fill_value gives the loops other features than the pairs have"
    return plan


def _loops_are_as_pairs(fill: Any, case: Case) -> bool:
    if isinstance(fill, str):
        return fill in ("mean", "max", "min") or (case.pair_attr_is_zero and fill != "mul")
    return case.pair_attr_is_zero and not isinstance(fill, Tensor) and fill == 0


def gat_method(layer: Any, self_pairs: bool) -> tuple[str, str]:
    """The method and its cost."""
    drops = layer.training and layer.dropout > 0
    return SORTED if self_pairs and not drops and 0 <= layer.negative_slope <= 1 else TILED


def _gat(layer: Any, case: Case) -> Plan | str:
    plan = _with_added_loops(gat, layer, case)
    method, cost = gat_method(layer, case.self_pairs or layer.add_self_loops)
    return plan if isinstance(plan, str) else plan._replace(method=method, cost=cost)


def _gatv2(layer: Any, case: Case) -> Plan | str:
    return _with_added_loops(gatv2, layer, case)


def _transformer(layer: Any, case: Case) -> Plan | str:
    # PyG's layer returns the weights for False too.
    wants_weights = isinstance(case.options.get("return_attention_weights"), bool)
    return _attend(transformer, layer, case, wants_weights)


ADAPTERS = {
    **serve("gat_conv.GATConv", _gat, GATConv, edge_attr_is_optional=True),
    **serve("gatv2_conv.GATv2Conv", _gatv2, GATv2Conv, edge_attr_is_optional=True),
    **serve("transformer_conv.TransformerConv", _transformer, TransformerConv),
}
