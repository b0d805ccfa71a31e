"""Finds among a layer's arguments how many nodes it has."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import assume
from oversquash_ext._convert.arguments import EDGE_ARGUMENTS, as_edge_index
from oversquash_ext.graph._checks import check_dense


def find_nodes(
    layer: Any, name: str, given: dict[str, Any], edges_name: str, expected: int | None
) -> tuple[Tensor | None, int]:
    """Returns an argument with a row for each node, if there is one, and their number."""
    options = _row_counts(layer, given, edges_name)
    if expected is not None and torch.compiler.is_compiling() and len(options) == 1:
        assume(options[0][1] == expected)
        return options[0]
    if expected is not None:
        fitting = [option for option in options if option[1] == expected]
        if options and not fitting:
            raise ValueError(
                f"'{name}' got {options[0][1]} nodes, but the model's batch has "
                f"{expected}. If the model pools or samples nodes on the way, call "
                "oversquash_ext.nn.FullyAdjacent(conv)(x, batch) there with the current batch."
            )
        return fitting[0] if fitting else (None, expected)  # Some layers need no features.
    if any(count != options[0][1] for _, count in options):
        options = _fitting_the_edges(options, as_edge_index(given.get(edges_name)))
    if not options or any(own is not options[0][0] and n != options[0][1] for own, n in options):
        raise ValueError(
            f"The arguments of '{name}' do not show how many nodes there are. Name its "
            "node features x, or pass batch=... to the model."
        )
    return options[0]


def _row_counts(layer: Any, given: dict[str, Any], edges_name: str) -> list[tuple[Tensor, int]]:
    """Lists each tensor that may hold the nodes, with their number: for each dimension that may."""
    given = {
        name: own[0] if isinstance(own, (tuple, list)) and len(own) == 2 else own
        for name, own in given.items()
    }
    x = given.get("x")
    if isinstance(x, Tensor) and x.dim() > 0:
        check_dense(x, "x")
        found = [x]
    else:
        others = [
            value for name, value in given.items() if name not in (edges_name, *EDGE_ARGUMENTS)
        ]
        found = [value for value in others if isinstance(value, Tensor) and value.dim() > 0]
    node_dim = getattr(layer, "node_dim", 0)
    is_pygs = type(layer).__module__.startswith("torch_geometric.")
    options = []
    for own in found:
        dim = node_dim % own.dim() if -own.dim() <= node_dim < own.dim() else 0
        # A user's layer may reshape its input before it propagates.
        options += [(own, own.size(dim)), *[(own, own.size(0))] * (dim != 0 and not is_pygs)]
    return options


def _fitting_the_edges(
    options: list[tuple[Tensor, int]], edge_index: Tensor | None
) -> list[tuple[Tensor, int]]:
    """Drops the counts that cannot be that of the nodes: 1, and those too small for the edges."""
    options = [option for option in options if option[1] != 1]
    if edge_index is None or edge_index.size(1) == 0 or all(n == options[0][1] for _, n in options):
        return options
    highest = int(edge_index.max())
    return [option for option in options if option[1] > highest]
