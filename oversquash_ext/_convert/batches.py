"""Finds the `batch` that describes a fully-adjacent layer's nodes, or refuses."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import is_traced, record
from oversquash_ext._convert.arguments import Call, Signature, as_edge_index, is_index, lists_edges
from oversquash_ext._convert.given_batch import Block
from oversquash_ext._convert.pass_graphs import PassGraphs, graph_of_each_node
from oversquash_ext.graph import Complete
from oversquash_ext.graph._crossing import CrossingCheck

_EDGE_NAMES = ("edge_index", "edges", "adj_t", "adj")
NEEDS_BATCH = (
    "The fully-adjacent layer needs the graph of each node, to keep graphs apart. Call "
    "model(..., batch=data.batch), or batch_dict=... for several node types. Or hand the model a "
    "Batch, or run any method under `with oversquash_ext.graphs(batch):`. If the input is always "
    "one whole graph, say so with "
    "fully_adjacent(model, single_graph=True). On a sampled mini-batch, that option joins the "
    "nodes that happen to be sampled together, so a node's prediction depends on its batch: see "
    "docs/placement.md#sampled-mini-batches."
)


class BatchRules(NamedTuple):
    """What a changed model asks of each call."""

    needs_batch: bool
    takes_mask: bool
    check_batch: bool
    single_graph: bool

    @property
    def keywords(self) -> tuple[str, ...]:
        """Those that the model accepts, whatever its `forward` takes."""
        return ("batch", "batch_dict", "mask") if self.takes_mask else ("batch", "batch_dict")


class Candidate(NamedTuple):
    """A batch or a mask among the model's arguments, with the edges that came beside it."""

    name: str
    value: Any
    edges: Any


def is_data(value: Any) -> bool:
    return (
        value is not None and not isinstance(value, (Tensor, Complete)) and hasattr(value, "batch")
    )


def without_added(signature: Signature, call: Call, *added: str) -> Call:
    """Drops those keywords that a changed model accepts, and its own `forward` does not."""
    for name in added:
        if name in call.arguments and not (signature.accepts(name) or name in signature.positional):
            kept = {own: value for own, value in call.arguments.items() if own != name}
            call = Call(kept, call.positional)
    return call


def find(arguments: dict[str, Any], name: str) -> list[Candidate]:
    """Finds `batch` or `mask`: the argument of that name, and then that of each `Data`."""
    found = []
    if arguments.get(name) is not None and not is_data(arguments[name]):
        found.append(Candidate(name, arguments[name], _edges_beside(arguments, name, name)))
    for holder, data in arguments.items():
        if is_data(data) and (value := getattr(data, name, None)) is not None:
            edges = getattr(data, "adj" if name == "mask" else "edge_index", None)
            found.append(Candidate(f"{holder}.{name}", value, edges))
    return found


def _edges_beside(arguments: dict[str, Any], name: str, stem: str) -> Any:
    """Finds the edges that are named as `name` is: `other_edges` for `other_batch`."""
    for edges in _EDGE_NAMES:
        if (value := arguments.get(name.replace(stem, edges))) is not None:
            return value
    return None


def _by_type(arguments: dict[str, Any]) -> Mapping[Any, Any] | None:
    """Finds the batch of each node type: an argument, or that of a batch of `HeteroData`."""
    for name in ("batch_dict", "batch"):
        if isinstance(found := arguments.get(name), Mapping) and _are_batches(found.values()):
            return found
    for data in arguments.values():
        if hasattr(data, "node_items"):
            found = {kind: store["batch"] for kind, store in data.node_items() if "batch" in store}
            if found:
                return found
    return None


