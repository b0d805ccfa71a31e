"""Layers with weights for each relation. All pairs are one of the relations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.adapters.aggregations import (
    basic_reduce,
    no_fast_aggregation,
    reduce_in_tiles,
    weighed_reduce_for,
)
from oversquash_ext._convert.adapters.attention import SORTED, TILED
from oversquash_ext._convert.adapters.common import (
    POOL,
    QUADRATIC,
    register_adapter,
    shares_one_row,
)
from oversquash_ext._convert.adapters.pairwise import FUSED, IN_TILES, MIXES_ROWS
from oversquash_ext._convert.plans import Adapter, CallSpec, Plan, Unsupported
from oversquash_ext._layers.film import FiLMConv, film
from oversquash_ext._layers.neighbours import Graph, Reduce, is_linear
from oversquash_ext._layers.relational.base import RelationalLayer
from oversquash_ext._layers.relational.edge_mlp import EdgeMLPLayer
from oversquash_ext._layers.relational.film import FiLMLayer
from oversquash_ext._layers.relational.ggnn import GGNNLayer
from oversquash_ext._layers.relational.rgat import RGATLayer
from oversquash_ext._layers.relational.rgcn import RGCNLayer
from oversquash_ext._layers.relational.rgin import RGINLayer
from oversquash_ext._layers.rgcn import RGCNConv, rgcn
from oversquash_ext._layers.row_maps import qualified_name, sole_activation, steps_of


def _other_relations(layer: Any, spec: CallSpec, *patterns: str) -> tuple[str, ...]:
    if spec.edges:
        return ()
    others = [place for place in range(layer.num_relations) if place != (spec.relation or 0)]
    return tuple(pattern.format(place) for place in others for pattern in patterns)


def _rgcn(layer: Any, spec: CallSpec, widens: bool = False) -> Plan | Unsupported:
    """Plans R-GCN. PyG's `widens` its result: it adds its terms to zeros of the default dtype."""
    # Any other aggregation may give the relations without pairs something that is not zero.
    is_alone = layer.num_relations == 1 and not spec.edges
    reduce = weighed_reduce_for(layer, spec)
    if reduce is None or (not is_alone and basic_reduce(layer) is None):
        return no_fast_aggregation(layer)

    def run(layer: Any, x: Tensor, graph: Graph) -> Tensor:
        out = rgcn(layer, x, graph, reduce, spec.relation)
        return out.to(torch.promote_types(out.dtype, torch.get_default_dtype())) if widens else out

    slices = "weight[{}]" if layer.num_bases is None else "comp[{}]"
    return Plan(
        run,
        POOL,
        takes_bipartite=True,
        makes_nodes_equal=shares_one_row(spec) and layer.root is None,
        unused=_other_relations(layer, spec, slices),
        weighs_pairs=True,
    )


def _fast_rgcn(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    return _rgcn(layer, spec) if is_linear(layer.aggr) else no_fast_aggregation(layer)


def _film(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    reduce: Reduce | None = basic_reduce(layer)
    if reduce is None and layer.num_relations == 1 and not (spec.edges or spec.pairs_weigh_mean):
        reduce = reduce_in_tiles(layer.aggr_module)
    if reduce is None:
        return no_fast_aggregation(layer)
    steps = steps_of(layer.act)
    if steps is None:
        return MIXES_ROWS
    is_fused = is_linear(reduce) and sole_activation(steps) is not None
    if not (is_fused or spec.pairs):
        return Unsupported("its activation and aggregation have no fused form")
    return Plan(
        partial(
            film,
            reduce=reduce,
            edge_type=spec.relation,
            max_pairs=spec.max_pairs,
            pairs_weigh_mean=spec.pairs_weigh_mean,
        ),
        FUSED if is_fused else IN_TILES,
        QUADRATIC,
        on_edges="fused messages",
        takes_bipartite=True,
        unused=_other_relations(layer, spec, "lins.{}", "films.{}"),
        weighs_pairs=True,
    )


def _relational(layer: Any, spec: CallSpec) -> Plan:
    """Plans the paper's layers, which are their own fast form."""
    method, cost = POOL, "n d"
    is_pooled = isinstance(layer, (RGCNLayer, RGINLayer))
    if is_pooled:
        method = "pool and broadcast"
    elif isinstance(layer, RGATLayer):
        if spec.pairs_weigh_mean:
            raise ValueError(
                "edge_weight='mean' has no meaning for RGATLayer, which learns the weight of each "
                "pair. Leave out edge_weight."
            )
        method, cost = SORTED if spec.self_pairs else TILED
    elif not isinstance(layer, GGNNLayer):
        method, cost = IN_TILES if getattr(layer, "hidden_layers", 0) else FUSED, QUADRATIC
    stacked = (f"{name}[{{}}]" for name, _ in layer.named_parameters(recurse=False))
    return Plan(
        partial(
            RelationalLayer._run, edge_type=spec.relation, pairs_weigh_mean=spec.pairs_weigh_mean
        ),
        method,
        cost,
        on_edges="one index of the typed edges, shared between layers",
        takes_bipartite=True,
        makes_nodes_equal=is_pooled and shares_one_row(spec),
        unused=_other_relations(layer, spec, *stacked),
        weighs_pairs=True,
    )


_RELATIONAL_PARTS = ("norm", "cell")
_FILM_PARTS = ("lins", "films", "lin_skip", "film_skip")
ADAPTERS = {
    **{
        qualified_name(kind): Adapter(_relational, _RELATIONAL_PARTS)
        for kind in (GGNNLayer, RGCNLayer, RGATLayer, RGINLayer, FiLMLayer, EdgeMLPLayer)
    },
    qualified_name(RGCNConv): Adapter(_rgcn),
    **register_adapter("rgcn_conv.RGCNConv", Adapter(partial(_rgcn, widens=True))),
    **register_adapter("rgcn_conv.FastRGCNConv", Adapter(_fast_rgcn)),
    **register_adapter("film_conv.FiLMConv", Adapter(_film, _FILM_PARTS, ("act",)), FiLMConv),
}
