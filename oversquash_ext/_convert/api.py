"""`fully_adjacent`, `accelerate` and `restore`, which change a model in place."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from oversquash_ext._convert import gps, patch
from oversquash_ext._convert.arguments import LayerSignature
from oversquash_ext._convert.batches import BatchRules
from oversquash_ext._convert.context import ModelContext, context_of
from oversquash_ext._convert.find_layers import (
    Layers,
    block_of_edge_types,
    check_model,
    example_call,
    find_graph_layers,
    graph_layers,
    last_layers,
    makes_several_passes,
    named_layers,
    refuse_merged_types,
    units_of,
    without_scorers,
)
from oversquash_ext._convert.in_model import FullyAdjacentInModel, runner_class
from oversquash_ext._convert.last_layer import LastLayerCheck
from oversquash_ext._convert.on_edges import (
    AcceleratedForward,
    UnpackGraph,
    can_be_lowered,
    plans_on_edges,
)
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.plans import Plan
from oversquash_ext._convert.remembering import Placement, RememberChange, remember
from oversquash_ext._convert.steps import methods
from oversquash_ext._convert.steps.choice import ChosenSteps, parse_steps
from oversquash_ext._convert.steps.runner import StepRunner
from oversquash_ext._convert.steps.totals import StepTotals
from oversquash_ext._layers.layer import GraphLayer
from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS

Model = TypeVar("Model", bound=torch.nn.Module)


def fully_adjacent(
    model: Model,
    layer: str | Sequence[str] | None = None,
    *,
    steps: int | Sequence[int] | Literal["all"] | None = None,
    example: Any = None,
    single_graph: bool = False,
    check_batch: bool = True,
    self_pairs: bool = True,
    keep_edges: bool = False,
    edge_weight: float | Literal["mean"] | None = None,
    edge_attr: float | Sequence[float] | Tensor | None = None,
    edge_type: int | None = None,
    max_pairs: int = DEFAULT_MAX_PAIRS,
) -> Model:
    """Makes a model's last graph layer fully adjacent, in place, and returns the model.

    No weights are added or renamed. The model then needs the graph of each node on every call: from
    its own `batch` argument, from a PyG `Batch`, from `batch=` or `batch_dict=`, which it now
    always accepts, or from `graphs`.

    Args:
        model: a model that holds graph layers: your own, PyG's or those of `oversquash_ext.nn`.
        layer: the name of the layer to change, such as "convs.2", or several names. It may be any
            module that is handed edges, and a block such as a `GPSConv` stands for the graph layers
            in it. By default, the graph layer that was registered last, but no scorer of a pooling;
            in a heterogeneous model, one for each edge type.
        steps: which of a layer's propagations in one pass are fully adjacent, counting every call
            of tied weights: a number, a list or "all". They count from 0, or from the end as -1.
            By default all, unless no layer is named and that would leave the edges unread.
        example: input for a dry run, on copies, that finds the layers which run last: one
            argument, a tuple of them, or a dict of keyword arguments.
        single_graph: take input without a batch to be one graph. Otherwise it is an error, so
            graphs are never mixed silently. It is not for sampled mini-batches.
        check_batch: raise if a real edge joins two graphs of the batch, or if another of the
            model's batches fits the layer as well. Turn it off for groups chosen on purpose.
        self_pairs: whether each node is its own neighbour. A layer's own `add_self_loops` overrides
            False.
        keep_edges: add the pairs to the real edges, as one more relation, and do not replace them.
        edge_weight: the positive weight of every pair; by default 1. With "mean" it is 1/n of its
            graph, so that all of a node's pairs together weigh as one real edge.
        edge_attr: the features of every pair, as a vector or one number; by default zeros. It may
            be a parameter of the model. It takes the dtype of the real features; without those, an
            integer tensor stays one for your own layers.
        edge_type: the relation of every pair; by default 0, and with `keep_edges` the last one.
        max_pairs: the most pairs of a batch to list as explicit edges, for a step with no rule.

    Returns:
        The same model. `save` keeps the change beside its weights.

    Examples:
        >>> from torch_geometric.nn import GCN
        >>> model = ox.fully_adjacent(GCN(8, 16, num_layers=3))
        >>> x, edge_index = torch.randn(5, 8), torch.tensor([[0, 1, 3], [1, 2, 4]])
        >>> model(x, edge_index, batch=torch.tensor([0, 0, 0, 1, 1])).shape
        torch.Size([5, 16])
        >>> ox.explain(model).splitlines()[0]
        'convs.2 (GCNConv): fully adjacent'
    """
    named = [] if layer is None else [layer] if isinstance(layer, str) else list(layer)
    layers = unchanged_layers(model, named)
    values = PairValues(model, edge_weight, edge_attr, edge_type, max_pairs)
    names = last_layers(model, layers, example) if layer is None else named_layers(layers, named)
    chosen = parse_steps(steps)
    placement: Placement = {
        "layer": names,
        "is_named": layer is not None,
        "has_example": example is not None,
        "steps": None if steps is None else "all" if chosen is None else list(chosen.numbers),
        "keep_edges": bool(keep_edges),
        "check_batch": bool(check_batch),
    }
    change = prepare_change(
        model, layers, placement, values, single_graph=single_graph, self_pairs=self_pairs
    )
    totals = change().totals.get("forward")
    if totals is not None and example is not None:
        totals.of_call(model, *example_call(model, example))
    return model


def prepare_change(
    model: torch.nn.Module,
    layers: Layers,
    placement: Placement,
    values: PairValues,
    *,
    single_graph: bool,
    self_pairs: bool,
) -> Callable[[], ModelContext]:
    """Raises any refusal, and returns the function that makes the layers fully adjacent."""
    names, steps, keep_edges = placement["layer"], placement["steps"], placement["keep_edges"]
    is_named = placement["is_named"]
    chosen_steps, others = parse_steps(steps), without_scorers(model, layers)
    others = {name: module for name, module in others.items() if name not in names}
    is_default = not is_named and steps is None and not keep_edges
    units = units_of(model, {name: layers[name] for name in [*others, *names]})
    # Branches that an example has shown may run one after another.
    are_watched = not is_named and len({units[name] for name in names}) == 1
    registered = [module for _, module in model.named_modules(remove_duplicate=False)]

    runners = {}
    for name in names:
        step_runner = StepRunner(
            layers[name],
            name,
            chosen_steps,
            registrations=sum(module is layers[name] for module in registered),
            needs_real_step=is_default and (not others or are_watched),
            is_alone=not others,
        )
        try:
            refuse_merged_types(model, name)
            if patch.has_own_forward(layers[name]):
                raise TypeError("its forward was replaced on the instance.")
            runners[name] = runner_class(layers[name])(
                layers[name], step_runner, values, self_pairs=self_pairs, keep_edges=keep_edges
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot make '{name}' fully adjacent: {error}") from None
    for chosen in values.chosen():
        if not any(chosen in runner.signature.names for runner in runners.values()):
            raise ValueError(f"{chosen} was set, but '{names[0]}' takes none")

    def change() -> ModelContext:
        context = context_of(model) or ModelContext(model)
        is_dense = [runner.is_dense for runner in runners.values()]
        needs_batch = not (single_graph or all(is_dense))
        context.rules = BatchRules(
            needs_batch, any(is_dense), placement["check_batch"], single_graph
        )
        for name, runner in runners.items():
            runner.context = context
            runner.steps.attach(layers[name], context)
            patch.apply(layers[name], runner)
            context.handles.append(remember(layers[name], {"changed_layer": name}))
        if not is_named:
            is_typed = block_of_edge_types(model, names[-1]) is not None
            is_shared = is_typed and any(own.steps.registrations > 1 for own in runners.values())
            seeks_heads = bool(others) and not placement["has_example"]
            may_repeat = steps is not None or is_shared
            context.last_layer = LastLayerCheck(
                model, names, units if seeks_heads else {}, may_repeat=may_repeat
            )
            for name, module in others.items() if are_watched else ():
                context.handles += context.last_layer.watch(context, name, module)
        if not is_named or chosen_steps is not None:
            context.check_placement(model)
        if chosen_steps is not None:
            _count_steps(model, context, names, chosen_steps)
        totals = context.totals.get("forward") if placement["has_example"] else None
        hook = RememberChange(placement, values, totals, single_graph, self_pairs)
        context.handles.append(model.register_state_dict_post_hook(hook))
        return context

    return change


def _count_steps(
    model: torch.nn.Module, context: ModelContext, names: list[str], chosen: ChosenSteps
) -> None:
    wrapped = methods.methods_reaching(model, names)
    context.totals = {name: StepTotals(names, name, True) for name in wrapped if name != "forward"}
    has_several = makes_several_passes(model, names[-1])
    if chosen.counts_from_end or has_several:
        context.totals["forward"] = StepTotals(names, "forward", has_several)
    methods.apply(model, wrapped, context)


def unchanged_layers(model: torch.nn.Module, named: Sequence[str]) -> Layers:
    layers = graph_layers(model, named)
    if "" in layers:
        raise ValueError(
            f"{type(model).__name__} is itself a graph layer: use oversquash_ext.nn.FullyAdjacent."
        )
    for name, module in layers.items():
        if isinstance(patch.runner_of(module), FullyAdjacentInModel):
            raise ValueError(
                f"'{name}' is already fully adjacent. To change several layers, name them all in "
                "one call: fully_adjacent(model, layer=[...])."
            )
    return layers


def accelerate(model: Model) -> Model:
    """Runs a model's sparse layers on the fused kernels, in place, and returns the model.

    Its results stay the same, up to rounding and the random stream of attention dropout. Your
    own layers are served too, and `explain` says how. The model then takes a built
    `Adjacency` wherever it took an `edge_index`.

    Args:
        model: a model that holds graph layers: your own, PyG's or those of `oversquash_ext.nn`.

    Returns:
        The same model, with the same parameters and `state_dict` keys.

    Examples:
        >>> from torch_geometric.nn import GAT
        >>> model = GAT(8, 16, num_layers=2)
        >>> x, edge_index = torch.randn(5, 8), torch.tensor([[0, 1, 3], [1, 2, 4]])
        >>> before = model(x, edge_index)
        >>> torch.allclose(ox.accelerate(model)(x, edge_index), before, atol=1e-5)
        True
    """
    check_model(model)
    blocks = list(filter(gps.is_gps_conv, model.modules()))
    layers = (find_graph_layers(model) if blocks else graph_layers(model)).values()
    unchanged = [layer for layer in layers if patch.runner_of(layer) is None]
    is_served = list(map(_gains_by_accelerating, unchanged))
    context = context_of(model) or ModelContext(model)
    for layer, gains in zip(unchanged, is_served, strict=True):
        if gains:
            patch.apply(layer, AcceleratedForward(layer, context))
        elif not context.is_accelerated and LayerSignature(layer).edges is not None:
            hook = UnpackGraph(layer, context)
            context.handles.append(layer.register_forward_pre_hook(hook, with_kwargs=True))
    for block in blocks:
        if patch.runner_of(block) is None and gps.unsupported_reason(block) is None:
            patch.apply(block, gps.AcceleratedGPS(block, context))
    if not context.is_accelerated:
        context.handles.append(remember(model, {"accelerated": True}))
    context.is_accelerated = True
    context.unpacks_graphs = not all(isinstance(layer, GraphLayer) for layer in layers)
    return model


def _gains_by_accelerating(layer: torch.nn.Module) -> bool:
    if any(isinstance(own, Plan) for own in plans_on_edges(layer)):
        return True
    signature = LayerSignature(layer)
    takes_edges = signature.edges is not None and not signature.takes_matrix
    return takes_edges and can_be_lowered(layer) and not patch.has_own_forward(layer)


def restore(model: Model) -> Model:
    """Undoes `fully_adjacent` and `accelerate`, in place, and returns the model.

    Args:
        model: the model that was changed, or one that holds it. It may be unchanged.

    Returns:
        The same model. The weights stay as they are now.

    Examples:
        >>> from torch_geometric.nn import GCN
        >>> model = ox.fully_adjacent(GCN(8, 16, num_layers=3))
        >>> ox.explain(ox.restore(model))
        'No layer of this model is changed.'
    """
    check_model(model)
    contexts = {context_of(module): module for module in model.modules()}
    changed = []
    for name, module in model.named_modules():
        if (runner := patch.runner_of(module)) is None:
            continue
        if runner.context not in contexts:
            raise ValueError(
                f"'{name or type(module).__name__}' was changed as part of a larger model. "
                "Restore that model."
            )
        changed.append(module)
    for module in changed:
        patch.undo(module)
    for context, module in contexts.items():
        if context is not None:
            context.detach(module)
    return model
