"""Says in words how each changed layer runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from oversquash_ext._convert import gps
from oversquash_ext._convert.adapters.pairwise import IN_TILES
from oversquash_ext._convert.call import LayerRunner
from oversquash_ext._convert.context import context_of
from oversquash_ext._convert.find_layers import check_model, find_graph_layers
from oversquash_ext._convert.in_model import FullyAdjacentInModel
from oversquash_ext._convert.module import FullyAdjacent
from oversquash_ext._convert.on_edges import plans_on_edges
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.patch import runner_of
from oversquash_ext._convert.plans import Plan, Unsupported
from oversquash_ext._layers.layer import GraphLayer

_ON_LAZY_EDGES = "its own code, on lazy edges"
_SYMBOLIC = Plan(None, _ON_LAZY_EDGES, "known after a call", _ON_LAZY_EDGES)


def explain(model: torch.nn.Module) -> str:
    """Says which layers were changed, by what method and at what cost, and what to beware of.

    It reports each layer's latest call in training and in evaluation. For a mode that has not run,
    it gives the method that is expected, and says so. For a layer of several steps, it says which
    still read the real edges.

    Args:
        model: any module, changed or not.

    Returns:
        A few lines for each layer. Costs leave out the linear maps. In them, n is a graph's nodes,
        E its edges, d the width and K the hops.

    Examples:
        >>> print(ox.explain(ox.nn.FullyAdjacent(ox.nn.SAGEConv(8, 8))))
        model (SAGEConv): fully adjacent
          pool, broadcast, add the node's own term; cost n d (expected: it has not run yet)
    """
    check_model(model)
    is_accelerated = any(own.is_accelerated for own in map(context_of, model.modules()) if own)
    layers, lines, details = find_graph_layers(model), [], list[str]()
    readers = [
        name for name, own in layers.items() if not isinstance(runner_of(own), FullyAdjacentForward)
    ]
    for name, module in model.named_modules():
        layer, runner = module, runner_of(module)
        if isinstance(module, FullyAdjacent):
            layer, runner = module.conv, module._runner  # type: ignore[assignment]
        if isinstance(runner, LayerRunner):
            title, *details = _of_changed(layer, runner)
            if isinstance(runner, FullyAdjacentInModel):
                details += _of_steps(layer, runner, readers)
        elif is_accelerated and (name in layers or gps.is_gps_conv(layer)):
            why = plans_on_edges(layer)[1] if name in layers else gps.unsupported_reason(layer)
            title, details = "left alone", []
            title += f": {why.reason}" if isinstance(why, Unsupported) else ""
        else:
            continue
        lines += [f"{name or 'model'} ({type(layer).__name__}): {title}"]
        lines += [f"  {line}" for line in details]
    return "\n".join(lines) or "No layer of this model is changed."


def _of_changed(layer: Any, runner: LayerRunner) -> Iterator[str]:
    ran, expected = [runner.last_plan(mode) for mode in (False, True)], _expected(layer, runner)
    plans = [
        ran[mode] or _expectation(expected[mode], expected[not mode], ran[not mode])
        for mode in (True, False)
    ]
    if not isinstance(runner, FullyAdjacentForward):
        yield "accelerated"
        yield from _by_mode(runner, [_on_edges(runner, plan) for plan in plans])
        return
    notes = ["without self pairs"] * (not runner.self_pairs)
    yield ", ".join(["fully adjacent", *notes, *["beside the real edges"] * runner.keep_edges])
    yield from _by_mode(runner, [_on_pairs(runner, plan) for plan in plans])
    fast = [plan for plan in plans if isinstance(plan, Plan)]
    if any(plan.method == IN_TILES for plan in fast):
        yield f"under torch.compile: one tile, of at most {runner.values.max_pairs:,} pairs"
    if fast and fast[0].unused:
        yield f"unused, with a gradient of zero: {', '.join(fast[0].unused)}"
    if any(plan.makes_nodes_equal for plan in fast):
        yield (
            "warning: all nodes of a graph get the same output from this layer. For a node-level "
            "task, use keep_edges=True with edge_weight='mean'."
        )


def _of_steps(layer: Any, runner: FullyAdjacentInModel, readers: list[str]) -> Iterator[str]:
    """Says for a layer of several steps which read the real edges, and which other layers do."""
    steps, chosen = runner.steps.latest[0], runner.steps.chosen
    count, mark = runner.steps.within.known_count(layer), ""
    if chosen is None:
        steps = (True,) * (count or runner.steps.within.latest or 1) * max(len(steps), 1)
    elif not steps and count is not None:
        total = count * runner.steps.registrations
        steps, mark = chosen.among(0, total, total), " (expected: it has not run yet)"
    if chosen is not None and not steps:
        yield f"steps {_listed(chosen.numbers)} are fully adjacent; any others read the real edges"
    elif chosen is not None or len(steps) > 1:
        on_pairs = [step for step, is_chosen in enumerate(steps) if is_chosen]
        real = [step for step, own in enumerate(steps) if runner.keep_edges or not own]
        yield (
            f"steps: {len(steps)}; fully adjacent: {_listed(on_pairs)}; on the real edges: "
            f"{_listed(real)}{mark}"
        )
    else:
        return
    yield f"other layers on the real edges: {_listed(readers)}"


def _listed(items: Sequence[Any]) -> str:
    return ", ".join(map(str, items)) or "none"


def _expected(layer: Any, runner: LayerRunner) -> list[Plan | Unsupported]:
    is_dense = isinstance(runner, FullyAdjacentForward) and runner.is_dense
    as_it_is = is_dense or isinstance(runner, gps.AcceleratedGPS) or isinstance(layer, GraphLayer)
    plans = runner.static_plans(layer)
    return [own if as_it_is or isinstance(own, Plan) else _SYMBOLIC for own in plans]


def _expectation(
    plan: Plan | Unsupported, other: Plan | Unsupported, other_ran: Plan | Unsupported | None
) -> Plan | Unsupported:
    """Expects of one mode what ran in the other, unless their own plans differ."""
    is_alike = type(plan) is type(other) and plan[1:3] == other[1:3]
    return other_ran if other_ran is not None and is_alike else plan


def _by_mode(runner: LayerRunner, texts: list[str]) -> list[str]:
    """Lays out the texts for training and for evaluation, and marks what has not run."""
    has_run = [runner.last_plan(mode) is not None for mode in (True, False)]
    marks = ["" if ran else " (expected: it has not run yet)" for ran in has_run]
    if texts[0] == texts[1]:
        return [texts[0] + min(marks)]
    return [f"in training: {texts[0]}{marks[0]}", f"in evaluation: {texts[1]}{marks[1]}"]


def _on_pairs(runner: FullyAdjacentForward, plan: Plan | Unsupported) -> str:
    if isinstance(plan, Unsupported):
        limit = runner.values.max_pairs
        listed = "the real matrix" if runner.is_dense else "explicit edges"
        return f"{listed}, at most {limit:,} ({plan.reason}); cost n² d time and memory"
    if runner.is_dense:
        return f"{plan.method}; cost {plan.cost}"
    if runner.keep_edges and plan.method == plan.on_edges:
        return f"{plan.method}; cost {'' if plan is _SYMBOLIC else 'E d + '}{plan.cost}"
    if runner.keep_edges:
        return f"{plan.method}, and {plan.on_edges} over the edges; cost E d + {plan.cost}"
    return f"{plan.method}; cost {plan.cost}"


def _on_edges(runner: LayerRunner, plan: Plan | Unsupported) -> str:
    if isinstance(plan, Unsupported):
        return f"its own forward ({plan.reason})"
    if isinstance(runner, gps.AcceleratedGPS) or plan is _SYMBOLIC:
        return f"{plan.method}; cost {plan.cost}"
    return f"{plan.on_edges}; cost E d"
