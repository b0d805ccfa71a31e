from typing import Any

import torch
from torch import Tensor

from oversquash_ext._topology.graph import count_of, seed_of
from oversquash_ext._topology.partition import Floats, Integers
from oversquash_ext.diagnostics._estimate import Estimate
from oversquash_ext.diagnostics._probe import Probe
from oversquash_ext.diagnostics._sample import HopMeans, Sample

_HUB_HOPS = 4


def jacobian_sensitivity(
    model: torch.nn.Module,
    *inputs: Any,
    layer: str | None = None,
    samples: int = 32,
    seed: int = 0,
    symmetrize: bool = False,
    **keywords: Any,
) -> Estimate:
    """Measures how much a node's input moves another node's output, by their distance.

    Zeros beyond the model's depth are under-reaching, and a steep fall before it is
    over-squashing. A copy of the model runs, in evaluation mode. Hops follow the `flow` of PyG's
    layers, and pairs without a path are left out.

    Args:
        model: a PyG or `ox.nn` model. With a `batch`, it must keep its graphs apart, since one
            backward pass serves them all.
        *inputs: the model's own: `x` [N, C], `edge_index` [2, E] and so on, or a PyG `Data`. If x
            holds integers, the input of the first graph layer takes its place.
        layer: the module whose output is h. By default h is the model's output or, if that has no
            row for each node, the last such output of a graph layer.
        samples: about this many targets v in each graph. Each takes a backward pass for each
            channel of h.
        seed: decides that sample.
        symmetrize: count hops along edges either way, for a model that passes messages both ways.
        **keywords: the model's own.

    Returns:
        [R + 1], for the greatest distance R that was met. Entry r is the mean Frobenius norm of
            ∂hᵥ/∂xᵤ over the pairs with r hops from u to v. `error` is half a 95% interval, and
            infinite at a distance that only one sampled target met.

    Examples:
        >>> path = torch.tensor([[0, 1, 2], [1, 2, 3]])
        >>> model, x = ox.nn.GCNConv(8, 2), torch.randn(4, 8)
        >>> (ox.diagnostics.jacobian_sensitivity(model, x, path).value > 0).tolist()
        [True, True, False, False]
    """
    samples, seed = count_of(samples, "samples", 2), seed_of(seed)
    with torch.inference_mode(False), torch.enable_grad():
        probe = Probe(model, inputs, keywords, symmetrize)
        x, state = _ends(probe, layer)
        graph = probe.graph
        sample = Sample(graph, _HUB_HOPS, samples, seed)
        means = HopMeans(sample)
        for targets in sample.rounds():
            means.add(targets, graph.hops_to(targets), _norms(x, state, targets))
    return Estimate(*map(graph.tensor, means.result()))


def _ends(probe: Probe, layer: str | None) -> tuple[Tensor, Tensor]:
    """Runs the model, and returns the x and the h of the Jacobian."""
    starts: list[Tensor] = []
    states: list[Tensor] = []

    def start_at(x: Tensor) -> Tensor:
        starts.append(x.detach().clone().requires_grad_())
        return starts[0].clone()  # The model may change it in place.

    def start_here(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if starts or not args or not probe.is_node_state(args[0]):
            return None
        return start_at(args[0]), *args[1:]

    if probe.x.is_floating_point():
        x = start_at(probe.x)
    else:
        x = probe.x
        for module in probe.layers().values():
            module.register_forward_pre_hook(start_here)
    output = probe.run(x, probe.layers(layer), lambda _, state: states.append(state.clone()))
    if layer is None and probe.is_node_state(output):
        states.append(output)
    if not starts:
        raise ValueError("x holds integers, and no graph layer got floating-point node features")
    if not states:
        raise ValueError("found no output with a row for each node. Name a module with layer=...")
    return starts[0], states[-1]


def _norms(x: Tensor, state: Tensor, targets: Integers) -> Floats:
    """For each node, the norm of its Jacobian into the target of its graph."""
    squares = torch.zeros(len(x), dtype=torch.float64, device=x.device)
    for channel in state[torch.from_numpy(targets)].reshape(len(targets), -1).sum(0):
        gradient = None
        if channel.requires_grad:
            (gradient,) = torch.autograd.grad(channel, x, retain_graph=True, allow_unused=True)
        if gradient is None:
            raise ValueError(
                "the output has no gradient with respect to x. Is x detached on the way?"
            )
        squares += gradient.double().square().reshape(len(x), -1).sum(1)
    return squares.sqrt().cpu().numpy()
