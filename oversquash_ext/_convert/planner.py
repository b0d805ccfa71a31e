"""Makes a layer's plan, and keeps it until something that it depends on changes."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn

from oversquash_ext._compat import modules, pyg
from oversquash_ext._compat.tracing import runs_while_tracing
from oversquash_ext._convert.adapters import adapter_of
from oversquash_ext._convert.patch import runner_of, unchanged_type
from oversquash_ext._convert.plans import (
    NO_ADAPTER,
    UNKNOWN_CLASS,
    Adapter,
    CallSpec,
    Plan,
    Unsupported,
)
from oversquash_ext._layers.row_maps import ignores_leading_dimensions, is_linear_map

_END = (object(),)  # It shows a change in the length of a table.
_LIBRARIES = ("torch.", "torch_geometric.", "oversquash_ext.")
_STEPS = ("message", "aggregate", "update", "edge_update", "message_and_aggregate")


def make_plan(layer: Any, spec: CallSpec) -> Plan | Unsupported:
    adapter = adapter_of(layer)
    plan = adapter.plan(layer, spec)
    if isinstance(plan, Unsupported):
        return plan
    is_weighed = spec.pairs_weigh_mean or (spec.edges and spec.pair_weight is not None)
    if is_weighed and not plan.weighs_pairs:
        return Unsupported("its fast form cannot weigh the pairs")
    if spec.edges and spec.has_pair_attr and "edge_attr" not in plan.arguments:
        return Unsupported("the pairs have features of their own beside the real edges")
    reason = _customisation(layer, adapter)
    if reason is None and spec.has_samples:
        reason = _why_not_by_sample(layer, plan)
    if reason is not None:
        return Unsupported(reason)
    only_sums = str(getattr(layer, "aggr", "sum")) in ("sum", "add", "mean")
    return plan if only_sums else plan._replace(saves_input=True)


def static_plans(layer: nn.Module, spec: CallSpec) -> list[Plan | Unsupported]:
    """Returns the plans for evaluation and for training, as far as they are known before a call."""
    modes = {module: module.training for module in layer.modules()}
    plans = []
    try:
        for training in (False, True):
            for module in modes:
                module.training = training
            plans.append(make_plan(layer, spec))
    finally:
        for module, mode in modes.items():
            module.training = mode
    return plans


def _customisation(layer: Any, adapter: Adapter) -> str | None:
    """Says what the user did to this layer that a fast form would pass over."""
    for step, hooks in pyg.step_hook_tables(layer):
        if hooks:
            return f"it has a hook on {step}"
    if (method := _replaced_method(layer)) is not None:
        return f"its {method} was replaced"
    if getattr(layer, "explain", None) is True:
        return "an explainer masks its edges"
    if getattr(layer, "node_dim", 0) not in (0, -2):
        return f"it has node_dim={layer.node_dim}"
    for name, child in modules.child_table(layer).items():
        if child is None or name in adapter.calls_as_is or name in adapter.inspects:
            continue
        if not (_is_stock(child) if name == "aggr_module" else is_linear_map(child)):
            return f"its {name} has a hook, or was replaced"
    return None


def _replaced_method(layer: Any) -> str | None:
    kind = unchanged_type(layer)
    for name in _method_names(kind):
        if name in layer.__dict__ and not pyg.is_stock_propagate(layer, layer.__dict__[name]):
            return name
    return _patched_method(kind)


@runs_while_tracing
def _method_names(kind: type) -> tuple[str, ...]:
    """Lists the methods by which a class computes. A `forward` on the instance wraps ours."""
    own = [name for name in dir(kind) if not hasattr(nn.Module, name)]
    return tuple(name for name in own if callable(getattr(kind, name)))


@runs_while_tracing
def _patched_method(kind: type) -> str | None:
    """Names a step that was replaced on the class itself."""
    for name in ("forward", *_STEPS):
        origin = getattr(getattr(kind, name, None), "__globals__", {"__name__": "torch."})
        if not origin["__name__"].startswith(_LIBRARIES):
            return name
    return None


def _is_stock(module: nn.Module) -> bool:
    for part in module.modules():
        if not type(part).__module__.startswith(_LIBRARIES) or modules.is_hooked(part):
            return False
    return True


def _why_not_by_sample(layer: Any, plan: Plan) -> str | None:
    """Samples run as more graphs, which no part of the layer may be able to tell."""
    if getattr(layer, "node_dim", 0) != -2 or plan.on_cached_graph:
        return "x is not a matrix"
    for name, child in modules.child_table(layer).items():
        if name not in ("aggr_module", plan.then) and not ignores_leading_dimensions(child):
            return f"x has samples, and its {name} may mix them"
    return None


class _Inputs(NamedTuple):
    """What a plan may have read. The tables are live, so reading them again shows any change."""

    parts: list[nn.Module]
    tables: list[Iterable[Any]]
    empty_tables: list[Any]  # Most are, and asking is quicker than reading them.

    def now(self, layer: nn.Module) -> Iterable[Any]:
        last = any(self.empty_tables), _END
        return chain(vars(layer).values(), map(type, self.parts), *self.tables, last)


class _Kept(NamedTuple):
    plan: Plan | Unsupported
    inputs: _Inputs
    values: list[Any]  # as they were, but for the layer's runner, which would make a cycle
    matches: int


class PlanCache:
    """The plans of one layer. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._kept: dict[tuple[CallSpec, bool], _Kept] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCache, ()

    def get(self, layer: nn.Module, spec: CallSpec) -> Plan | Unsupported:
        if torch.compiler.is_compiling():  # The compiler's own guards then do this work.
            return make_plan(layer, spec)
        key = spec, layer.training
        kept = self._kept.get(key)
        if kept is None or sum(map(is_, kept.inputs.now(layer), kept.values)) != kept.matches:
            if adapter_of(layer) is NO_ADAPTER:  # Then do not hold on to what the layer stores.
                return UNKNOWN_CLASS
            plan, inputs = make_plan(layer, spec), _inputs(layer, spec)
            own = runner_of(layer) or _END
            values = [_END if value is own else value for value in inputs.now(layer)]
            matches = sum(map(is_, inputs.now(layer), values))
            kept = self._kept[key] = _Kept(plan, inputs, values, matches)
        return kept.plan


def _inputs(layer: nn.Module, spec: CallSpec) -> _Inputs:
    adapter, children = adapter_of(layer), modules.child_table(layer)
    read = [name for name in children if spec.has_samples or name not in adapter.calls_as_is]
    parts = [
        part for name in read if children[name] is not None for part in children[name].modules()
    ]
    tables: list[Any] = [vars(unchanged_type(layer)), children, *modules.global_hook_tables()]
    tables += [hooks for _, hooks in pyg.step_hook_tables(layer)]
    for part in parts:
        tables += [vars(part), modules.child_table(part), *modules.hook_tables(part)]
    lists = [value for part in parts for value in vars(part).values() if type(value) is list]
    filled = [table.values() for table in tables if table]
    return _Inputs(parts, [*filled, *lists], [table for table in tables if not table])
