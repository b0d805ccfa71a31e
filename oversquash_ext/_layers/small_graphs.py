"""Several steps of a layer at once, where the graph is so small that each call counts.

Each function takes input that has been checked. Those that may give None then do not apply.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from oversquash_ext._compat.dispatch import is_unobserved
from oversquash_ext._compat.modules import child_table, parameter_table, runs_bare
from oversquash_ext._layers.layer import Features
from oversquash_ext._layers.neighbours import Graph, Reduce, Weight
from oversquash_ext._layers.row_maps import LINEAR_MAPS, qualified_name
from oversquash_ext.graph import Adjacency
from oversquash_ext.graph._host import HostAdjacency
from oversquash_ext.ops._gru_gates import gru_gates
from oversquash_ext.ops._host_messages import (
    host_gated_sum,
    host_relu_sum,
    plain_gated_sum,
    plain_relu_sum,
)
from oversquash_ext.ops._host_sums import host_sum, mapped_host_sum, suits_host_sum

_LOOP_TYPES = (torch.float32, torch.float64)


def _suits(x: Features, graph: Graph, reduce: Reduce) -> bool:
    return type(graph) is HostAdjacency and type(x) is Tensor and suits_host_sum(x, None, reduce)


def sum_with_own(x: Any, graph: Graph, reduce: Reduce, eps: Tensor) -> Tensor | None:
    """(1 + eps) xᵢ + Σⱼ xⱼ, for an `eps` that is not trained."""
    own = _suits(x, graph, reduce) and _own_factor(eps, x)
    return host_sum(x, None, graph, reduce, own) if own else None


def _own_factor(eps: Tensor, x: Tensor) -> float:
    """1 + eps, or 0 to leave that term to torch: if `eps` is trained, or would widen `x`."""
    if type(eps) is not Tensor or eps.requires_grad or not eps.is_cpu:
        return 0
    return 1 + eps.item() if eps.shape == (1,) and eps.dtype == x.dtype else 0


def map_sum_and_own(
    layer: Any, of_sum: str, of_own: str, x: Features, graph: Graph, reduce: Reduce
) -> Tensor | None:
    """of_sum(Σⱼ xⱼ) + of_own(xᵢ), for the layer's two children of those names."""
    if not _suits(x, graph, reduce) or torch.is_autocast_enabled("cpu"):
        return None
    children = child_table(layer)
    weight, bias = _bare_linear(children.get(of_sum))
    root, root_bias = _bare_linear(children.get(of_own))
    if weight is None or root is None or root_bias is not None or weight.shape != root.shape:
        return None
    return mapped_host_sum(x, weight, bias, root, graph, reduce) if _may_save_x(root) else None


def _may_save_x(own_map: Tensor) -> bool:
    """Training a map of x saves x in any case. Otherwise, x may change in place before backward."""
    return own_map.requires_grad or not torch.is_grad_enabled()


def gru_of_sum(
    cell: Any, matrix: Tensor, x: Tensor, graph: Graph, reduce: Reduce, weight: Weight
) -> Tensor | None:
    """cell(Σⱼ xⱼ `matrix`, xᵢ), for a GRU's cell."""
    if weight is not None or not _suits(x, graph, reduce) or torch.is_autocast_enabled("cpu"):
        return None
    if type(cell) is not nn.GRUCell or not runs_bare(cell) or x.dtype not in _LOOP_TYPES:
        return None
    if not _may_save_x(cell.weight_hh):
        return None
    sums, weights = host_sum(x, None, graph, reduce, 0.0), cell.weight_ih
    if sums.shape[0] > weights.shape[0]:  # Then `matrix` multiplies fewer rows there.
        weights = nn.functional.linear(weights, matrix)
    else:
        sums = sums @ matrix
    driven = nn.functional.linear(sums, weights, cell.bias_ih)
    return gru_gates(driven, nn.functional.linear(x, cell.weight_hh, cell.bias_hh), x)


def relu_sum_with_own(x: Tensor, features: Tensor, graph: Adjacency, eps: Tensor) -> Tensor:
    """(1 + eps) xᵢ + Σⱼ relu(xⱼ + features), in eager code."""
    if _suits_loops(graph, x, features):
        own = _own_factor(eps, x)
        out: Tensor = host_relu_sum(x, features, graph, own)
    else:
        out, own = plain_relu_sum(x, features, graph), 0
    return out if own else torch.addcmul(out, 1 + eps, x)


def gated_over_edges(key: Tensor, query: Tensor, value: Tensor, graph: Adjacency) -> Tensor:
    """Σⱼ sigmoid(keyᵢ + queryⱼ) ⊙ valueⱼ."""
    is_alike = key.shape == query.shape == value.shape
    run = host_gated_sum if is_alike and _suits_loops(graph, key, query, value) else plain_gated_sum
    return run(key, query, value, graph)


def _suits_loops(graph: Adjacency, x: Tensor, *others: Tensor) -> bool:
    if not (_suits(x, graph, "sum") and x.dtype in _LOOP_TYPES):
        return False
    return all(type(own) is Tensor and own.dtype == x.dtype for own in others)


def reaches_every_target(graph: Graph, x: Tensor) -> bool:
    """Whether each target is known to have a source."""
    return type(graph) is HostAdjacency and is_unobserved(x) and graph.host.reaches_every_target()


def _bare_linear(part: Any) -> tuple[Tensor | None, Tensor | None]:
    """The weight and bias, if nothing could tell their product from a call of `part`."""
    if not (_is_linear_class(type(part)) and runs_bare(part)):  # type: ignore[arg-type]
        return None, None
    table = parameter_table(part)
    weight, bias = table.get("weight"), table.get("bias", ...)
    is_dense = type(weight) is nn.Parameter and weight.layout == torch.strided
    return (
        (weight, bias)
        if is_dense and (bias is None or type(bias) is nn.Parameter)
        else (None, None)
    )


@cache
def _is_linear_class(kind: type) -> bool:
    return qualified_name(kind) in LINEAR_MAPS
