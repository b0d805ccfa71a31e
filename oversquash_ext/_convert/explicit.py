"""The route that is right for any layer: its own `forward`, on a list of all pairs."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.arguments import Call, is_edge_index
from oversquash_ext._convert.pair_values import EDGE_ARGUMENTS
from oversquash_ext._layers.layer import (
    is_reversed,
    keep_in_backward,
    promise_batch_norm_enough_rows,
)
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs


def explicit_arguments(
    layer: Any,
    call: Call,
    edges_name: str,
    graph: Complete | EdgesAndPairs,
    rows: dict[str, Tensor],
    max_pairs: int,
    label: str,
) -> dict[str, Any]:
    """The arguments to replace. `rows` has one row for all pairs, for each per-edge argument."""
    pairs = graph if isinstance(graph, Complete) else graph.pairs
    if edges_name in call.arguments:
        _check_arguments(call, edges_name, pairs.num_nodes, label)
    edge_index = pairs._all_pairs(max_pairs, label)
    if is_reversed(layer):  # Some aggregations need sorted targets.
        edge_index = edge_index.flip(0)
    count = edge_index.size(1)
    changes = {name: row.expand(count, *row.shape[1:]).contiguous() for name, row in rows.items()}
    for name, values in changes.items():
        real = call.arguments.get(name)
        if isinstance(graph, EdgesAndPairs):
            real = _of_real_edges(name, values, graph, label) if real is None else real
            changes[name] = torch.cat([real, values])
        elif real is not None:
            changes[name] = keep_in_backward(values, [real])
    if isinstance(graph, EdgesAndPairs):
        edge_index = torch.cat([graph.edges.edge_index, edge_index], 1)
    promise_batch_norm_enough_rows(layer, edge_index.size(1))
    return {**changes, edges_name: edge_index}


def _of_real_edges(name: str, like: Tensor, graph: EdgesAndPairs, label: str) -> Tensor:
    if name == "edge_attr":
        raise ValueError(
            f"{label} needs edge_attr for the real edges too. Hand it to the layer in a model, and "
            "use fully_adjacent(model, keep_edges=True)."
        )
    if name == "edge_weight":
        return like.new_ones(graph.edges.num_edges)
    edge_type = graph.edges.edge_type
    return like.new_zeros(graph.edges.num_edges) if edge_type is None else edge_type


def _check_arguments(call: Call, edges_name: str, nodes: int, label: str) -> None:
    real = call.arguments[edges_name]
    if real is None or isinstance(real, (Adjacency, Complete, EdgesAndPairs)):
        return
    if not is_edge_index(real):
        raise TypeError(
            f"{label} runs on explicit pairs, so its argument '{edges_name}' must be an integer "
            "edge_index of shape [2, E], and no sparse matrix."
        )
    if torch.compiler.is_compiling():  # The counts may be unknown until run time.
        return
    for name, value in list(call.arguments.items())[1:]:
        if name in EDGE_ARGUMENTS or not isinstance(value, Tensor) or is_edge_index(value):
            continue
        if value.shape[:1] == real.shape[1:] != (nodes,):
            raise ValueError(
                f"{label} takes '{name}' with a row for each edge, and its value for the new pairs "
                "is unknown. Name that argument edge_weight, edge_attr or edge_type."
            )
