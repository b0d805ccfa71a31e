"""Takes a small network apart into steps that are known to treat each row on its own.

Only such a network gives the same result in tiles. A step holds its tensors, not its module, so
the backward pass recomputes it with the weights and the mode of the forward pass.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from oversquash_ext._compat.modules import has_pre_hooks, is_observed
from oversquash_ext._layers.linear import GLOROT_LINEARS


class Step(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    activation: str | None = None  # its name in `film_sum`
    slope: float = 0.0

    @property
    def is_monotonic(self) -> bool:
        return self.activation not in (None, "gelu", "silu") and self.slope >= 0


IDENTITY = Step(lambda x: x, "identity")

_ACTIVATIONS: tuple[tuple[str, type, tuple[Any, ...]], ...] = (
    ("relu", nn.ReLU, (torch.relu, functional.relu)),
    ("elu", nn.ELU, (functional.elu,)),
    ("gelu", nn.GELU, (functional.gelu,)),
    ("silu", nn.SiLU, (functional.silu,)),
    ("tanh", nn.Tanh, (torch.tanh, functional.tanh)),
    ("sigmoid", nn.Sigmoid, (torch.sigmoid, functional.sigmoid)),
)
_OTHER_ELEMENTWISE = (nn.CELU, nn.Hardswish, nn.Hardtanh, nn.Mish, nn.ReLU6, nn.SELU, nn.Softplus)
_PYG = "torch_geometric.nn."


def qualified_name(kind: type) -> str:
    """Returns the full name by which PyG's classes are known, so that PyG need not be imported."""
    return f"{kind.__module__}.{kind.__qualname__}"


LINEAR_MAPS = frozenset(
    [
        *map(qualified_name, (nn.Linear, nn.LazyLinear, *GLOROT_LINEARS)),
        f"{_PYG}dense.linear.Linear",
    ]
)


def is_linear_map(part: Any) -> bool:
    """Whether `part` is x Wᵀ + b and nothing more, so it may run on any rows, or not at all."""
    kind = type(part)
    if kind.__module__ == parametrize.__name__:  # It only computes its weight anew.
        kind = kind.__bases__[0]
    return qualified_name(kind) in LINEAR_MAPS and not is_observed(part)


def commutes_with_sums(part: Any) -> bool:
    return is_linear_map(part) and part.bias is None


def steps_of(network: Any) -> list[Step] | None:
    """Returns the network's steps, or None if it may mix rows, as BatchNorm does in training."""
    return _steps(_parts(network))


def ignores_leading_dimensions(network: Any) -> bool:
    """Whether the network does to [..., N, d] what it does to those rows as one matrix."""
    if network is None or is_linear_map(network):
        return True
    children = list(network.children())
    if not children:
        is_by_channel = isinstance(network, (nn.BatchNorm1d, nn.PReLU))  # theirs is dimension 1
        return not is_by_channel and steps_of(network) is not None
    is_stock = type(network).__module__.startswith(("torch.nn.modules.container", _PYG))
    return is_stock and not has_hooks(network) and all(map(ignores_leading_dimensions, children))


def linear_then_steps(network: Any) -> tuple[Any, list[Step]] | None:
    """Splits a network that starts with a linear map into that module and the other steps."""
    parts = _parts(network)
    if not parts or not is_linear_map(parts[0]):
        return None
    steps = _steps(parts[1:])
    return None if steps is None else (parts[0], steps)


def weight_of(linear: Any, like: Tensor, width: int) -> Tensor:
    """Returns the weight that a call of `linear` would use."""
    if has_pre_hooks(linear):  # They make the weight of a lazy or pruned module.
        linear(like.new_zeros(0, width))
    return linear.weight


def sole_activation(steps: Sequence[Step] | None) -> Step | None:
    if steps is None or len(steps) > 1:
        return None
    step = steps[0] if steps else IDENTITY
    return None if step.activation is None else step


def run_steps(steps: Sequence[Step], x: Tensor) -> Tensor:
    for step in steps:
        x = step.apply(x)
    return x


def has_hooks(part: Any) -> bool:
    return isinstance(part, nn.Module) and (has_pre_hooks(part) or is_observed(part))


def _parts(network: Any) -> list[Any]:
    if has_hooks(network):
        return [network]
    if network is None or type(network) is nn.Identity:
        return []
    if type(network) is nn.Dropout:
        return _dropout(network.p, network.training)
    name = qualified_name(type(network)) if isinstance(network, nn.Module) else ""
    if type(network) is nn.Sequential:
        return [part for child in network for part in _parts(child)]
    if name == f"{_PYG}models.mlp.MLP":
        return _mlp_parts(network)
    return _parts(network.module) if name == f"{_PYG}norm.batch_norm.BatchNorm" else [network]


def _mlp_parts(mlp: Any) -> list[Any]:
    parts = []
    for place, linear in enumerate(mlp.lins):
        parts.append(linear)
        if place < len(mlp.norms):
            norm, act = _parts(mlp.norms[place]), _parts(mlp.act)
            parts += act + norm if mlp.act_first else norm + act
        parts += _dropout(mlp.dropout[place], mlp.training)
    return parts


def _dropout(rate: float, training: bool) -> list[Any]:
    return [Step(partial(functional.dropout, p=rate))] if training and rate > 0 else []


def _steps(parts: Sequence[Any]) -> list[Step] | None:
    steps = []
    for part in parts:
        step = part if isinstance(part, Step) else None if has_hooks(part) else _step(part)
        if step is None:
            return None
        steps.append(step)
    return steps


def _step(part: Any) -> Step | None:
    if not isinstance(part, nn.Module):
        names = [name for name, _, functions in _ACTIVATIONS if any(part is f for f in functions)]
        return Step(part, names[0]) if names else None
    kind = type(part)
    for name, module_type, _ in _ACTIVATIONS:
        if kind is module_type:
            alpha, approximate = getattr(part, "alpha", 1), getattr(part, "approximate", "none")
            return Step(part, name if alpha == 1 and approximate == "none" else None)
    if type(part) is nn.LeakyReLU:
        return Step(part, "leaky_relu", part.negative_slope)
    if kind in _OTHER_ELEMENTWISE:
        return Step(part)
    return _step_with_weights(part)


def _step_with_weights(part: Any) -> Step | None:
    if type(part) is nn.PReLU:
        slopes = part.weight
        return Step(lambda x: functional.prelu(x, slopes))
    if is_linear_map(part) and not parametrize.is_parametrized(part):  # Reading may update it.
        weight, bias = part.weight, part.bias
        return Step(lambda x: functional.linear(x, weight, bias))
    if type(part) is nn.LayerNorm and len(part.normalized_shape) == 1:
        layer_norm = part.normalized_shape, part.weight, part.bias, part.eps
        return Step(lambda x: functional.layer_norm(x, *layer_norm))
    if type(part) is nn.BatchNorm1d and not part.training and part.running_mean is not None:
        statistics = part.running_mean.clone(), part.running_var.clone()  # type: ignore[union-attr]
        batch_norm = *statistics, part.weight, part.bias, False, 0.0, part.eps
        return Step(lambda x: functional.batch_norm(x, *batch_norm))
    return None
