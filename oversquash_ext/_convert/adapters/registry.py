"""Names the classes that an adapter serves, and checks what all of PyG's layers have in common."""

from collections.abc import Callable
from typing import Any

from oversquash_ext._convert.plans import Adapter, Case, Plan
from oversquash_ext._layers.layer import qualified_name

POOL = "pool, broadcast, add the node's own term"
OWN_MESSAGES = "each edge has a message of its own"
REVERSED = "with flow='target_to_source' it swaps the roles of its two ends"

_STEPS = ("propagate", "message", "aggregate", "edge_update")


def serve(
    pygs: str, plan: Callable[[Any, Case], Plan | str], ours: type | None = None, **traits: Any
) -> dict[str, Adapter]:
    """`pygs` is a class within torch_geometric.nn.conv, and `ours` its twin if there is one."""
    adapters = {} if ours is None else {qualified_name(ours): Adapter(plan, **traits)}

    def unless_customised(layer: Any, case: Case) -> Plan | str:
        planned = plan(layer, case)
        return _customisation(layer) or planned

    return adapters | {f"torch_geometric.nn.conv.{pygs}": Adapter(unless_customised, **traits)}


def _customisation(layer: Any) -> str | None:
    """What the user did to this instance that a fast form would pass over."""
    for step in _STEPS:
        if getattr(layer, f"_{step}_forward_pre_hooks") or getattr(layer, f"_{step}_forward_hooks"):
            return f"it has a hook on {step}"
    for method in ("message", "aggregate", "update", "edge_update"):
        if method in layer.__dict__:
            return f"its {method} was replaced"
    if layer.explain:
        return "an explainer masks its edges"
    return None if layer.node_dim in (0, -2) else f"it has node_dim={layer.node_dim}"


def shares_one_row(case: Case) -> bool:
    """Whether all nodes of a graph have the same sources."""
    return case.pairs and case.self_pairs and not case.edges
