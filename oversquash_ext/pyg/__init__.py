"""Changes existing models in place. Nothing here imports PyG: its layers are known by name."""

from oversquash_ext.nn._adapters import ADAPTERS
from oversquash_ext.pyg import _families
from oversquash_ext.pyg._accelerate import accelerate
from oversquash_ext.pyg._explain import explain
from oversquash_ext.pyg._fully_adjacent import fully_adjacent
from oversquash_ext.pyg._restore import restore

ADAPTERS.update(_families.ADAPTERS)

__all__ = ["accelerate", "explain", "fully_adjacent", "restore"]
