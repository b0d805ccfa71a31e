"""Changes existing models in place. Nothing here imports PyG: its layers are known by name."""

from oversquash_ext.nn._adapters import ADAPTERS
from oversquash_ext.pyg import _attention_layers, _pooling_layers
from oversquash_ext.pyg._fully_adjacent import fully_adjacent

ADAPTERS.update(_pooling_layers.ADAPTERS | _attention_layers.ADAPTERS)

__all__ = ["fully_adjacent"]
