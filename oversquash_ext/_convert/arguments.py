"""Reads and rewrites the arguments of a `forward`, however they were passed."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._convert.bytecode import names_used
from oversquash_ext._convert.packing import Packing, holds_edges
from oversquash_ext._convert.padded.recognise import mask_argument, matrix_argument
from oversquash_ext._convert.patch import unchanged_type
from oversquash_ext.graph import Adjacency

# The arguments with a row for each edge, whose value for the pairs is known.
EDGE_ARGUMENTS = ("edge_weight", "edge_attr", "edge_type")
# What else people call those arguments, the edge_index, and its two rows.
_ALIASES = {
    "edge_attr": (
        *("edge_attrs", "edge_feature", "edge_features", "edge_feat", "edge_feats", "edge_fea"),
        *("edge_emb", "edge_embedding", "edge_embeddings", "efeat", "efeats", "e"),
    ),
    "edge_weight": ("edge_weights",),
    "edge_type": ("edge_types", "etype", "etypes"),
}
_EDGE_NAMES = ("edge_indices", "edge_idx", "edge_list", "edges")
_ROW_NAMES = (
    ("senders", "receivers"),
    ("idx_j", "idx_i"),
    ("edge_src", "edge_dst"),
    ("row", "col"),
)


def is_index(value: Any, dimensions: int) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dim() == dimensions
        and value.dtype in (torch.int64, torch.int32)
        and value.layout == torch.strided
    )


def is_edge_index(value: Any) -> bool:
    return is_index(value, 2) and value.size(0) == 2


def lists_edges(value: Any) -> bool:
    return is_edge_index(value) or isinstance(value, Adjacency)


def as_edge_index(edges: Any) -> Tensor | None:
    """Returns the plain tensor of an edge_index, an `Adjacency` or a sparse matrix."""
    if isinstance(edges, Adjacency):
        edges._join_stream()
        return edges._edge_index
    if is_edge_index(edges):
        return edges.as_tensor() if hasattr(edges, "as_tensor") else edges  # PyG's EdgeIndex
    if isinstance(edges, Tensor) and edges.layout != torch.strided:
        return edges.detach().to_sparse_coo().coalesce().indices()
    return torch.stack(edges.coo()[:2]) if hasattr(edges, "coo") else None  # torch_sparse


class Call(NamedTuple):
    """The arguments of one call, by name. The first `positional` of them go by position."""

    arguments: dict[str, Any]
    positional: int
    packing: Packing | None = None

    def changed(self, changes: dict[str, Any]) -> "Call":
        return Call({**self.arguments, **changes}, self.positional, self.packing)

    def unbind(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = self.arguments if self.packing is None else self.packing.for_forward(self.arguments)
        items, count = list(given.items()), self.positional
        return tuple([value for _, value in items[:count]]), dict(items[count:])

    def run(self, layer: torch.nn.Module) -> Any:
        """Calls the `forward` that the layer's class had before any change."""
        args, kwargs = self.unbind()
        forward = unchanged_type(layer).forward
        if self.packing is None or not self.packing.held:
            return forward(layer, *args, **kwargs)
        return self.packing.lending_fields(self.arguments, lambda: forward(layer, *args, **kwargs))


class Signature:
    """The parameters of a `forward`."""

    def __init__(self, parameters: list[inspect.Parameter]) -> None:
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.positional = [p.name for p in named if p.kind != p.KEYWORD_ONLY]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any_keyword = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        names = self.positional
        if len(args) > len(names):
            names = names + [f"argument {place}" for place in range(len(names), len(args))]
        arguments = {names[place]: value for place, value in enumerate(args)}
        for name in kwargs:
            if name in arguments:
                raise TypeError(f"forward() got multiple values for argument '{name}'")
            arguments[name] = kwargs[name]
        return Call(arguments, len(args))

    def accepts(self, name: str) -> bool:
        return self.takes_any_keyword or name in self.names

    def in_order(self, arguments: dict[str, Any]) -> Call:
        """Makes a call that passes as many of `arguments` by position as it can."""
        count = 0
        while count < len(self.positional) and self.positional[count] in arguments:
            count += 1
        return Call({name: arguments[name] for name in self.positional[:count]} | arguments, count)


def model_signature(model: torch.nn.Module) -> Signature:
    signature = Signature(list(inspect.signature(model.forward).parameters.values()))
    is_pygs = str(getattr(model.forward, "__module__", "")).startswith("torch_geometric.nn.models.")
    if (
        is_pygs
        and not signature.names
        and isinstance(getattr(model, "encoder", 0), torch.nn.Module)
    ):
        return model_signature(model.get_submodule("encoder"))  # An autoencoder passes all on.
    if hasattr(getattr(model, "signature", None), "param_dict"):  # PyG's Sequential
        signature.positional = list(model.signature.param_dict)  # type: ignore[union-attr, arg-type]
    return signature


