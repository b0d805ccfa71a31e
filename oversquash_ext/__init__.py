"""Fully-adjacent graph layers and fast aggregation kernels for PyTorch."""

from oversquash_ext import nn, ops
from oversquash_ext._native import __version__
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.pyg import accelerate, explain, fully_adjacent, restore

__all__ = [
    "Adjacency",
    "Complete",
    "EdgesAndPairs",
    "__version__",
    "accelerate",
    "explain",
    "fully_adjacent",
    "nn",
    "ops",
    "restore",
]