def _typed_edges(arguments: dict[str, Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each edge type of a heterogeneous model's input, with what is held under it."""
    for value in arguments.values():
        if hasattr(value, "edge_items"):
            yield from ((kind, own) for kind, store in value.edge_items() for own in store.values())
        elif isinstance(value, Mapping):
            yield from (own for own in value.items() if type(own[0]) is tuple and len(own[0]) == 3)


def _are_batches(values: Iterable[Any]) -> bool:
    """Tells them from a loader's whole mini-batch, which people also call `batch`."""
    return all(is_index(own, 1) or isinstance(own, Complete) for own in values)


def _is_of_two_sets(batch: Any) -> bool:
    if isinstance(batch, Complete):
        return batch.is_bipartite
    return isinstance(batch, (tuple, list)) and _are_batches(batch)


def _is_container(value: Any) -> bool:
    return isinstance(value, (Mapping, tuple, list)) or hasattr(value, "node_items")


class BatchContext:
    """The batches and masks of one pass. `forward` gets `passed_on`, of the call's `arguments`.

    Attributes:
        batches: those for one set of nodes.
        of_two_sets: `batch`, if that is a pair of batches or a `Complete.between`.
        by_type: the batch of each node type, and `typed_edges` the edges between the types.
    """

    def __init__(
        self,
        rules: BatchRules,
        arguments: dict[str, Any],
        passed_on: dict[str, Any],
        block: Block | None,
    ) -> None:
        self.rules, self.passed_on, self.is_call = rules, passed_on, len(arguments) > 0
        self.edges_seen: list[Any] = []
        self._read(arguments)
        if block is not None:
            wanted = ("mask",) if self.has_any else ("mask", "batch", "graphs")
            added = {name: own for name, own in block.arguments.items() if name in wanted}
            if arguments.get("mask") is not None:
                added.pop("mask", None)
            self.passed_on = {name: own for name, own in passed_on.items() if name not in added}
            taken = {"mini-batch": arguments.get("batch")} if "batch" in added else {}
            self._read(arguments | taken | added)

    def _read(self, arguments: dict[str, Any]) -> None:
        self.arguments, self.by_type = arguments, _by_type(arguments)
        self.typed_edges = list(_typed_edges(arguments))
        self.of_two_sets = arguments["batch"] if _is_of_two_sets(arguments.get("batch")) else None
        if isinstance(self.of_two_sets, (tuple, list)) and len(self.of_two_sets) != 2:
            raise ValueError(
                "batch must be a tensor, or for two sets of nodes a pair of tensors, not a "
                f"{type(self.of_two_sets).__name__} of {len(self.of_two_sets)}"
            )
        self.batches = [
            own
            for own in find(arguments, "batch")
            if not (_is_of_two_sets(own.value) or _is_container(own.value))
        ]
        has_several = len(self.by_type or ()) > 0 or self.of_two_sets is not None
        self.has_any = len(self.batches) > 0 or has_several

    def check_input(self) -> None:
        """Refuses a call of the model that no layer could serve."""
        is_trimmed = self.arguments.get("num_sampled_nodes_per_hop") is not None
        holders = [] if self.has_any else self.arguments.values()
        stores = [store for own in holders for store in getattr(own, "node_stores", [own])]
        if is_trimmed or any(hasattr(store, "input_id") for store in stores):
            raise ValueError(
                "The input is a neighbour sample, so a fully-adjacent layer would join nodes that "
                "happen to be sampled together, and a node's prediction would depend on its batch. "
                "To join each seed's own neighbourhood, sample with disjoint=True, pass its batch, "
                "and leave out num_sampled_nodes_per_hop. Or take FA from a fixed set of sources, "
                "as in docs/placement.md#sampled-mini-batches."
            )

    def all_batches(self) -> list[Candidate]:
        return [*self.batches, *self._other_batches()]

    def _was_added(self, name: str) -> bool:
        """Whether the caller passed this keyword for us alone, and so has made the choice."""
        return self.arguments.get(name) is not None and name not in self.passed_on

    def start_checks(self, graphs: PassGraphs) -> None:
        """Starts the likeliest checks on a GPU, so that they share the pass's one wait."""
        if self.rules.takes_mask or not self.batches:
            return
        _, batch, edges = self.batches[0]
        if isinstance(batch, Tensor) and not batch.is_cuda:
            return
        is_batch = is_index(batch, 1) or isinstance(batch, Complete)
        if is_batch and batch.device.type == "cuda" and not is_traced():
            graphs.start_pairs(batch)
            if self.rules.check_batch and not torch.is_inference_mode_enabled():
                listed = [edges, *(other.edges for other in self.batches), *self.arguments.values()]
                graphs.start_crossing_check(batch, next(filter(lists_edges, listed), None))

    def batch_for(self, name: str, edges: Any, layers_own: Any) -> Tensor | Complete | None:
        """Chooses the batch of a layer that is handed `edges`, and perhaps a batch of its own."""
        if not self.batches:
            return layers_own if is_index(layers_own, 1) else None
        first = self.batches[0]
        if first.name == "batch" and not self.rules.check_batch:
            return first.value
        if self._was_added("batch") and self.is_call:
            record(self.edges_seen, edges)
            if edges is self.edges_seen[0] or not self._is_argument(edges):
                return first.value
        elif is_index(layers_own, 1):
            return layers_own
        if edges is not None and first.edges is edges:
            return first.value
        others = [*self.batches[1:], *self._other_batches()]
        paired = next((own for own in others if edges is not None and own.edges is edges), None)
        if paired is None:
            if self.rules.check_batch or len(self.batches) > 1:
                self._check_no_rival(name, first, others, edges)
            return first.value
        # A batch by name, beside a Data, may be meant to override that of the Data.
        is_alone = first.edges is None and all(own.value is not first.value for own in others)
        if is_alone and first.name == "batch" and paired.name.endswith(".batch"):
            self._check_no_rival(name, paired, [first], None)
        return paired.value

    def _is_argument(self, edges: Any) -> bool:
        given = [*self.arguments.values(), *(own.edges for own in self.batches)]
        return any(edges is own for own in given)

    def _other_batches(self) -> Iterator[Candidate]:
        """Yields what else may be a batch: by its name, or by its shape beside several graphs."""
        has_several = sum(map(lists_edges, self.arguments.values())) > 1
        for name, value in self.arguments.items():
            is_vector = is_index(value, 1) or isinstance(value, Complete)
            if is_vector and name != "batch" and (has_several or "batch" in name):
                edges = _edges_beside(self.arguments, name, "batch") if "batch" in name else None
                yield Candidate(name, value, edges)
            elif is_data(value) and hasattr(value, "keys"):
                for key in value.keys():  # noqa: SIM118 (A Data iterates over its items.)
                    if key != "batch" and "batch" in key and is_index(value[key], 1):
                        yield Candidate(f"{name}.{key}", value[key], None)

    def _check_no_rival(
        self, name: str, first: Candidate, others: list[Candidate], edges: Any
    ) -> None:
        """Raises if another batch fits the layer's nodes and edges as well as `first` does."""
        chosen, listed = graph_of_each_node(first.value), as_edge_index(edges)
        for other in others:
            rival = graph_of_each_node(other.value)
            is_of_data = other.name.endswith(".batch") and first.name.endswith(".batch")
            if rival is chosen or not (is_of_data or rival.shape == chosen.shape):
                continue
            if rival.shape == chosen.shape and not is_traced():
                if rival.long().equal(chosen.long()):
                    continue
                if listed is not None and CrossingCheck(rival, listed).worst_verdict():
                    continue
            raise ValueError(
                f"The model was given several batches, and '{name}' could mean {first.name} or "
                f"{other.name}. Call oversquash_ext.nn.FullyAdjacent(conv)(x, batch) there with "
                "the right one. Or, for all its runs, pass batch=... and set check_batch=False."
            )
