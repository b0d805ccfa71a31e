"""Changes existing models in place. Nothing here imports PyG: its layers are known by name."""

from oversquash_ext._convert import adapters
from oversquash_ext._convert.accelerate import accelerate
from oversquash_ext._convert.api import fully_adjacent
from oversquash_ext._convert.explain import explain
from oversquash_ext._convert.plans import ADAPTERS
from oversquash_ext._convert.restore import restore

ADAPTERS.update(adapters.ADAPTERS)

__all__ = ["accelerate", "explain", "fully_adjacent", "restore"]
