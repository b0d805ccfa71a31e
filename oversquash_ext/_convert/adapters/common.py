"""What the families of adapters share."""

from functools import partial
from typing import Any

from torch import Tensor

from oversquash_ext._convert.plans import Adapter, CallSpec, Plan, Unsupported
from oversquash_ext._layers.neighbours import Graph, PairWeight
from oversquash_ext._layers.row_maps import qualified_name
from oversquash_ext.graph import EdgesAndPairs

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


def pair_weight(spec: CallSpec) -> PairWeight | None:
    """Returns the pairs' weight, where the call's `edge_weight` alone cannot say it."""
    if spec.pairs_weigh_mean:
        return PairWeight("mean")
    return PairWeight(spec.pair_weight) if spec.edges and spec.pair_weight is not None else None


def with_pair_weight(plan: Plan, spec: CallSpec) -> Plan:
    """Adds the pairs' weight to the `edge_weight` that the plan is run with."""
    weight = pair_weight(spec)
    run = plan.run if weight is None else partial(_run_weighed, plan.run, weight.value)
    return plan._replace(run=run, weighs_pairs=True)


def _run_weighed(
    run: Any, value: Any, layer: Any, x: Any, graph: Graph, edge_weight: Any, **inputs: Any
) -> Tensor:
    listed = edge_weight if isinstance(graph, EdgesAndPairs) else None
    if isinstance(listed, Tensor) and listed.dim() == 2:  # PyG also takes a column.
        listed = listed.squeeze(1)
    return run(layer, x, graph, edge_weight=PairWeight(value, listed), **inputs)
