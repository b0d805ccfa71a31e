"""Differentiable reductions and attention over graphs, on our CPU and CUDA kernels."""

from oversquash_ext.ops._aggregate import aggregate
from oversquash_ext.ops._attention import dot_attention, gat_attention, gatv2_attention
from oversquash_ext.ops._film_sum import film_sum
from oversquash_ext.ops._messages import MessageTerm, aggregate_messages, edge_messages
from oversquash_ext.ops._radial_attention import radial_attention
from oversquash_ext.ops._scatter import scatter, scatter_sum

__all__ = [
    "MessageTerm",
    "aggregate",
    "aggregate_messages",
    "dot_attention",
    "edge_messages",
    "film_sum",
    "gat_attention",
    "gatv2_attention",
    "radial_attention",
    "scatter",
    "scatter_sum",
]
