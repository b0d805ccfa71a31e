"""The updates of the authors' TensorFlow 1 code, where torch's differ."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat import foreach
from oversquash_ext._layers.relational.base import RelationalLayer
from oversquash_ext.graph._transfers import upload

DECAY, MOMENTUM, EPSILON = 0.98, 0.85, 1e-10


class RMSProp(torch.optim.Optimizer):
    """TensorFlow's RMSProp: the mean square starts at 1, and ε stands under the root."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights = group["params"]
        if not self.state:
            for weight in weights:
                self.state[weight] = {
                    "mean_square": torch.ones_like(weight),
                    "velocity": torch.zeros_like(weight),
                }
        grads = [weight.grad for weight in weights]
        squares = [self.state[weight]["mean_square"] for weight in weights]
        velocities = [self.state[weight]["velocity"] for weight in weights]
        foreach.mul_(squares, DECAY)
        foreach.addcmul_(squares, grads, grads, value=1 - DECAY)
        roots = foreach.add(squares, EPSILON)
        foreach.sqrt_(roots)
        foreach.mul_(velocities, MOMENTUM)
        foreach.addcdiv_(velocities, grads, roots, value=group["lr"])
        foreach.sub_(weights, velocities)


def clip_each_tensor(model: torch.nn.Module) -> None:
    """Clips each gradient to norm 1. As in the authors' code, each relation's matrix is one."""
    grads: list[Any] = []
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            grad: Any = weight.grad
            grads += grad.unbind() if isinstance(module, RelationalLayer) else [grad]
    divisors = torch.stack(foreach.norm(grads)).clamp_(min=1)
    if divisors.is_cpu:
        foreach.div_(grads, divisors.unbind())
        return
    # On a GPU, the divisions take one launch only if each tensor meets one of its own shape.
    sizes = [grad.numel() for grad in grads]
    counts = upload(torch.tensor(sizes), divisors.device)
    spread = divisors.repeat_interleave(counts, output_size=sum(sizes)).split(sizes)
    foreach.div_(grads, list(map(Tensor.view_as, spread, grads)))
