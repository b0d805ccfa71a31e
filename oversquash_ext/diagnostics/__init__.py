"""Measures over-squashing in a graph, in a model, and in the paper's trees.

An edge goes from source to target, as messages do, so an undirected graph lists each edge both
ways or needs `symmetrize=True`. Weights, self loops and repeats do not count. The work is done on
the CPU with SciPy. Results are float64, on the device of `edge_index`, and a graph without nodes
gets zeros.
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
