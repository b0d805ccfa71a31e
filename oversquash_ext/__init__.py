"""Fully-adjacent graph layers and fast aggregation kernels for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from oversquash_ext import nn, ops, torch_scatter
from oversquash_ext._convert.api import accelerate, fully_adjacent, restore
from oversquash_ext._convert.explain import explain
from oversquash_ext._convert.given_batch import graphs
from oversquash_ext._convert.inspection.api import attention_weights
from oversquash_ext._native import __version__
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs

__all__ = [
    "Adjacency",
    "Benchmark",
    "Comparison",
    "Complete",
    "Diagnosis",
    "EdgesAndPairs",
    "Variant",
    "__version__",
    "accelerate",
    "attention_weights",
    "benchmark",
    "compare",
    "diagnose",
    "diagnostics",
    "explain",
    "fully_adjacent",
    "graphs",
    "load",
    "nn",
    "ops",
    "restore",
    "rewiring",
    "save",
    "torch_scatter",
]

# These load libraries, such as SciPy, that training does not need.
# Each name is listed with its module.
_LAZY_MODULES = ("diagnostics", "rewiring")
_LAZY_FUNCTIONS = {
    "Benchmark": "_tools.benchmark.result",
    "Comparison": "_tools.compare.result",
    "Diagnosis": "_tools.diagnose.diagnosis",
    "Variant": "_tools.compare.variants",
    "benchmark": "_tools.benchmark.api",
    "compare": "_tools.compare.api",
    "diagnose": "_tools.diagnose.api",
    "load": "_tools.saving.api",
    "save": "_tools.saving.api",
}

if TYPE_CHECKING:
    from oversquash_ext import diagnostics, rewiring
    from oversquash_ext._tools.benchmark.api import benchmark
    from oversquash_ext._tools.benchmark.result import Benchmark
    from oversquash_ext._tools.compare.api import compare
    from oversquash_ext._tools.compare.result import Comparison
    from oversquash_ext._tools.compare.variants import Variant
    from oversquash_ext._tools.diagnose.api import diagnose
    from oversquash_ext._tools.diagnose.diagnosis import Diagnosis
    from oversquash_ext._tools.saving.api import load, save
else:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _LAZY_FUNCTIONS:
            return getattr(importlib.import_module(f"{__name__}.{_LAZY_FUNCTIONS[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
