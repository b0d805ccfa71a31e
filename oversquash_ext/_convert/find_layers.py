"""Finds a model's graph layers, and the one that runs last."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from oversquash_ext._convert.adapters import dense
from oversquash_ext._convert.arguments import LayerSignature, model_signature
from oversquash_ext._convert.batches import without_added
from oversquash_ext._convert.bytecode import names_used
from oversquash_ext._convert.dry_run import dry_run
from oversquash_ext._convert.heads import last_units
from oversquash_ext._convert.on_edges import AcceleratedForward
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.padded.recognise import mixes_nodes
from oversquash_ext._convert.patch import runner_of
from oversquash_ext._convert.state.attributes import is_users_code
from oversquash_ext._layers.layer import GraphLayer
from oversquash_ext._layers.row_maps import qualified_name

Layers = dict[str, torch.nn.Module]

_CONV = "torch_geometric.nn.conv."
_GRAPH_LAYERS = (
    f"{_CONV}message_passing.MessagePassing",
    f"{_CONV}wl_conv.WLConv",
    *dense.ADAPTERS,
)
_META_LAYER = "torch_geometric.nn.models.meta.MetaLayer"
_DIRECTED = f"{_CONV}dir_gnn_conv.DirGNNConv"
_INFOMAX = "torch_geometric.nn.models.deep_graph_infomax.DeepGraphInfomax"
_WITH_BASES = "torch_geometric.nn.to_hetero_with_bases_transformer.HeteroBasisConv"
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
_REDUCING_WORDS = (
    "scatter",
    "segment",
    "index_add",
    "index_reduce",
    "index_put",
    "sparse",
    "spmm",
    "to_dense_adj",
)


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _is_one_of(module: torch.nn.Module, *names: str) -> bool:
    return any(qualified_name(kind) in names for kind in type(module).__mro__)


def _is_known_layer(module: torch.nn.Module) -> bool:
    return isinstance(module, GraphLayer) or _is_one_of(module, *_GRAPH_LAYERS)


def _passes_messages(module: torch.nn.Module) -> bool:
    """Whether a plain module is handed edges, and its code reduces something."""
    is_users = (
        is_users_code(type(module).__module__) and "pool" not in type(module).__name__.lower()
    )
    if not (is_users or _is_one_of(module, _META_LAYER)) or not LayerSignature(module).names_edges:
        return False
    return any(word in name for name in names_used(module) for word in _REDUCING_WORDS)


def _is_plain_layer(module: torch.nn.Module) -> bool:
    """Tells a layer, with perhaps a block for its edges and one for its nodes, from a stack."""
    if not _passes_messages(module) or any(map(_is_known_layer, module.modules())):
        return False
    if any(map(_is_dense_layer, module.modules())):
        return False
    inner = [name for name, own in module.named_modules() if name and _passes_messages(own)]
    owners = [module.get_submodule(name.rpartition(".")[0]) for name in inner]
    is_one_step = all(is_within(inner[-1], name) for name in inner) or _is_one_of(
        module, _META_LAYER
    )
    return is_one_step and not any(isinstance(owner, _CONTAINERS) for owner in owners)


def _is_dense_layer(module: torch.nn.Module) -> bool:
    """Whether a plain module mixes nodes by an adjacency matrix, and holds no layer that does."""
    is_users = is_users_code(type(module).__module__)
    if not (is_users and LayerSignature(module).takes_matrix and mixes_nodes(module)):
        return False
    return not any(
        _is_known_layer(own) or _is_dense_layer(own) for own in list(module.modules())[1:]
    )


def find_graph_layers(model: torch.nn.Module, named: Sequence[str] = ()) -> Layers:
    """Returns the graph layers by name, in the order of registration, but not those within one.

    A module in `named` counts as a layer unless it holds some.
    """
    layers: Layers = {}
    for name, module in model.named_modules():
        if any(is_within(name, outer) for outer in layers):
            continue
        is_changed = isinstance(runner_of(module), (AcceleratedForward, FullyAdjacentForward))
        is_layer = is_changed or _is_known_layer(module) or (name != "" and _is_dense_layer(module))
        if not is_layer and _is_plain_layer(module):
            holds_named = any(own != name and is_within(own, name) for own in named)
            is_stack = name == "" and any(map(_passes_messages, list(module.modules())[1:]))
            is_layer = not (holds_named or is_stack)
        if not is_layer and name and name in named and is_users_code(type(module).__module__):
            is_layer = not any(
                _is_known_layer(own) or _is_plain_layer(own) or _is_dense_layer(own)
                for own in module.modules()
            )
        if is_layer:
            layers[name] = module
    return layers


def graph_layers(model: torch.nn.Module, named: Sequence[str] = ()) -> Layers:
    """Like `find_graph_layers`, but raises if there are none."""
    check_model(model)
    layers = find_graph_layers(model, named)
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds no graph layer: no module takes an edge_index, alone or "
            "in a Data, and reduces over it, or multiplies by an adj. To fully_adjacent, name the "
            "module with layer=... Or add oversquash_ext.nn.FullyAdjacent to the model, as in "
            "examples/padded_model.py."
        )
    return layers


def is_within(name: str, outer: str) -> bool:
    return outer in ("", name) or name.startswith(f"{outer}.")


def named_layers(layers: Layers, wanted: Sequence[str]) -> list[str]:
    """Resolves the user's names. That of a block, such as a GPSConv, stands for its layers."""
    names = []
    for outer in wanted:
        found = [name for name in layers if outer and is_within(name, outer)]
        if not found:
            raise ValueError(f"The model has no graph layer {outer!r}. It has {', '.join(layers)}.")
        names += found
    if not names:
        raise ValueError("layer is empty: name at least one layer, or leave it out")
    return list(dict.fromkeys(names))


