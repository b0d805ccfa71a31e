"""What an adapter is asked, and what it answers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS


class CallSpec(NamedTuple):
    """All that a plan may know of a call: one over listed `edges`, all `pairs`, or both."""

    edges: bool = False
    pairs: bool = False
    self_pairs: bool = False
    two_sets: bool = False  # The pairs join one set of nodes to another.
    has_edge_weight: bool = False  # a tensor, for the listed edges
    has_edge_attr: bool = False
    pair_weight: float | None = None
    pairs_weigh_mean: bool = False  # Each pair weighs 1/n of its graph.
    has_pair_attr: bool = False
    pair_attr_is_zero: bool = True
    relation: int | None = None  # of a `Complete`
    max_pairs: int = DEFAULT_MAX_PAIRS
    has_samples: bool = False  # x is [..., N, d]
    is_small: bool = False  # See `Adapter.has_small_form`.
    return_attention_weights: bool | None = None
    add_loop: bool = True  # of the dense layers


class Plan(NamedTuple):
    """A fast form, with what `explain` and the docs say about it.

    `run(layer, x, graph, **inputs)` gets those inputs that `arguments` names: the call's own, or
    `pair_attr`, one row of features for all pairs. It holds neither the layer nor any tensor.
    """

    run: Callable[..., Tensor] | None
    method: str
    cost: str = "n d"
    on_edges: str = "fused aggregation"
    arguments: tuple[str, ...] = ()
    then: str | None = None  # a child that takes the result, in the layout of the layer's input
    takes_bipartite: bool = False
    makes_nodes_equal: bool = False
    unused: tuple[str, ...] = ()
    on_cached_graph: bool = False  # It runs on the graph that the layer kept, not on the call's.
    saves_input: bool = False  # for the backward pass
    only_if_small: bool = False  # On many real edges, the layer's own code lowers to less work.
    weighs_pairs: bool = False  # It honours `CallSpec.pairs_weigh_mean`.


class Unsupported(NamedTuple):
    """Why a call has no fast form, and so runs the layer's own `forward`."""

    reason: str


# What a call ran: a fast form, the layer's code as it was lowered, or that code as it is.
Route = Plan | Unsupported


def stated_edge_width(layer: Any, node_width: int) -> int | None:
    return getattr(layer, "edge_dim", None)


def _one_step(layer: Any) -> int:
    return 1


class Adapter(NamedTuple):
    """Plans the calls of one class of layer. `plan` raises if its `forward` cannot serve either.

    Users hook and replace a layer's children. A fast form calls those in `calls_as_is` just as the
    layer does, so they may be anything. `plan` itself vets those in `inspects`. Any other child
    must be a plain linear map, or one of PyG's aggregations.
    """

    plan: Callable[[Any, CallSpec], Plan | Unsupported]
    calls_as_is: tuple[str, ...] = ()
    inspects: tuple[str, ...] = ()
    # The width of the layer's edge features, given that of its node features.
    edge_width: Callable[[Any, int], int | None] = stated_edge_width
    edge_attr_is_optional: bool = False
    is_dense: bool = False
    steps: Callable[[Any], int] = _one_step  # how often a call propagates
    takes_real_steps: bool = False  # Its fast form takes `real`, a `RealSteps`.
    # On real edges, it leaves the layer to its own code, but for a call that `is_small`: an eager
    # one on the CPU, too small to lower, with only x, edge_index and a matrix of edge features.
    has_small_form: bool = False


UNKNOWN_CLASS = Unsupported("no fast form is known for this class")
NO_ADAPTER = Adapter(lambda layer, spec: UNKNOWN_CLASS)
