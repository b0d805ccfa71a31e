"""Measures over-squashing in a graph, in a model, and in the paper's trees.

An edge goes from source to target, as messages do; weights, self loops and repeats do not count.
`symmetrize=True` reads every edge as going both ways. Without it, a measure of undirected graphs
raises a `ValueError` for an edge that lacks its reverse.

`edge_index` is [2, E], `batch` is [N], the graph of each node, and `pairs` is [2, P]. Results are
float64, on the device of `edge_index`.
"""

from oversquash_ext.diagnostics._curvature import balanced_forman_curvature
from oversquash_ext.diagnostics._distances import diameter, receptive_field, under_reaching
from oversquash_ext.diagnostics._energy import dirichlet_energy
from oversquash_ext.diagnostics._estimate import Estimate
from oversquash_ext.diagnostics._propagation import source_share
from oversquash_ext.diagnostics._resistance import commute_time, effective_resistance
from oversquash_ext.diagnostics._sensitivity import jacobian_sensitivity
from oversquash_ext.diagnostics._spectral_gap import spectral_gap
from oversquash_ext.diagnostics._trees import leaf_share, min_hidden_size

__all__ = [
    "Estimate",
    "balanced_forman_curvature",
    "commute_time",
    "diameter",
    "dirichlet_energy",
    "effective_resistance",
    "jacobian_sensitivity",
    "leaf_share",
    "min_hidden_size",
    "receptive_field",
    "source_share",
    "spectral_gap",
    "under_reaching",
]
