"""Which layers have a fast form, and when. `oversquash_ext.pyg` fills the table."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._layers.layer import qualified_name
from oversquash_ext._layers.neighbours import Weight, is_linear
from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS


class Case(NamedTuple):
    """One call of a layer: over listed `edges`, over all `pairs`, or over both."""

    options: Mapping[str, Any]  # the call's arguments, by name
    edges: bool = False
    pairs: bool = False
    self_pairs: bool = False
    weight: Weight = None
    edge_attr: Tensor | None = None
    pair_attr: Tensor | None = None  # one row for all pairs
    pair_attr_is_zero: bool = True
    relation: int | None = None  # of a `Complete`
    max_pairs: int = DEFAULT_MAX_PAIRS


class Plan(NamedTuple):
    """A fast form, with what `explain` and the docs say about it."""

    run: Callable[[Any, Any], Tensor]  # takes the node features and the graph
    method: str
    cost: str = "n d"
    on_edges: str = "fused aggregation"
    takes_bipartite: bool = False
    makes_nodes_equal: bool = False
    unused: tuple[str, ...] = ()
    edge_index: Tensor | None = None  # to run on, in place of the one in the call
    keeps_input: bool = False  # for the backward pass, even with a sum or a mean


def run_plan(layer: Any, case: Case, plan: Plan, x: Any, graph: Any) -> Tensor:
    """Where PyG keeps gathered rows for backward, we keep a copy, so `x += layer(x)` works."""
    only_sums = is_linear(getattr(layer, "aggr", "sum"))
    learns_weights = isinstance(case.weight, Tensor) and case.weight.requires_grad
    if torch.is_grad_enabled() and (plan.keeps_input or learns_weights or not only_sums):
        x = x.clone() if isinstance(x, Tensor) else tuple(end.clone() for end in x)
    return plan.run(x, graph)


def stated_edge_width(layer: Any, node_width: int) -> int | None:
    return getattr(layer, "edge_dim", None)


class Adapter(NamedTuple):
    """Is asked at each call, so a layer's options may change at any time."""

    # Gives a plan, or the reason why there is none. Raises if explicit edges cannot serve either.
    plan: Callable[[Any, Case], Plan | str]
    # The width of the layer's edge features, given that of its node features.
    edge_width: Callable[[Any, int], int | None] = stated_edge_width
    edge_attr_is_optional: bool = False
    is_dense: bool = False


# By exact type, since a subclass may change the message.
ADAPTERS: dict[str, Adapter] = {}
UNKNOWN = Adapter(lambda layer, case: "no fast form is known for this class")


def adapter_of(layer: Any) -> Adapter:
    return ADAPTERS.get(qualified_name(type(layer)), UNKNOWN)
