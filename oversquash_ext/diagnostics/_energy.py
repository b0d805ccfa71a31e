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
    """Measures how much neighbours differ after each layer. A fall towards 0 is over-smoothing.

    The energy is Σ ‖hᵤ/√(1 + dᵤ) − hᵥ/√(1 + dᵥ)‖² over the edges, divided by Σ ‖hᵥ‖².
    So it lies between 0 and 2, whatever the features' scale. Features that are all zero get 0.

    In a directed graph, d is the in-degree, and a one-way edge counts half. The divisor's terms
    are then weighed by (1 + the mean of in- and out-degree) / (1 + d), which keeps the bounds.

    Args:
        model: a PyG or `ox.nn` model. A copy of it runs, in evaluation mode.
        *inputs: the model's own: `x` [N, C], `edge_index` [2, E] and so on, or a PyG `Data`.
        layers: names of any modules to measure in place of the graph layers, such as the norm
            after a residual connection.
        by_degree: smooth features grow with √(1 + d) under GCN, but are equal under a mean or
            attention. For those pass False, to get Σ ‖hᵤ − hᵥ‖² over Σ (1 + dᵥ) ‖hᵥ‖².
        symmetrize: read every edge as going both ways.
        **keywords: the model's own.

    Returns:
        The energy of the "input" and of each layer's output, by name, in running order. A second
            call is "name#2". Outputs without a row for each node are left out.

    Examples:
        >>> edge, x = torch.tensor([[0, 1], [1, 0]]), torch.tensor([[3.0], [1.0]])
        >>> energies = ox.diagnostics.dirichlet_energy(ox.nn.GCNConv(1, 4), x, edge)
        >>> {name: round(energy, 3) for name, energy in energies.items()}
        {'input': 0.2, 'model': 0.0}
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
