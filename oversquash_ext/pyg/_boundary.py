"""Carries `batch` from a model's arguments to its fully-adjacent layers, for one call at a time."""

import inspect
import threading
from typing import Any

import torch
from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.nn._fully_adjacent import complete_graph

_NAME_THE_LAYER = "Name the layer that you mean: fully_adjacent(model, layer=...)."


class _Call:
    """One running forward pass."""

    def __init__(self, batch: Tensor | Complete | None) -> None:
        self.batch = batch
        self.ran: list[str] = []


class BatchArgument:
    """Where a model's `forward` takes `batch`, if at all."""

    def __init__(self, model: torch.nn.Module) -> None:
        parameters = list(inspect.signature(model.forward).parameters.values())
        positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if hasattr(getattr(model, "signature", None), "param_dict"):  # PyG's Sequential
            positional = list(model.signature.param_dict)  # type: ignore[union-attr, arg-type]
        self.position = positional.index("batch") if "batch" in positional else None
        self.is_accepted = any(p.name == "batch" or p.kind == p.VAR_KEYWORD for p in parameters)

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | Complete | None:
        named = kwargs.get("batch")
        if self.position is not None and self.position < len(args):
            named = args[self.position]
        if named is not None and not _is_data(named):
            return named
        found = [value.batch for value in (*args, *kwargs.values()) if _is_data(value)]
        found = [batch for batch in found if batch is not None]
        if len(found) > 1:
            raise ValueError(
                "The model was given several Batch objects. Pass batch=... to say which one its "
                "fully-adjacent layer sees, or use oversquash_ext.nn.FullyAdjacent in the model."
            )
        return found[0] if found else None

    def for_forward(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if self.is_accepted:
            return kwargs
        return {name: value for name, value in kwargs.items() if name != "batch"}


def _is_data(value: Any) -> bool:
    return not isinstance(value, (Tensor, Complete)) and hasattr(value, "batch")


class Boundary:
    """Shared by a model's hooks and its changed layers, and copied and pickled along with them.

    The batch lives only while `model(...)` runs, and only in that thread. Left on a module, it
    would be read by a checkpointed layer that is recomputed after another batch has passed through.
    """

    def __init__(
        self,
        argument: BatchArgument,
        names: list[str],
        *,
        guessed: bool,
        single_graph: bool,
        self_pairs: bool,
    ) -> None:
        self.argument = argument
        self.names = names
        self.guessed = guessed
        self.single_graph = single_graph
        self.self_pairs = self_pairs
        self.local = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, local=threading.local())

    def enter(
        self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        batch = self.argument.find(args, kwargs)
        if batch is None and not self.single_graph:
            raise ValueError(
                "The fully-adjacent layer needs the graph of each node, to keep graphs apart. Call "
                "model(..., batch=data.batch), or hand the model a Batch. If the input is always "
                "one graph, say so with fully_adjacent(model, single_graph=True)."
            )
        self.local.call = _Call(batch)
        return args, self.argument.for_forward(kwargs)

    def check_that_layers_ran(self, model: torch.nn.Module, args: Any, output: Any) -> None:
        if self.guessed and not self.local.call.ran:
            raise RuntimeError(
                f"'{self.names[0]}' was made fully adjacent, but did not run. {_NAME_THE_LAYER}"
            )

    def leave(self, model: torch.nn.Module, args: Any, output: Any) -> None:
        self.local.call = None

    def check_not_after_the_last(self, name: str, layer: torch.nn.Module, args: Any) -> None:
        call = getattr(self.local, "call", None)
        if call is not None and call.ran:
            raise RuntimeError(
                f"'{self.names[0]}' was made fully adjacent as the last graph layer, but '{name}' "
                f"ran after it. {_NAME_THE_LAYER} Or pass example=... to have it found."
            )

    def graph_for(self, name: str, x: Any) -> Complete:
        call = getattr(self.local, "call", None)
        if call is None:
            raise RuntimeError(
                f"The fully-adjacent layer '{name}' ran outside model(...), so it has no batch. "
                "That happens in model.forward(...), in other methods, and under activation "
                "checkpointing. There, use oversquash_ext.nn.FullyAdjacent(conv)(x, batch)."
            )
        if self.guessed and call.ran:
            raise RuntimeError(
                f"'{name}' was made fully adjacent as the last graph layer, but ran twice. To make "
                f"every run fully adjacent, pass layer='{name}'. For the last run alone, call "
                "oversquash_ext.nn.FullyAdjacent(conv) there."
            )
        call.ran.append(name)
        if not isinstance(x, Tensor):
            raise TypeError(
                f"The fully-adjacent layer '{name}' needs one tensor of node features, not "
                f"{type(x).__name__}: bipartite input has no fully-adjacent form."
            )
        batch = call.batch
        if (
            isinstance(batch, Tensor)
            and batch.dim() == 1
            and x.dim() == 2
            and batch.size(0) != x.size(0)
        ):
            raise ValueError(
                f"'{name}' got {x.size(0)} nodes, but the model's batch has {batch.size(0)}. If "
                "the model pools or samples nodes on the way, call "
                "oversquash_ext.nn.FullyAdjacent(conv)(x, batch) there with the current batch."
            )
        return complete_graph(x, batch, self.self_pairs)
