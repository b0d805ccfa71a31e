"""Reads and rewrites the arguments of a `forward`, however they were passed."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._convert.patch import unchanged_type
from oversquash_ext.graph import Adjacency

# The arguments with a row for each edge, whose value for the pairs is known.
EDGE_ARGUMENTS = ("edge_weight", "edge_attr", "edge_type")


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

    def changed(self, changes: dict[str, Any]) -> "Call":
        return Call({**self.arguments, **changes}, self.positional)

    def unbind(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        items, count = list(self.arguments.items()), self.positional
        return tuple([value for _, value in items[:count]]), dict(items[count:])

    def run(self, layer: torch.nn.Module) -> Any:
        """Calls the `forward` that the layer's class had before any change."""
        args, kwargs = self.unbind()
        return unchanged_type(layer).forward(layer, *args, **kwargs)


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
    """A graph layer's parameters. `edges` and `nodes` name the likeliest ones for those roles."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__(_parameters(unchanged_type(layer)))
        package, choices = type(layer).__module__, ["edge_index"]
        if package.startswith("torch_geometric.nn.dense."):
            choices = ["adj"]
        elif hasattr(layer, "propagate") and not package.startswith("torch_geometric."):
            choices += ["adj_t", "adj", "edges", *self.names[1:2]]
        self.edges = next((name for name in choices if name in self.names), None)
        others = [name for name in self.names if name != self.edges]
        self.nodes = "x" if "x" in others else next(iter(others), None)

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
