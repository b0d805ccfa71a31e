"""Rewrites a layer's arguments so that they describe all pairs."""

from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.arguments import (
    EDGE_ARGUMENTS,
    Call,
    LayerSignature,
    is_edge_index,
    lists_edges,
)
from oversquash_ext._convert.call import Bound
from oversquash_ext._convert.lazy_edges.forms import leaves_of
from oversquash_ext._convert.lazy_edges.scope import Scope
from oversquash_ext._convert.lazy_edges.tensor import LazyTensor, Storage
from oversquash_ext._convert.padded.padding import Padding
from oversquash_ext._convert.pair_edges import LazyPairs, ListedPairs
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.plans import NO_ADAPTER
from oversquash_ext._convert.rules import RULES
from oversquash_ext._layers.added_loops import refuse_loops_across_graphs
from oversquash_ext._layers.layer import is_reversed, keep_in_backward
from oversquash_ext._layers.relations import pair_relation
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs


class Pairs(NamedTuple):
    """What one call runs on.

    Between two sets, `graph` is in the direction of the messages, and so are its real edges.
    """

    graph: Complete | EdgesAndPairs
    edge_attr: float | Tensor | None  # as the user chose it
    padding: Padding | None = None  # of a dense layer's input
    typed: Adjacency | None = None  # the caller's own graph, if the layer must see its edge types

    @property
    def complete(self) -> Complete:
        return self.graph if isinstance(self.graph, Complete) else self.graph.pairs

    def is_like(self, other: "Pairs") -> bool:
        """Whether two calls of one layer in a pass ran on the same graph."""
        mine, theirs = self.complete, other.complete
        is_same_batch = mine._host_ptrs is theirs._host_ptrs or (
            mine.is_bipartite == theirs.is_bipartite
            and all(map(torch.equal, mine._ends, theirs._ends))
        )
        edges = [getattr(pairs.graph, "edges", None) for pairs in (self, other)]
        return is_same_batch and edges[0] is edges[1]


def _may_add_loops(layer: Any, is_watched: bool) -> bool:
    """On lazy edges, the rules see what the layer's parts add to them."""
    parts = [layer] if is_watched else layer.modules()
    return any(getattr(part, "add_self_loops", False) is True for part in parts)


