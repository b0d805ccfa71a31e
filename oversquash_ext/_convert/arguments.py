"""Reads and rewrites the arguments of a `forward`, however they were passed."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._convert.bytecode import names_used
from oversquash_ext._convert.patch import unchanged_type
from oversquash_ext.graph import Adjacency

# The arguments with a row for each edge, whose value for the pairs is known.
EDGE_ARGUMENTS = ("edge_weight", "edge_attr", "edge_type")
# What people call the argument that lists the edges.
EDGE_NAMES = ("edge_index", "edge_indices", "edge_idx", "edge_list", "edges")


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
    """The arguments of one call, by name. The first `positional` of them go by position.

    Those in `held` are fields of the argument `holder`, a Data. The argument `rows` is shown as one
    edge_index, and handed over as a list of its two rows.
    """

    arguments: dict[str, Any]
    positional: int
    holder: str = ""
    held: tuple[str, ...] = ()
    rows: str = ""

    def changed(self, changes: dict[str, Any]) -> "Call":
        return Call(
            {**self.arguments, **changes}, self.positional, self.holder, self.held, self.rows
        )

    def unbind(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given, count = self.arguments, self.positional
        if self.rows:
            given = {**given, self.rows: list(given[self.rows].unbind(0))}
        items = (
            [item for item in given.items() if item[0] not in self.held]
            if self.held
            else list(given.items())
        )
        return tuple([value for _, value in items[:count]]), dict(items[count:])

    def run(self, layer: torch.nn.Module) -> Any:
        """Calls the `forward` that the layer's class had before any change."""
        args, kwargs = self.unbind()
        forward = unchanged_type(layer).forward
        if not self.held:
            return forward(layer, *args, **kwargs)
        data, out = self.arguments[self.holder], None
        own = {name: getattr(data, name) for name in self.held}
        lent = {name: self.arguments[name] for name in own if self.arguments[name] is not own[name]}
        try:
            for name, value in lent.items():
                _put(data, name, value)
            out = forward(layer, *args, **kwargs)
        finally:  # What the layer did not replace goes back, in a Data that it returns too.
            for holder in [data, *(out if isinstance(out, (tuple, list)) else [out])]:
                for name, value in lent.items() if _holds_edges(holder) else ():
                    if getattr(holder, name, None) is value:
                        _put(holder, name, own[name])
        return out


def _put(data: Any, name: str, value: Any) -> None:
    if hasattr(data, "edge_stores"):  # torch.compile cannot trace the setters of PyG's Data.
        data[name] = value
    else:
        setattr(data, name, value)


def _holds_edges(value: Any) -> bool:
    return (
        not isinstance(value, (Tensor, Adjacency))
        and getattr(value, "edge_index", None) is not None
    )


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
    if hasattr(getattr(model, "signature", None), "param_dict"):  # PyG's Sequential
        signature.positional = list(model.signature.param_dict)  # type: ignore[union-attr, arg-type]
    return signature


class LayerSignature(Signature):
    """A graph layer's parameters. `edges` and `nodes` name the likeliest ones for those roles.

    If the layer takes a Data, the `fields` that it reads count as parameters.
    """

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__(_parameters(unchanged_type(layer)))
        package, choices = type(layer).__module__, ["edge_index"]
        is_users = not package.startswith(("torch_geometric.", "oversquash_ext.", "torch."))
        if package.startswith("torch_geometric.nn.dense."):
            choices = ["adj"]
        elif is_users:
            choices += ["adj_t", "adj", *EDGE_NAMES] if hasattr(layer, "propagate") else EDGE_NAMES
        self.edges = next((name for name in choices if name in self.names), None)
        self.mentions = names_used(layer) if is_users and self.edges in (None, "edges") else set()
        self.fields: tuple[str, ...] = ()
        if "edge_index" in self.mentions:
            known = [
                "x",
                "edge_index",
                "batch",
                *filter(self.mentions.__contains__, EDGE_ARGUMENTS),
            ]
            self.fields = tuple(name for name in known if name not in self.names)
            self.edges = self.edges or "edge_index"
        self.names_edges = self.edges is not None
        if is_users and self.edges is None:
            self.edges = next(iter(self.names[1:2]), None)
        self.names += self.fields
        others = [name for name in self.names if name != self.edges]
        self.nodes = "x" if "x" in others else next(iter(others), None)

    def bind_layer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Also finds the edges in a Data, or as a list of two rows."""
        call = self.bind(args, kwargs)
        given, name = call.arguments, self.edges or ""
        rows: Any = given.get(name)
        if type(rows) in (list, tuple) and len(rows) == 2 and all(is_index(own, 1) for own in rows):
            return Call({**given, name: torch.stack(list(rows))}, call.positional, rows=name)
        if not self.fields or any(map(lists_edges, given.values())):
            return call
        for holder, data in given.items():
            if _holds_edges(data):
                found = {
                    name: getattr(data, name, None) for name in self.fields if name not in given
                }
                found = {name: own for name, own in found.items() if own is not None}
                return Call({**given, **found}, call.positional, holder, tuple(found))
        return call

    def edges_in(self, call: Call) -> str:
        """Names the argument that holds the edges. A call shows it better than the names do."""
        assert self.edges is not None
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
