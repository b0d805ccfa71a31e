"""Fully-adjacent graph layers and fast aggregation kernels for PyTorch."""

from oversquash_ext import nn, ops
from oversquash_ext._native import __version__
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.pyg import fully_adjacent

__all__ = ["Adjacency", "Complete", "__version__", "fully_adjacent", "nn", "ops"]
