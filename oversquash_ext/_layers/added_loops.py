"""Keeps the self loops that a layer adds between two sets of nodes from joining two graphs."""

from oversquash_ext._compat.tracing import assert_on_device, is_traced
from oversquash_ext.graph import Complete
from oversquash_ext.graph._transfers import is_capturing


def refuse_loops_across_graphs(pairs: Complete, user: str) -> None:
    """Between two sets, PyG's loops join source i to target i, whichever graphs those are in."""
    if not pairs.is_bipartite:
        return
    count = min(pairs.num_sources, pairs.num_targets)
    sources, targets = (
        end.segment_of.narrow(0, 0, count) for end in (pairs._sources, pairs._targets)
    )
    message = (
        f"{user} adds self loops, which between two sets of nodes join source i to target i, and "
        "in this batch those are in different graphs. Build the layer with add_self_loops=False."
    )
    if is_traced() or is_capturing(pairs.device):
        assert_on_device((sources == targets).all(), message)
    elif pairs.num_graphs > 1 and not sources.equal(targets):
        raise ValueError(message)
