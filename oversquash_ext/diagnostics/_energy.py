from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oversquash_ext._topology.graph import Graph
from oversquash_ext._topology.matrix import degrees
from oversquash_ext.diagnostics._probe import Probe


def dirichlet_energy(
    model: torch.nn.Module,
    *inputs: Any,
    layers: str | Sequence[str] | None = None,
    by_degree: bool = True,
    symmetrize: bool = False,
    **keywords: Any,
) -> dict[str, float]:
    """How much neighbours differ, in the "input" and after each graph layer, in running order.

    The energy is Σ ‖hᵤ/√(1 + dᵤ) − hᵥ/√(1 + dᵥ)‖² over the edges, divided by Σ ‖hᵥ‖².
    So it lies between 0 and 2, whatever the features' scale. A fall towards 0 is over-smoothing.
    Features that are all zero get 0. A layer's second call is listed as "name#2".

    In a directed graph, d is the in-degree, and a one-way edge counts half. The divisor's terms
    are then weighed by (1 + the mean of in- and out-degree) / (1 + d), which keeps the bounds.

    Args:
        inputs, keywords, symmetrize: as in `jacobian_sensitivity`.
        layers: names of any modules to measure in place of the graph layers.
        by_degree: smooth features grow with √(1 + d) under GCN, but are equal under a mean or
            attention. For those pass False, to get Σ ‖hᵤ − hᵥ‖² over Σ (1 + dᵥ) ‖hᵥ‖².
    """
    probe = Probe(model, inputs, keywords, symmetrize)
    energies, calls = dict[str, float](), Counter[str]()

    def listen(name: str, state: Tensor) -> None:
        calls[name := name or "model"] += 1
        key = name if calls[name] == 1 else f"{name}#{calls[name]}"
        energies[key] = _energy(probe.graph, state, by_degree)

    if probe.is_node_state(probe.x):
        listen("input", probe.x)
    before = len(energies)
    with torch.no_grad():
        probe.run(probe.x.clone(), probe.layers(layers), listen)
    if len(energies) == before:
        raise ValueError("no layer returned a row for each node. Name some with layers=...")
    return energies


def _energy(graph: Graph, state: Tensor, by_degree: bool) -> float:
    heard, (first, second) = 1.0 + degrees(graph.incoming), graph.matrix.nonzero()
    rows = state.detach().cpu().double().unsqueeze(-1).flatten(1).numpy()
    columns = np.ascontiguousarray(rows.T) / (np.sqrt(heard) if by_degree else 1)
    total = (columns**2 @ (heard + 1 + degrees(graph.matrix))).sum()
    roughness = sum(np.square(column[first] - column[second]).sum() for column in columns)
    return float(roughness / total) if total != 0 else 0.0
