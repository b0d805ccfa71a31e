"""Carries `batch` and `mask` from a model's arguments to its fully-adjacent layers."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.scope import Scope
from oversquash_ext._convert.shared_graphs import SharedGraphs
from oversquash_ext.graph import Complete

_NAME_THE_LAYER = "Name the layer that you mean: fully_adjacent(model, layer=...)."


class ModelCall:
    """One running forward pass."""

    def __init__(self, batch: Tensor | Complete | None, mask: Any) -> None:
        self.batch = batch
        self.mask = mask
        self.ran: list[str] = []


def positional_parameters(model: torch.nn.Module) -> list[str]:
    if hasattr(getattr(model, "signature", None), "param_dict"):  # PyG's Sequential
        return list(model.signature.param_dict)  # type: ignore[union-attr, arg-type]
    parameters = inspect.signature(model.forward).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


class ModelArgument:
    """Where a model's `forward` takes `batch`, or `mask`, if at all."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        positional = positional_parameters(model)
        self.name = name
        self.position = positional.index(name) if name in positional else None
        self.is_accepted = any(p.name == name or p.kind == p.VAR_KEYWORD for p in parameters)

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.position is not None and self.position < len(args):
            return args[self.position]
        return kwargs.get(self.name)

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = self.given(args, kwargs)
        if named is not None and not _is_data(named):
            return named
        found = [getattr(value, self.name, None) for value in _data_objects(args, kwargs)]
        found = [value for value in found if value is not None]
        if len(found) > 1:
            raise ValueError(
                f"The model was given several Batch objects. Pass {self.name}=... to say which one "
                "its fully-adjacent layer sees, or use oversquash_ext.nn.FullyAdjacent inside it."
            )
        return found[0] if found else None

    def for_forward(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if self.is_accepted:
            return kwargs
        return {name: value for name, value in kwargs.items() if name != self.name}


def _is_data(value: Any) -> bool:
    return not isinstance(value, (Tensor, Complete)) and hasattr(value, "batch")


def _data_objects(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [value for value in (*args, *kwargs.values()) if _is_data(value)]


class Boundary(Scope):
    """`guessed` says that the layers were chosen as the last ones, which each call then checks."""

    def __init__(
        self,
        model: torch.nn.Module,
        names: list[str],
        *,
        guessed: bool,
        needs_batch: bool,
        takes_mask: bool,
    ) -> None:
        super().__init__()
        self.batch = ModelArgument(model, "batch")
        self.mask = ModelArgument(model, "mask") if takes_mask else None
        self.hops = ModelArgument(model, "num_sampled_nodes_per_hop")
        self.graphs = SharedGraphs.of(model)
        self.names = names
        self.guessed = guessed
        self.needs_batch = needs_batch

    def attach(self, model: torch.nn.Module) -> None:
        self.handles.append(model.register_forward_hook(self.check_that_layers_ran))
        super().attach(model)

    def watch(self, name: str, layer: torch.nn.Module) -> None:
        """For a graph layer that is not changed."""
        hook = partial(self.check_not_after_the_last, name)
        self.handles.append(layer.register_forward_pre_hook(hook))

    def enter(
        self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        batch = self.batch.find(args, kwargs)
        self._check_not_sampled(args, kwargs, batch)
        if batch is None and self.needs_batch:
            raise ValueError(
                "The fully-adjacent layer needs the graph of each node, to keep graphs apart. Call "
                "model(..., batch=data.batch), or hand the model a Batch. If the input is always "
                "one graph, say so with fully_adjacent(model, single_graph=True)."
            )
        mask = None if self.mask is None else self.mask.find(args, kwargs)
        self.local.call = ModelCall(batch, mask)
        if self.mask is None:
            self.graphs.start_pairs(batch)
        kwargs = self.batch.for_forward(kwargs)
        return args, kwargs if self.mask is None else self.mask.for_forward(kwargs)

    def _check_not_sampled(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Any) -> None:
        is_trimmed = self.hops.given(args, kwargs) is not None
        data = _data_objects(args, kwargs) if batch is None else []
        if is_trimmed or any(hasattr(value, "input_id") for value in data):
            raise ValueError(
                "The input is a neighbour sample, so a fully-adjacent layer would join nodes that "
                "happen to be sampled together. To join each seed's own neighbourhood, sample with "
                "disjoint=True, pass its batch, and leave out num_sampled_nodes_per_hop."
            )

    def check_that_layers_ran(self, model: torch.nn.Module, args: Any, output: Any) -> None:
        if self.guessed and not self.local.call.ran:
            raise RuntimeError(
                f"'{self.names[0]}' was made fully adjacent, but did not run. {_NAME_THE_LAYER}"
            )

    def check_not_after_the_last(self, name: str, layer: torch.nn.Module, args: Any) -> None:
        call = self.current()
        if call is not None and call.ran:
            raise RuntimeError(
                f"'{self.names[0]}' was made fully adjacent as the last graph layer, but '{name}' "
                f"ran after it. {_NAME_THE_LAYER} Or pass example=... to have it found."
            )

    def call_for(self, name: str) -> ModelCall:
        """Notes that the layer runs."""
        call = self.current()
        if call is None:
            raise RuntimeError(
                f"The fully-adjacent layer '{name}' ran outside model(...), so it has no batch. "
                "That happens in model.forward(...), in other methods, and under activation "
                "checkpointing. There, use oversquash_ext.nn.FullyAdjacent(conv)(x, batch)."
            )
        if self.guessed and name in call.ran:
            raise RuntimeError(
                f"'{name}' was made fully adjacent as the last graph layer, but ran twice. To make "
                f"every run fully adjacent, pass layer='{name}'. For the last run alone, call "
                "oversquash_ext.nn.FullyAdjacent(conv) there."
            )
        call.ran.append(name)
        return call
