from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from oversquash_ext._convert import accelerated_gps as gps
from oversquash_ext._convert.accelerate import AcceleratedLayer, forecast
from oversquash_ext._convert.adapters.pairwise import IN_TILES
from oversquash_ext._convert.adjacent_layer import AdjacentLayer
from oversquash_ext._convert.find_layers import check_model, find_graph_layers
from oversquash_ext._convert.module import FullyAdjacent
from oversquash_ext._convert.patch import change_of
from oversquash_ext._convert.plans import Plan
from oversquash_ext._convert.runner import Runner
from oversquash_ext._convert.scope import scopes_of
from oversquash_ext._convert.shared_graphs import SharedGraphs


def explain(model: torch.nn.Module) -> str:
    """Says which layers were changed, by what method and at what cost, and what to beware of.

    Costs leave out the linear maps: n is a graph's nodes, E its edges, d the width and K the hops.
    """
    check_model(model)
    is_accelerated = any(
        isinstance(scope, SharedGraphs) and scope.is_accelerated for scope in scopes_of(model)
    )
    layers, lines = find_graph_layers(model), []
    for name, module in model.named_modules():
        change = change_of(module)
        layer = module.conv if isinstance(module, FullyAdjacent) else module
        if isinstance(module, FullyAdjacent):
            found = _fully_adjacent(layer, module._runner, module.self_pairs, keep_edges=False)
        elif isinstance(change, AdjacentLayer):
            found = _fully_adjacent(layer, change.runner, change.self_pairs, change.keep_edges)
        elif isinstance(change, AcceleratedLayer):
            found = iter(["accelerated", *_by_mode(forecast(layer), _on_edges)])
        elif is_accelerated and gps.is_gps_conv(module):
            found = iter(_of_gps(module))
        elif is_accelerated and name in layers:
            reason = forecast(layer)[0]
            found = iter([f"left alone: {reason}" if isinstance(reason, str) else "left alone"])
        else:
            continue
        lines.append(f"{name or 'model'} ({type(layer).__name__}): {next(found)}")
        lines += [f"  {line}" for line in found]
    return "\n".join(lines) or "No layer of this model is changed."


def _of_gps(block: torch.nn.Module) -> list[str]:
    if (reason := gps.obstacle(block)) is not None:
        return [f"left alone: {reason}"]
    return ["left alone"] if change_of(block) is None else ["accelerated", gps.METHOD]


def _fully_adjacent(
    layer: Any, runner: Runner, self_pairs: bool, keep_edges: bool
) -> Iterator[str]:
    notes = ["without self pairs"] * (not self_pairs) + ["beside the real edges"] * keep_edges
    yield ", ".join(["fully adjacent", *notes])
    plans = runner.forecast(layer, self_pairs=self_pairs, keep_edges=keep_edges)
    yield from _by_mode(plans, partial(_on_pairs, runner.values.max_pairs, keep_edges))
    fast = [plan for plan in plans if isinstance(plan, Plan)]
    if any(plan.method == IN_TILES for plan in fast):
        yield f"under torch.compile: one tile, of at most {runner.values.max_pairs:,} pairs"
    if fast and fast[0].unused:
        yield f"unused, with a gradient of zero: {', '.join(fast[0].unused)}"
    if any(plan.makes_nodes_equal for plan in fast):
        yield (
            "warning: all nodes of a graph get the same output from this layer. For a node-level "
            "task, add a residual connection or jumping knowledge, or keep the real edges with "
            "keep_edges=True."
        )


def _by_mode(plans: list[Plan | str], describe: Callable[[Plan | str], str]) -> list[str]:
    training, evaluation = map(describe, plans)
    if training == evaluation:
        return [training]
    return [f"in training: {training}", f"in evaluation: {evaluation}"]


def _on_pairs(max_pairs: int, keep_edges: bool, plan: Plan | str) -> str:
    if isinstance(plan, str):
        return f"explicit edges, at most {max_pairs:,} ({plan}); cost n² d time and memory"
    if keep_edges:
        return f"{plan.method}, and {plan.on_edges} over the edges; cost E d + {plan.cost}"
    return f"{plan.method}; cost {plan.cost}"


def _on_edges(plan: Plan | str) -> str:
    return f"its own forward ({plan})" if isinstance(plan, str) else f"{plan.on_edges}; cost E d"
