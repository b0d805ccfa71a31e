"""Differentiable reductions over graphs, on our CPU and CUDA kernels."""

from oversquash_ext.ops._aggregate import aggregate
from oversquash_ext.ops._scatter import scatter, scatter_sum

__all__ = ["aggregate", "scatter", "scatter_sum"]
