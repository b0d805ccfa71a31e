"""Several steps of a layer at once, where the graph is so small that each call counts.

Each function takes what `as_bipartite` has checked, and gives None where it does not apply.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from oversquash_ext._compat.modules import child_table, parameter_table, runs_bare
from oversquash_ext._layers.layer import Features
from oversquash_ext._layers.neighbours import Graph, Reduce, Weight
from oversquash_ext._layers.row_maps import LINEAR_MAPS, qualified_name
from oversquash_ext.graph._host import HostAdjacency
from oversquash_ext.ops._host_sums import host_sum, mapped_host_sum, suits_host_sum


def _suits(x: Features, graph: Graph, reduce: Reduce) -> bool:
    return type(graph) is HostAdjacency and type(x) is Tensor and suits_host_sum(x, None, reduce)


def sum_with_own(x: Any, graph: Graph, reduce: Reduce, eps: Tensor) -> Tensor | None:
    """(1 + eps) xᵢ + Σⱼ xⱼ, for an `eps` that is not trained."""
    if not (_suits(x, graph, reduce) and type(eps) is Tensor and not eps.requires_grad):
        return None
    is_number = eps.is_cpu and eps.shape == (1,) and eps.dtype == x.dtype
    own = is_number and 1 + eps.item()  # 0 would lose the NaN of 0 × ∞.
    return host_sum(x, None, graph, reduce, own) if own else None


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
    # Training `root` saves x in any case. Otherwise, x may be changed in place before backward.
    if torch.is_grad_enabled() and not root.requires_grad:
        return None
    return mapped_host_sum(x, weight, bias, root, graph, reduce)


def gru_of_sum(
    cell: Any, matrix: Tensor, x: Tensor, graph: Graph, reduce: Reduce, weight: Weight
) -> Tensor | None:
    """cell(Σⱼ xⱼ `matrix`, xᵢ), with `matrix` folded into the cell's 3 d rows of input weights."""
    if weight is not None or not _suits(x, graph, reduce) or torch.is_autocast_enabled("cpu"):
        return None
    if type(cell) is not nn.GRUCell or not runs_bare(cell) or x.shape[0] < 3 * x.shape[1]:
        return None
    folded = nn.functional.linear(cell.weight_ih, matrix)
    sums = host_sum(x, None, graph, reduce, 0.0)
    return torch.gru_cell(sums, x, folded, cell.weight_hh, cell.bias_ih, cell.bias_hh)


def _bare_linear(part: Any) -> tuple[Tensor | None, Tensor | None]:
    """The weight and bias, if nothing could tell their product from a call of `part`."""
    if not (_is_linear_class(type(part)) and runs_bare(part)):
        return None, None
    table = parameter_table(part)
    weight, bias = table.get("weight"), table.get("bias", ...)
    is_plain = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
    return (weight, bias) if is_plain and weight.layout == torch.strided else (None, None)


@cache
def _is_linear_class(kind: type) -> bool:
    return qualified_name(kind) in LINEAR_MAPS
