"""An adapter for each layer with a fast form, in a file for each family of layers."""

from typing import Any

from oversquash_ext._convert.adapters import (
    attention,
    dense,
    diffusion,
    pairwise,
    pooling,
    relational,
    special,
)
from oversquash_ext._convert.plans import NO_ADAPTER, Adapter
from oversquash_ext._layers.row_maps import qualified_name

# By exact type, since a subclass may change the message.
_ADAPTERS = {
    name: adapter
    for family in (diffusion, pooling, relational, attention, pairwise, dense, special)
    for name, adapter in family.ADAPTERS.items()
}


def adapter_of(layer: Any) -> Adapter:
    return _ADAPTERS.get(qualified_name(type(layer)), NO_ADAPTER)
