"""Computes PyG's aggregation modules from the sums and extremes that our kernels give."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.adapters.common import pair_weight, shares_one_row
from oversquash_ext._convert.plans import CallSpec, Unsupported
from oversquash_ext._layers.layer import GraphLayer
from oversquash_ext._layers.neighbours import (
    Graph,
    Reduce,
    degrees,
    per_row,
    reduce_sources,
    weigh_pairs,
)
from oversquash_ext.graph import Complete
from oversquash_ext.graph._csr import Segments
from oversquash_ext.ops import aggregate
from oversquash_ext.ops._checks import parse_reduce
from oversquash_ext.ops._pool import pool
from oversquash_ext.reference import accumulator

# Where an aggregation can be computed. Each level includes those before it.
NOWHERE, ON_GROUPS, ON_ALL_PAIRS, ON_ANY_GRAPH = range(4)

BASIC = ("Sum", "Mean", "Max", "Min")
# On groups these run as they are: each group's result depends on no other's rows.
_IN_ANY_ORDER = ("Mul", "Var", "Std", "VariancePreserving")
_SELF_CONTAINED = (*_IN_ANY_ORDER, "Median", "Quantile", "Sort")
_RECURRENT = ("LSTM", "GRU", "Set2Set")
_LEAST_VARIANCE = 1e-5  # as in PyG


def kind_of(module: Any) -> str:
    """Names an aggregation, such as "Sum" or "Softmax". A class that is not PyG's has no name."""
    is_pygs = type(module).__module__.startswith("torch_geometric.nn.aggr.")
    if not is_pygs:
        return ""
    return type(module).__name__.replace("Aggregation", "")


def reach(module: Any) -> int:
    kind = kind_of(module)
    if kind in (*BASIC, "PowerMean") or (kind in ("Var", "Std") and not _has_semi_grad(module)):
        return ON_ANY_GRAPH
    if kind == "Softmax":
        return ON_ALL_PAIRS
    if kind == "DegreeScaler":
        return reach(module.aggr)
    if kind == "Multi" and module.mode != "attn":
        # PyG's fused form spreads one part's semi_grad to the others.
        spreads = module.fused_aggr is not None and module.fused_aggr.semi_grad
        return NOWHERE if spreads else min([reach(part) for part in module.aggrs])
    return ON_GROUPS if kind in (*_SELF_CONTAINED, *_RECURRENT) else NOWHERE


def _has_semi_grad(module: Any) -> bool:
    return module.semi_grad if kind_of(module) == "Var" else module.var_aggr.semi_grad


def as_reduce(module: Any) -> Reduce:
    """Returns the name of a basic aggregation, or else a function that computes it."""
    kind = kind_of(module)
    if kind in BASIC:
        return kind.lower()
    if kind in ("Var", "Std") and not _has_semi_grad(module):
        return partial(_spread, kind)
    formulas = {
        "Multi": _multi,
        "DegreeScaler": _scaled,
        "Softmax": _softmax,
        "PowerMean": _power_mean,
    }
    return partial(formulas.get(kind, _by_module), module)


def basic_reduce(layer: Any) -> str | None:
    """The name of the layer's aggregation, if it is a sum, a mean or an extreme."""
    if isinstance(layer, GraphLayer):
        return parse_reduce(layer.aggr)
    kind = kind_of(layer.aggr_module)
    return kind.lower() if kind in BASIC else None


def reduce_for(layer: Any, spec: CallSpec) -> Reduce | None:
    """Returns the reduction for messages that depend on the source alone, if it has a fast form."""
    basic = basic_reduce(layer)
    if basic is not None or spec.has_edge_weight or (spec.edges and pair_weight(spec) is not None):
        return basic
    if spec.two_sets and torch.compiler.is_compiling() and _is_recurrent(layer.aggr_module):
        return None  # Its number of steps depends on which graphs have targets.
    needed = ON_ANY_GRAPH if spec.edges else ON_GROUPS if spec.self_pairs else ON_ALL_PAIRS
    return as_reduce(layer.aggr_module) if reach(layer.aggr_module) >= needed else None


def _is_recurrent(module: Any) -> bool:
    return any(kind_of(part) in _RECURRENT for part in module.modules())


def refuse_unweighable(layer: Any) -> None:
    """Raises unless the aggregation of a layer without `edge_weight` can weigh the pairs."""
    module = getattr(layer, "aggr_module", None)
    if module is not None and not _is_weighable(module):
        raise ValueError(
            f"edge_weight='mean' has no meaning for {type(layer).__name__} with "
            f"aggr={layer.aggr!r}. Build the layer with aggr='sum', 'mean', 'max', 'min' or a "
            "list of those, or leave out edge_weight."
        )


def _is_weighable(module: Any) -> bool:
    if kind_of(module) == "Multi":
        return all(map(_is_weighable, module.aggrs))
    return kind_of(module) in BASIC


def weighed_reduce_for(layer: Any, spec: CallSpec) -> Reduce | None:
    """As `reduce_for`, in a layer without `edge_weight`: the reduction itself weighs the pairs."""
    if not spec.pairs_weigh_mean:
        return reduce_for(layer, spec)
    refuse_unweighable(layer)
    if (basic := basic_reduce(layer)) is not None:
        return _weighed(basic, spec)
    module = layer.aggr_module
    return _weighed_module(module, spec) if reach(module) == ON_ANY_GRAPH else None