class PairArguments:
    """Makes the per-edge arguments of one layer. `label` names it in messages."""

    def __init__(self, signature: LayerSignature, values: PairValues, label: str) -> None:
        self.signature, self.values, self.label = signature, values, label

    def takes(self, name: str, given: dict[str, Any]) -> bool:
        """Whether the model hands this argument over, or the user chose it for the pairs."""
        chosen = getattr(self.values, name) is not None and name in self.signature.names
        if chosen and given and name in self.signature.fields and name not in given:
            raise ValueError(f"{name} was set, but the Data that {self.label} got has none")
        return chosen or given.get(name) is not None

    def gets_attr(self, layer: Any, given: dict[str, Any]) -> bool:
        if self.takes("edge_attr", given):
            return True
        if "edge_attr" not in self.signature.names:
            return False
        adapter = adapter_of(layer)
        # A model that calls a layer of its own without edge features knows that it needs none.
        if adapter.edge_attr_is_optional or (
            adapter is NO_ADAPTER and self.signature.edges in given
        ):
            return False
        return "edge_attr" in self.signature.required or adapter.edge_width(layer, 1) is not None

    def _floats(self, given: dict[str, Any], pairs: Pairs) -> Tensor:
        """Returns a tensor with the dtype and device in which the layer computes."""
        x = given.get(self.signature.nodes or "x")
        for value in (*(x if isinstance(x, (tuple, list)) else [x]), *given.values()):
            if isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 0:
                return value
        return torch.zeros(1, device=pairs.graph.device)

    def attr_row(self, layer: Any, given: dict[str, Any], pairs: Pairs) -> Tensor:
        like = self._floats(given, pairs)
        return self.values.attr_row(layer, pairs.edge_attr, given.get("edge_attr"), like)

    def with_pairs(self, layer: Any, bound: Bound, is_lazy: bool) -> tuple[Call, Scope | None]:
        """Returns the call with all pairs for its edges, and their values for the edges' own.

        If they are lazy, it returns their scope too.
        """
        given, graph, complete = bound.call.arguments, bound.source.graph, bound.source.complete
        scope = None
        if is_lazy:
            nodes = max(complete.num_sources, complete.num_targets)
            scope = Scope(RULES, graph.device, self.label, self.values.max_pairs, nodes)
        name = self.signature.edges_in(bound.call)
        call = self._without_unknown_rows(bound.call, name, complete, scope)
        if complete.is_bipartite and _may_add_loops(layer, is_watched=scope is not None):
            refuse_loops_across_graphs(complete, self.label)
        weighs_sums = self.weighs_sums(given)
        if scope is not None and complete._count_pairs() > 0:
            edges: Any = LazyPairs(scope, graph, is_reversed(layer), weighs_sums)
        elif weighs_sums and scope is None:
            raise ValueError(
                f"{self.label} takes no edge_weight, so edge_weight='mean' cannot reach it under "
                "torch.func, torch.export, forward-mode derivatives or fullgraph=True. Give the "
                "layer an edge_weight argument."
            )
        else:
            edges = ListedPairs(layer, graph, self.values.max_pairs, self.label)
        changes = {name: edges.edge_index()}
        for own, row in self._rows(layer, bound, name).items():
            real = given.get(own)
            if bound.spec.edges and real is None:
                real = self._of_real_edges(own, row, graph)
            elif not bound.spec.edges:
                row, real = keep_in_backward(row, leaves_of(real)), None
            is_mean = own == "edge_weight" and self.values.is_mean
            changes[own] = edges.per_edge(row, real, is_mean)
        return call.changed(changes), scope

    def weighs_sums(self, given: dict[str, Any]) -> bool:
        """Whether the layer's reductions must weigh the pairs, since no argument can."""
        is_held = "edge_weight" in self.signature.fields
        takes_weights = "edge_weight" in (given if is_held else self.signature.names)
        return self.values.is_mean and not takes_weights

    def _rows(self, layer: Any, bound: Bound, edges_name: str) -> dict[str, Tensor]:
        """Returns the one row that all pairs get, for each per-edge argument."""
        given, pairs, rows = bound.call.arguments, bound.source, {}
        if bound.spec.has_pair_attr:
            rows["edge_attr"] = self.attr_row(layer, given, pairs)
        is_weighed = self.values.is_mean and not self.weighs_sums(given)
        if (
            is_weighed
            or self.takes("edge_weight", given)
            or "edge_weight" in self.signature.required
        ):
            like = self._floats(given, pairs)
            rows["edge_weight"] = self.values.weight_row(given.get("edge_weight"), like)
        # Without an edge_index in the call, nothing shows that the layer can do without types.
        has_tensor = isinstance(given.get(edges_name), Tensor)
        if self.takes("edge_type", given) or (
            "edge_type" in self.signature.names and not has_tensor
        ):
            chosen = pairs.graph.pair_type if bound.spec.edges else self.values.edge_type
            relation = pair_relation(layer, chosen, beside_edges=bound.spec.edges)
            rows["edge_type"] = torch.full((1,), relation, device=pairs.graph.device)
        return rows

    def _of_real_edges(self, name: str, row: Tensor, graph: EdgesAndPairs) -> Tensor:
        if name == "edge_attr":
            raise ValueError(
                f"{self.label} needs edge_attr for the real edges too. Hand it to the layer in a "
                "model, and use fully_adjacent(model, keep_edges=True)."
            )
        if name == "edge_type" and (edge_type := graph.edges.edge_type) is not None:
            return edge_type
        return row.new_full((graph.edges.num_edges,), int(name == "edge_weight"))

    def _without_unknown_rows(
        self, call: Call, edges_name: str, pairs: Complete, scope: Scope | None
    ) -> Call:
        """Refuses per-edge arguments whose value for the pairs is unknown.

        Such a field of a Data is refused only if it is read: the layer may just write it anew.
        """
        given, real, packing = call.arguments, call.arguments.get(edges_name), call.packing
        if not (real is None or lists_edges(real) or isinstance(real, (Complete, EdgesAndPairs))):
            raise TypeError(
                f"{self.label} has no fast form, so its argument '{edges_name}' must be an integer "
                "edge_index of shape [2, E], and no sparse or dense matrix. If your own layer "
                "takes an adjacency matrix, name that argument adj."
            )
        if not isinstance(real, Tensor) or torch.compiler.is_compiling():  # It may not know sizes.
            return call
        data: Any = None if packing is None else given.get(packing.holder)
        keys = self.signature.mentions.intersection(data.keys()) if hasattr(data, "keys") else ()
        unreadable, of_nodes = {}, (1, pairs.num_sources, pairs.num_targets)
        for name, value in ({key: getattr(data, key) for key in sorted(keys)} | given).items():
            if (
                name in (*EDGE_ARGUMENTS, "x")
                or not isinstance(value, Tensor)
                or is_edge_index(value)
            ):
                continue
            if value.shape[:1] == real.shape[1:] and real.size(1) not in of_nodes:
                refuse = partial(self._refuse, name)
                if name in given or scope is None:
                    self._refuse(name)
                unreadable[name] = LazyTensor.of(
                    scope, Storage(refuse), None, value.shape, value.dtype
                )
        if packing is None or not unreadable:
            return call
        return Call(
            given | unreadable, call.positional, packing._replace(held=(*packing.held, *unreadable))
        )

    def _refuse(self, name: str) -> NoReturn:
        raise ValueError(
            f"{self.label} takes '{name}' with a row for each edge, and its value for the new "
            "pairs is unknown. Name that argument edge_weight, edge_attr or edge_type."
        )
