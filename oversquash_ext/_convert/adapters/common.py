"""What the families of adapters share."""

from oversquash_ext._convert.plans import Adapter, CallSpec, Unsupported
from oversquash_ext._layers.row_maps import qualified_name

POOL = "pool, broadcast, add the node's own term"
QUADRATIC = "n² d time, n d memory"
OWN_MESSAGES = Unsupported("each edge has a message of its own")
REVERSED = Unsupported("with flow='target_to_source' it swaps the roles of its two ends")


def register_adapter(pygs: str, adapter: Adapter, ours: type | None = None) -> dict[str, Adapter]:
    """Returns the entries for a class within torch_geometric.nn.conv, and for our twin of it."""
    names = [f"torch_geometric.nn.conv.{pygs}", *([] if ours is None else [qualified_name(ours)])]
    return dict.fromkeys(names, adapter)


def shares_one_row(spec: CallSpec) -> bool:
    """Whether all nodes of a graph have the same sources."""
    return spec.pairs and spec.self_pairs and not spec.edges
