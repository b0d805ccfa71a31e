"""Statistics that take several passes over each group."""

from oversquash_ext.torch_scatter.composite.logsumexp import scatter_logsumexp
from oversquash_ext.torch_scatter.composite.softmax import scatter_log_softmax, scatter_softmax
from oversquash_ext.torch_scatter.composite.std import scatter_std

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]
