"""The variants of a user's model: each changes the model, the graphs, or both."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from oversquash_ext._common.errors import UserError
from oversquash_ext._convert.api import fully_adjacent
from oversquash_ext._convert.find_layers import find_graph_layers, last_layers
from oversquash_ext._convert.steps.layouts import LayerSteps
from oversquash_ext._tools.compare.config import (
    BASE,
    FA_FORMS,
    GIN_ONLY,
    NAMES,
    REWIRINGS,
    CompareConfig,
)
from oversquash_ext._tools.compare.pyg_graphs import Graphs
from oversquash_ext._tools.compare.tracing import layer_runs
from oversquash_ext._tools.compare.virtual_node import WithVirtualNode


@dataclass(frozen=True)
class Variant:
    """A variant of your own for `compare`: another model, other graphs, or both.

    Args:
        name: as the result shows it.
        make_model: takes the place of the `make_model` that `compare` was given.
        change_model: gets each fresh model, and returns another or changes it in place.
        transform: gets a copy of each graph, once, and returns the graph to use. It must keep `y`.
            If the nodes have labels, any new nodes come last, and are not scored.

    Examples:
        >>> first = ox.Variant("FA first", change_model=lambda net: ox.fully_adjacent(net, "conv1"))
        >>> rewired = ox.Variant("3 edges", transform=ox.rewiring.FoSR(3))
        >>> variants = ["fa", first, rewired]  # For compare(..., variants=variants).
    """

    name: str
    _: KW_ONLY
    make_model: Callable[[], Module] | None = None
    change_model: Callable[[Any], Module | None] | None = None
    transform: Callable[[Any], Any] | None = None


def by_name(wanted: Iterable[str | Variant] | str | Variant) -> dict[str, Variant | None]:
    """Plain comes first. A built-in variant is None."""
    found: dict[str, Variant | None] = {BASE: None}
    for own in [wanted] if isinstance(wanted, str | Variant) else wanted:
        if isinstance(own, Variant):
            if not isinstance(own.name, str) or not own.name.isprintable() or not own.name.strip():
                raise UserError(f"a variant's name must be one line of text, not {own.name!r}")
            if own.name in found or (own.name in NAMES and own.name not in GIN_ONLY):
                raise UserError(f"the name {own.name!r} is taken; give your variant another")
            found[own.name] = own
        elif not isinstance(own, str) or (name := own.lower().replace("_", "-")) not in NAMES:
            names = ", ".join(name for name in NAMES if name not in GIN_ONLY)
            raise UserError(f"there is no variant {own!r}. Choose from {names}, or make a Variant.")
        elif name in GIN_ONLY:
            raise UserError(
                f"{name} builds another model, which only you can do for yours. In Python, pass "
                f"ox.Variant({name!r}, make_model=...)."
            )
        else:
            found[name] = None
    return found


def changed_model(name: str, model: Module, example: Callable[[], Any]) -> Module:
    """Applies a built-in variant. `example` makes a batch for a dry run."""
    if name != "virtual-node" and name not in FA_FORMS:
        return model
    if name == "virtual-node":
        return WithVirtualNode(model, _served(model, example()))
    if "" in find_graph_layers(model):  # It passes messages in its own forward.
        model = _Holder(model)
    calls, is_inline = (
        Counter(run.name for run in layer_runs(model, example())),
        isinstance(model, _Holder),
    )
    if not calls:
        raise UserError(
            "the model runs no module that takes an edge_index and reduces over it. Put its last "
            "step of message passing in such a module"
        )
    form, steps = FA_FORMS[name], None
    if form.is_everywhere:
        names = list(calls)
    else:
        names = last_layers(model, layers := find_graph_layers(model), example())
        counts = (
            calls[own] * (LayerSteps(layers[own]).known_count(layers[own]) or 1) for own in names
        )
        steps = -1 if is_inline or max(counts) > 1 else None  # Tied weights, or such as APPNP.
    return fully_adjacent(
        model,
        names,
        steps=steps,
        example=None if steps is None else example(),
        keep_edges=form.keeps_edges,
        self_pairs=not form.keeps_edges,
        edge_weight="mean" if form.is_mean else None,
    )


class _Holder(Module):
    """Makes a whole model a layer that has a name."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> Any:
        return self.model(batch)


def _served(model: Module, batch: Any) -> dict[str, Tensor]:
    """The layers after which a virtual node can act, and what they return."""
    _check_homogeneous(batch)
    runs = layer_runs(model, batch)
    return {
        run.name: run.nodes
        for run in runs[:-1] or runs
        if run.nodes is not None and len(run.nodes) == batch.num_nodes
    }


def virtual_node_in_data(model: Module, batch: Any) -> Variant | None:
    """One more node in each graph, for a model with no layer after which a virtual one can act."""
    from torch_geometric.transforms import VirtualNode

    def joined(graph: Any) -> Any:
        return _rewired(VirtualNode(), graph).update({"y": graph.y})

    return None if _served(model, batch) else Variant("virtual-node", transform=joined)


def rewiring_of(name: str, graphs: Graphs, config: CompareConfig) -> Callable[[Any], Any] | None:
    if name not in REWIRINGS:
        return None
    from oversquash_ext.rewiring import SDRF, Expander, FoSR  # Slow to import.

    _check_homogeneous(graphs.graphs[0])
    makers: dict[str, Any] = {
        "fosr": partial(FoSR, config.added_edges),
        "sdrf": partial(SDRF, config.added_edges),
        "expander": Expander,
    }
    return partial(_rewired, makers[name](seed=config.seed, edge_attrs=graphs.edge_attrs()))


def _rewired(rewire: Callable[[Any], Any], graph: Any) -> Any:
    """The model has no weights for a new relation, so the new edges join relation 0."""
    types = graph.to_dict().get("edge_type")
    del graph.edge_type
    rewired = rewire(graph)
    del rewired.edge_type
    if types is not None:
        rewired.edge_type = types.new_zeros(rewired.num_edges, *types.shape[1:])
        rewired.edge_type[: len(types)] = types
    return rewired


def _check_homogeneous(graph: Any) -> None:
    if hasattr(graph, "edge_types"):
        raise UserError("the graphs are heterogeneous")