def _weighed_module(module: Any, spec: CallSpec) -> Reduce:
    if kind_of(module) != "Multi":
        return _weighed(kind_of(module).lower(), spec)
    parts = [_weighed_module(part, spec) for part in module.aggrs]
    return lambda x, over: module.combine([reduce_sources(x, over, part) for part in parts])


def _weighed(basic: str, spec: CallSpec) -> Reduce:
    if basic in ("max", "min") or (basic == "mean" and not spec.edges):
        return basic
    return "mean" if shares_one_row(spec) else partial(_weighed_sources, basic)


def _weighed_sources(basic: str, x: Tensor, over: Graph | Segments) -> Tensor:
    assert not isinstance(over, Segments)
    return weigh_pairs(partial(aggregate, x), over, basic)


def reduce_in_tiles(module: Any) -> Reduce | None:
    """Returns the reduction for tiles. A parameter could change before they are recomputed."""
    fits = reach(module) >= ON_GROUPS and len(list(module.parameters())) == 0
    return as_reduce(module) if fits else None


def no_fast_aggregation(layer: Any) -> Unsupported:
    return Unsupported(f"aggr={layer.aggr!r} has no fast form here")


def _multi(module: Any, x: Tensor, over: Graph | Segments) -> Tensor:
    return module.combine([reduce_sources(x, over, as_reduce(part)) for part in module.aggrs])


def _scaled(module: Any, x: Tensor, over: Graph | Segments) -> Tensor:
    return scale_by_degree(module, reduce_sources(x, over, as_reduce(module.aggr)), degrees(over))


def _by_module(module: Any, x: Tensor, over: Graph | Segments) -> Tensor:
    assert isinstance(over, Segments)
    if kind_of(module) in _IN_ANY_ORDER:
        return module(x, over.segment_of.long(), dim_size=over.size, dim=0)
    # A row of zeros at each end, in a group of its own: PyG's median fails on an empty first one.
    order, pad = over.perm.long(), torch.nn.functional.pad
    index = pad(pad(over.segment_of[order].long() + 1, (1, 0)), (0, 1), value=over.size + 1)
    return module(pad(x[order], (0, 0, 1, 1)), index, dim_size=over.size + 2, dim=0)[1:-1]


def _spread(kind: str, x: Tensor, over: Graph | Segments) -> Tensor:
    wide = x.to(accumulator(x.dtype))
    mean = reduce_sources(wide, over, "mean")
    variance = reduce_sources(wide.square(), over, "mean") - mean.square()
    if kind == "Var":
        return variance.to(x.dtype)
    deviation = variance.clamp(min=_LEAST_VARIANCE).sqrt()
    return deviation.masked_fill(deviation <= _LEAST_VARIANCE**0.5, 0).to(x.dtype)


def _power_mean(module: Any, x: Tensor, over: Graph | Segments) -> Tensor:
    if not isinstance(module.p, Tensor) and module.p == 1:
        return reduce_sources(x, over, "mean")
    bounds = getattr(module, "min_value", 0), getattr(module, "max_value", 100)  # PyG 2.7 has none.
    mean = reduce_sources(x.clamp(*bounds).pow(module.p), over, "mean")
    return mean.clamp(*bounds).pow(1 / module.p)


def _softmax(module: Any, x: Tensor, over: Graph | Segments) -> Tensor:
    score = x * module.t
    dtype = score.dtype
    score = (score.detach() if module.semi_grad else score).to(accumulator(dtype))

    if isinstance(over, Segments):
        weight = (score - pool(score.detach(), over, "max")[over.segment_of]).exp()
        return _normalised(pool(weight * x, over, "sum"), pool(weight, over, "sum")).to(dtype)
    assert isinstance(over, Complete)
    # Without self pairs, the node with the highest score needs the runner-up as its shift.
    row_max, with_loops = aggregate(score.detach(), over, "max"), over._with_self_pairs(True)
    highest, means = aggregate(row_max, with_loops, "max"), []
    for shift in (highest, aggregate(row_max, with_loops, "min")):
        weight = torch.where(score > shift, 0, score - shift).exp()
        means.append(_normalised(aggregate(weight * x, over), aggregate(weight, over)))
    return torch.where(row_max == highest, means[0], means[1]).to(dtype)


def _normalised(weighted_sum: Tensor, row_sum: Tensor) -> Tensor:
    # The sum is at least 1 wherever the result is used, except for a node without sources.
    return weighted_sum / row_sum.clamp(min=0.5)


def scale_by_degree(module: Any, out: Tensor, degree: Tensor) -> Tensor:
    """The second half of PyG's DegreeScalerAggregation."""
    degree = per_row(degree, out).to(accumulator(out.dtype))
    linear, logarithmic = module.avg_deg_lin, module.avg_deg_log
    factors = {
        "amplification": lambda: degree.log1p() / logarithmic,
        "attenuation": lambda: logarithmic / degree.clamp(min=1).log1p(),
        "linear": lambda: degree / linear,
        "inverse_linear": lambda: linear / degree.clamp(min=1),
    }
    parts = [
        out if name == "identity" else out * factors[name]().to(linear.dtype)
        for name in module.scaler
    ]
    return torch.cat(parts, -1)
