"""Fully-adjacent graph layers and fast aggregation kernels for PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from oversquash_ext import nn, ops
from oversquash_ext._convert.api import accelerate, fully_adjacent, restore
from oversquash_ext._convert.explain import explain
from oversquash_ext._convert.given_batch import graphs
from oversquash_ext._convert.inspection.api import attention_weights
from oversquash_ext._native import __version__
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs

if TYPE_CHECKING:
    from oversquash_ext import diagnostics, rewiring

__all__ = [
    "Adjacency",
    "Complete",
    "EdgesAndPairs",
    "__version__",
    "accelerate",
    "attention_weights",
    "diagnostics",
    "explain",
    "fully_adjacent",
    "graphs",
    "nn",
    "ops",
    "restore",
    "rewiring",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("diagnostics", "rewiring"):  # They load SciPy, which training does not need.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