class LayerSignature(Signature):
    """A graph layer's parameters. `edges` and `nodes` name the likeliest ones for those roles.

    They are listed as a `Packing` shows them. If the layer takes a Data, `fields` names those that
    it reads, and `mentions` has every name in its code. If it `takes_matrix`, `edges` names that
    matrix, which also holds the `edge_weight`, and `mask` its mask of the real nodes.
    """

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__(_parameters(unchanged_type(layer)))
        self.mentions: set[str] = set()
        self.fields: tuple[str, ...] = ()
        self.rows: tuple[str, ...] = ()
        self.aliases: tuple[tuple[str, str], ...] = ()
        package = type(layer).__module__
        name = "adj" if package.startswith("torch_geometric.nn.dense.") else "edge_index"
        self.edges = name if name in self.names else None
        is_users = not package.startswith(("torch_geometric.", "oversquash_ext.", "torch."))
        if is_users:
            self._find_aliases()
            self._find_edges(layer)
        self.names_edges = self.edges is not None
        self.takes_matrix = name == self.edges == "adj"
        if is_users and self.edges is None:
            self.edges = matrix_argument(layer, self.names)
            self.takes_matrix = self.edges is not None
        self.mask = mask_argument(self.names) if self.takes_matrix else None
        if is_users and self.edges is None:
            self.edges = next(iter(self.names[1:2]), None)
        others = [name for name in self.names if name not in (self.edges, *self.rows)]
        self.nodes = "x" if "x" in others else next(iter(others), None)
        if self.takes_matrix:
            self.names = [*self.names, "edge_weight"]

    def _find_aliases(self) -> None:
        for ours, others in _ALIASES.items():
            found = [name for name in others if name in self.names]
            if ours not in self.names and len(found) == 1:
                self.aliases += ((ours, found[0]),)
                for names in (self.names, self.positional, self.required):
                    names[:] = [ours if name == found[0] else name for name in names]

    def _find_edges(self, layer: torch.nn.Module) -> None:
        choices = ["edge_index", *["adj_t", "adj"] * hasattr(layer, "propagate"), *_EDGE_NAMES]
        self.edges = next((name for name in choices if name in self.names), None)
        if self.edges is None:
            self.rows = next((both for both in _ROW_NAMES if set(both) <= set(self.names)), ())
        if self.rows:
            self.names, self.edges = [*self.names, "edge_index"], "edge_index"
        elif self.edges in (None, "edges") and "edge_index" in (mentions := names_used(layer)):
            known = [
                "x",
                "edge_index",
                "batch",
                *(own for own in EDGE_ARGUMENTS if own in mentions),
            ]
            self.fields = tuple(name for name in known if name not in self.names)
            self.names, self.edges = [*self.names, *self.fields], self.edges or "edge_index"
            self.mentions = mentions

    def in_order(self, arguments: dict[str, Any]) -> Call:
        call = super().in_order(arguments)
        return Call(call.arguments, call.positional, Packing(aliases=self.aliases))

    def bind_layer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Also finds the edges in a Data, or as two rows."""
        if self.aliases:
            ours = {theirs: name for name, theirs in self.aliases}
            kwargs = {ours.get(name, name): value for name, value in kwargs.items()}
        given, positional, _ = self.bind(args, kwargs)
        name = self.edges or ""
        rows: Any = [given.get(own) for own in self.rows] or given.get(name)
        if type(rows) in (list, tuple) and len(rows) == 2 and all(is_index(own, 1) for own in rows):
            # The rows keep their places, and are filled in again.
            given = {**given, **dict.fromkeys(self.rows), name: torch.stack(list(rows))}
            return Call(given, positional, Packing(rows=self.rows or (name,), aliases=self.aliases))
        if self.fields and not any(map(lists_edges, given.values())):
            for holder, data in given.items():
                if holds_edges(data):
                    found = {
                        own: getattr(data, own, None) for own in self.fields if own not in given
                    }
                    found = {own: value for own, value in found.items() if value is not None}
                    return Call(
                        given | found, positional, Packing(holder, tuple(found), (), self.aliases)
                    )
        return Call(given, positional, Packing(aliases=self.aliases) if self.aliases else None)

    def edges_in(self, call: Call) -> str:
        """Names the argument that holds the edges. A call shows it better than the names do."""
        assert self.edges is not None
        if self.takes_matrix:
            return self.edges
        if self.edges in ("edge_index", "adj", "adj_t") or lists_edges(
            call.arguments.get(self.edges)
        ):
            return self.edges
        found = [name for name, value in call.arguments.items() if lists_edges(value)]
        return found[0] if len(found) == 1 else self.edges


def _parameters(kind: type) -> list[inspect.Parameter]:
    """Takes a `forward(self, *args, **kwargs)` to pass them on to its base class."""
    for base in kind.__mro__:
        if base is not torch.nn.Module and "forward" in vars(base):
            found = list(inspect.signature(vars(base)["forward"]).parameters.values())[1:]
            if Signature(found).names:
                return found
    return []
