"""An adapter for each layer with a fast form, in a file for each family of layers."""

from oversquash_ext._convert.adapters import (
    attention,
    dense,
    diffusion,
    pairwise,
    pooling,
    relational,
    special,
)

ADAPTERS = {
    name: adapter
    for family in (diffusion, pooling, relational, attention, pairwise, dense, special)
    for name, adapter in family.ADAPTERS.items()
}