def without_scorers(model: torch.nn.Module, layers: Layers) -> Layers:
    """Leaves out the layers that only score nodes for a pooling, as in SAGPooling."""
    pools = {name: own for name, own in model.named_modules() if name and name not in layers}
    pools = {
        name: own
        for name, own in pools.items()
        if "pool" in type(own).__name__.lower() or _is_pygs_pooling(own)
    }

    def is_scorer(name: str, layer: torch.nn.Module) -> bool:
        around = [pool for outer, pool in pools.items() if is_within(name, outer)]
        is_scalar = getattr(layer, "out_channels", None) == 1
        return any(is_scalar or _is_pygs_pooling(pool) for pool in around)

    return {name: layer for name, layer in layers.items() if not is_scorer(name, layer)}


def _is_pygs_pooling(module: torch.nn.Module) -> bool:
    packages = ("torch_geometric.nn.pool.", "torch_geometric.nn.aggr.")
    return any(kind.__module__.startswith(packages) for kind in type(module).__mro__)


def last_layers(model: torch.nn.Module, layers: Layers, example: Any) -> list[str]:
    """Names the last graph layer, and those that are known to run beside it."""
    if not (layers := without_scorers(model, layers)):
        raise ValueError(
            "The model's graph layers only score nodes for a pooling. Name one with layer=..."
        )
    units = units_of(model, layers)
    if example is None:
        last = [units[next(reversed(layers))]]
    elif (run := dry_run(model, layers, *example_call(model, example))).calls:
        last = last_units(run, units)
    else:
        raise ValueError("no graph layer ran on the example. Name the layer with layer=...")
    names = []
    for unit in last:
        within = [name for name in layers if units[name] == unit]
        if block_of_edge_types(model, within[0]) is not None:  # An edge type may have several.
            depth = unit.count(".") + 2
            within = list({".".join(own.split(".")[:depth]): own for own in within}.values())
        for name in within:
            outer = _outer_of_kind(model, name, _DIRECTED)
            outer = name if outer is None else outer
            names += [own for own in layers if is_within(own, outer)]
    return list(dict.fromkeys(names))


def units_of(model: torch.nn.Module, layers: Layers) -> dict[str, str]:
    """Names for each layer the block with which it runs as one layer, or else the layer itself."""
    units = {}
    for name in layers:
        blocks = block_of_edge_types(model, name), _outer_of_kind(model, name, _DIRECTED), name
        units[name] = next(own for own in blocks if own is not None)
    return units


def refuse_merged_types(model: torch.nn.Module, layer: str) -> None:
    if _outer_of_kind(model, layer, _WITH_BASES) is not None:
        raise TypeError("to_hetero_with_bases merges all edge types into one list. Use to_hetero.")


def makes_several_passes(model: torch.nn.Module, layer: str) -> bool:
    """Whether the layer's calls that do not feed each other are known to be passes of their own."""
    is_infomax = _outer_of_kind(model, layer, _INFOMAX) is not None
    return is_infomax or block_of_edge_types(model, layer) is not None


def _outer_of_kind(model: torch.nn.Module, layer: str, kind: str) -> str | None:
    parts = layer.split(".")
    names = (".".join(parts[:count]) for count in range(len(parts)))
    return next((name for name in names if _is_one_of(model.get_submodule(name), kind)), None)


def block_of_edge_types(model: torch.nn.Module, layer: str) -> str | None:
    """Names the container in which `to_hetero` or a HeteroConv keeps a layer for each edge type."""
    for name, module in model.named_modules():
        if not is_within(layer, name):
            continue
        if _is_one_of(module, f"{_CONV}hetero_conv.HeteroConv"):
            return f"{name}.convs".lstrip(".")
        # to_hetero names a layer's copies source__relation__target.
        if isinstance(module, torch.fx.GraphModule):
            parts = layer.split(".")
            typed = [place for place, part in enumerate(parts) if part.count("__") >= 2]
            if typed:
                return ".".join(parts[: typed[0]])
    return None


def example_call(model: torch.nn.Module, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(example, Mapping) or not all(isinstance(key, str) for key in example):
        return example if isinstance(example, tuple) else (example,), {}
    signature = model_signature(model)
    call = signature.bind((), dict(example))
    return without_added(signature, call, "batch", "batch_dict", "mask").unbind()
