"""Reads and rewrites the arguments of a layer's `forward`, however they were passed."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor


def unchanged_type(layer: torch.nn.Module) -> Any:
    """The layer's class before `fully_adjacent` or `accelerate` swapped it."""
    return getattr(type(layer), "_unchanged_type", type(layer))


def is_edge_index(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and value.dtype in (torch.int32, torch.int64)
        and value.dim() == 2
        and value.size(0) == 2
    )


class Call(NamedTuple):
    arguments: dict[str, Any]
    positional: int  # The first so many go by position.

    def changed(self, changes: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional arguments, and the keywords."""
        items = list({**self.arguments, **changes}.items())
        return tuple([value for _, value in items[: self.positional]]), dict(
            items[self.positional :]
        )

    def run(self, layer: torch.nn.Module, changes: dict[str, Any]) -> Any:
        """Calls the layer's own `forward`."""
        args, kwargs = self.changed(changes)
        return unchanged_type(layer).forward(layer, *args, **kwargs)


class Signature:
    """`nodes` and `edges` name the arguments for the node features and for the connectivity."""

    def __init__(self, layer: torch.nn.Module) -> None:
        parameters = _named_parameters(unchanged_type(layer))
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.names = [p.name for p in parameters]
        self.required = [p.name for p in parameters if p.default is p.empty]
        self.nodes = self.names[0] if self.names else None
        self.edges = _edges_argument(layer, self.names)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        names = self.positional + [f"argument {n}" for n in range(len(self.positional), len(args))]
        arguments = {names[place]: value for place, value in enumerate(args)}
        for name in kwargs:
            if name in arguments:
                raise TypeError(f"forward() got multiple values for argument '{name}'")
        return Call({**arguments, **kwargs}, len(args))


def _edges_argument(layer: torch.nn.Module, names: list[str]) -> str | None:
    package = type(layer).__module__
    choices = ["edge_index"]
    if package.startswith("torch_geometric.nn.dense."):
        choices = ["adj"]
    elif hasattr(layer, "propagate") and not package.startswith("torch_geometric."):
        choices += ["adj_t", "adj", *names[1:2]]  # Each call checks that it is an edge_index.
    return next((name for name in choices if name in names), None)


def _named_parameters(kind: type) -> list[inspect.Parameter]:
    """A `forward(self, *args, **kwargs)` is taken to pass them on to its base class."""
    for base in kind.__mro__:
        if base is not torch.nn.Module and "forward" in vars(base):
            found = list(inspect.signature(vars(base)["forward"]).parameters.values())[1:]
            if named := [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]:
                return named
    return []
