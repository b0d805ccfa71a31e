"""Layers with a softmax over each node's sources."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from oversquash_ext._convert.adapters.aggregations import basic_reduce, no_fast_aggregation
from oversquash_ext._convert.adapters.common import QUADRATIC, REVERSED, register_adapter
from oversquash_ext._convert.plans import Adapter, CallSpec, Plan, Unsupported
from oversquash_ext._layers.attention_parts import FILLS_BESIDE_PAIRS
from oversquash_ext._layers.gat import GATConv, gat
from oversquash_ext._layers.gatv2 import GATv2Conv, gatv2
from oversquash_ext._layers.layer import is_reversed
from oversquash_ext._layers.transformer import TransformerConv, transformer

# A method and its cost.
SORTED = "a sort and running sums, or tiles on small graphs", "n log n + n d"
TILED = "all pairs in tiles, recomputed in backward", QUADRATIC
_LOOPS_STAND_APART = Unsupported("its self loops differ from the other pairs of the two sets")


def _attend(
    formula: Callable[..., Tensor], layer: Any, spec: CallSpec, wants_weights: bool
) -> Plan | Unsupported:
    if wants_weights and spec.pairs:
        raise ValueError(
            f"A fully-adjacent {type(layer).__name__} cannot return_attention_weights: it never "
            "holds all n² of them. Leave that argument out, and call the model inside "
            "`with oversquash_ext.attention_weights(model, targets) as weights:`."
        )
    if wants_weights:
        return Unsupported("it is asked for its attention weights")
    reduce = basic_reduce(layer)
    if reduce != "sum" and (reduce != "mean" or spec.edges or spec.pairs_weigh_mean):
        return no_fast_aggregation(layer)
    has_features = spec.has_edge_attr or not spec.pair_attr_is_zero
    if layer.lin_edge is None and has_features and formula is not gat:
        return Unsupported("it gets edge features without edge_dim")
    arguments = ("edge_attr",) if layer.lin_edge is None else ("edge_attr", "pair_attr")
    run = partial(formula, mean=reduce == "mean", weighs_pairs=spec.pairs_weigh_mean)
    return Plan(
        run, *TILED, "fused edge attention", arguments, takes_bipartite=True, weighs_pairs=True
    )


def _with_added_loops(
    formula: Callable[..., Tensor], layer: Any, spec: CallSpec
) -> Plan | Unsupported:
    plan = _attend(formula, layer, spec, bool(spec.return_attention_weights))
    if is_reversed(layer):
        return REVERSED
    drops_loops = layer.add_self_loops and layer.training and layer.dropout > 0
    if spec.two_sets and spec.pairs_weigh_mean and drops_loops:
        return _LOOPS_STAND_APART
    if not _fills_loops(layer, spec):
        return plan
    fill = layer.fill_value
    if spec.edges or spec.pairs_weigh_mean:
        if spec.two_sets:
            return _LOOPS_STAND_APART
        if isinstance(fill, str) and fill not in FILLS_BESIDE_PAIRS:
            return Unsupported(f"its fill_value is '{fill}'")
    elif not _loops_are_as_pairs(fill, spec):
        return Unsupported("its fill_value gives the loops other features than the pairs have")
    return plan


def _fills_loops(layer: Any, spec: CallSpec) -> bool:
    """Whether the layer adds loops with features to pairs with features."""
    return layer.add_self_loops and layer.lin_edge is not None and spec.has_pair_attr


def _loops_are_as_pairs(fill: Any, spec: CallSpec) -> bool:
    if isinstance(fill, str):
        return fill in ("mean", "max", "min") or (spec.pair_attr_is_zero and fill != "mul")
    return spec.pair_attr_is_zero and not isinstance(fill, Tensor) and fill == 0


def gat_method(layer: Any, self_pairs: bool) -> tuple[str, str]:
    """Returns the method and its cost."""
    drops = layer.training and layer.dropout > 0
    return SORTED if self_pairs and not drops and 0 <= layer.negative_slope <= 1 else TILED


def _gat(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    plan = _with_added_loops(gat, layer, spec)
    loops_stand_apart = _fills_loops(layer, spec) and (spec.edges or spec.pairs_weigh_mean)
    has_self_pairs = spec.self_pairs or layer.add_self_loops
    method, cost = gat_method(layer, has_self_pairs and not loops_stand_apart)
    return plan if isinstance(plan, Unsupported) else plan._replace(method=method, cost=cost)


def _gatv2(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    return _with_added_loops(gatv2, layer, spec)


def _transformer(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    # PyG's layer returns the weights for False too.
    wants_weights = isinstance(spec.return_attention_weights, bool)
    return _attend(transformer, layer, spec, wants_weights)


_GAT = Adapter(_gat, ("lin", "lin_src", "lin_dst", "res"), edge_attr_is_optional=True)
_GATV2 = Adapter(_gatv2, ("lin_l", "lin_r", "res"), edge_attr_is_optional=True)
_TRANSFORMER = Adapter(_transformer, ("lin_key", "lin_query", "lin_value", "lin_skip", "lin_beta"))
ADAPTERS = {
    **register_adapter("gat_conv.GATConv", _GAT, GATConv),
    **register_adapter("gatv2_conv.GATv2Conv", _GATV2, GATv2Conv),
    **register_adapter("transformer_conv.TransformerConv", _TRANSFORMER, TransformerConv),
}
