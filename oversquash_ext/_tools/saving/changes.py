"""All that was done to a model: read from its `state_dict`, compared, and done again."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from oversquash_ext._common.errors import UserError
from oversquash_ext._convert.api import accelerate, prepare_change, unchanged_layers
from oversquash_ext._convert.find_layers import graph_layers
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.remembering import Change, Notes, PairOptions
from oversquash_ext._tools.saving.names import Rename, joined

# How the layers were found does not alter what the model computes.
_NOT_COMPARED = ("is_named", "has_example", "counted_steps")


class Changes(TypedDict):
    """By the name of the module that was changed. All names start from the whole model."""

    fully_adjacent: dict[str, Change]
    wrappers: dict[str, PairOptions]
    accelerated: list[str]


def gather(notes: Mapping[str, Notes], state: Mapping[str, Any], plain: Rename) -> Changes:
    """Joins the notes of the modules that made this `state`."""

    def from_root(owner: str, options: Any) -> Any:
        features = options["edge_attr"]
        if isinstance(features, str):
            features = plain(joined(owner, features))
        elif isinstance(features, Tensor):  # It may belong to a module further out.
            features = next((plain(key) for key in state if _is(state[key], features)), features)
        return options | {"edge_attr": features}

    changes: Changes = {"fully_adjacent": {}, "wrappers": {}, "accelerated": []}
    for name, own in notes.items():
        if (change := own.get("fully_adjacent")) is not None:
            names = [plain(joined(name, layer)) for layer in change["layer"]]
            changes["fully_adjacent"][plain(name)] = from_root(name, change) | {"layer": names}
        if "wrapper" in own:
            changes["wrappers"][plain(name)] = from_root(name, own["wrapper"])
        if own.get("accelerated"):
            changes["accelerated"].append(plain(name))
    layers = {layer for change in changes["fully_adjacent"].values() for layer in change["layer"]}
    titles = {
        plain(name): own["changed_layer"] for name, own in notes.items() if "changed_layer" in own
    }
    known = {titles.get(name) for name in layers}  # A layer with tied weights has several names.
    if stray := [name for name in titles if titles[name] not in known]:
        raise UserError(
            f"{_title(stray[0])} was made fully adjacent as part of a larger model. Save and load "
            "that model, or call fully_adjacent on this part."
        )
    return changes


def _is(entry: Any, features: Tensor) -> bool:
    if not isinstance(entry, Tensor) or is_lazy(entry) or entry.layout != torch.strided:
        return False
    return entry.data_ptr() == features.data_ptr() and entry.shape == features.shape


def differences(saved: Changes, present: Changes, state: Mapping[str, Any]) -> Iterator[str]:
    """Says what the model has that the saved one lacked, or had otherwise."""
    for name, change in present["fully_adjacent"].items():
        if (other := saved["fully_adjacent"].get(name)) is None:
            yield f"{_title(name)} has FA in {change['layer']} here, and was saved without"
        else:
            yield from _different_options(name, other, change, state)
    for name in saved["wrappers"] | present["wrappers"]:
        if name not in present["wrappers"]:
            yield f"{_title(name)} was saved as a FullyAdjacent, and is none here"
        elif name not in saved["wrappers"]:
            yield f"{_title(name)} is a FullyAdjacent here, and was saved as none"
        else:
            options = saved["wrappers"][name], present["wrappers"][name]
            yield from _different_options(name, *options, state)


def _different_options(name: str, saved: Any, own: Any, state: Mapping[str, Any]) -> Iterator[str]:
    for option in saved:
        there, here = (_meaning(option, options[option], state) for options in (saved, own))
        if there != here and option not in _NOT_COMPARED:
            yield (
                f"{_title(name)} was saved with {option}={saved[option]!r:.200}, and has "
                f"{option}={own[option]!r:.200} here"
            )


def _meaning(option: str, value: Any, state: Mapping[str, Any]) -> Any:
    """Equal for two ways to say the same, once the `state` is loaded."""
    if option == "edge_attr":
        value = state.get(value, value) if isinstance(value, str) else value
        return value.tolist() if isinstance(value, Tensor) else value
    if option == "steps" and value is None:
        return "all"
    return set(value) if isinstance(value, list) else value


def _title(name: str) -> str:
    return f"'{name}'" if name else "the model"


def prepare_missing(
    model: nn.Module, saved: Changes, present: Changes, own_name: Rename
) -> list[Callable[[], object]]:
    """Returns the steps that give the model the changes it lacks. All refusals come before them."""
    steps: dict[tuple[nn.Module, str], Callable[[], object]] = {}  # A module may have two names.
    try:
        for name, change in saved["fully_adjacent"].items():
            if name not in present["fully_adjacent"]:
                owner = model.get_submodule(own_name(name))
                steps[owner, "FA"] = _prepare(model, own_name(name), change, own_name)
        for name in reversed(saved["accelerated"]):  # A layer serves the first to claim it.
            if name not in present["accelerated"]:
                owner = model.get_submodule(own_name(name))
                graph_layers(owner)
                steps[owner, "accelerate"] = partial(accelerate, owner)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"its changes do not fit this {type(model).__name__}. {error}") from error
    return list(steps.values())


def _prepare(model: nn.Module, name: str, change: Change, own_name: Rename) -> Callable[[], None]:
    owner, features = model.get_submodule(name), change["edge_attr"]
    names = [own_name(layer).removeprefix(f"{name}.") for layer in change["layer"]]
    layers = unchanged_layers(owner, names if change["is_named"] else [])
    if not names or not layers.keys() >= set(names):
        raise ValueError(f"It had FA in {names}, and the graph layers here are {list(layers)}.")
    if isinstance(features, str):
        features = attrgetter(own_name(features))(model)
    elif isinstance(features, Tensor):
        features = features.clone()  # A `state_dict` in memory shares it with its model.
    values = PairValues(
        owner, change["edge_weight"], features, change["edge_type"], change["max_pairs"]
    )
    placement = change.copy()
    placement["layer"] = names
    single_graph, self_pairs = change["single_graph"], change["self_pairs"]
    apply = prepare_change(
        owner, layers, placement, values, single_graph=single_graph, self_pairs=self_pairs
    )

    def step() -> None:
        totals = apply().totals.get("forward")
        if totals is not None:
            totals.latest = [
                None if counts is None else dict(zip(names, counts, strict=False))
                for counts in change["counted_steps"]
            ]

    return step
