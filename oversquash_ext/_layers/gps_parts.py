"""The activations and norms that PyG's `GPSConv` finds by name, with the same parameter names."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.ops._pool import broadcast, pool


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def activation(act: str | torch.nn.Module, options: dict[str, Any]) -> torch.nn.Module:
    if isinstance(act, torch.nn.Module):
        return act
    names = {_plain(name): name for name in torch.nn.modules.activation.__all__}
    if not isinstance(act, str) or _plain(act) not in names:
        raise ValueError(f"act must be a module, or name an activation of torch.nn, not {act!r}")
    return getattr(torch.nn, names[_plain(act)])(**options)


def normalisation(
    norm: str | None, channels: int, options: dict[str, Any]
) -> torch.nn.Module | None:
    if norm is None:
        return None
    kind = _plain(str(norm)).removesuffix("norm")
    if kind == "batch":
        return torch.nn.Sequential(OrderedDict(module=torch.nn.BatchNorm1d(channels, **options)))
    if kind == "layer":
        return _layer_norm(channels, **options)
    raise ValueError(
        f"norm must be 'batch_norm', 'layer_norm' or None, not {norm!r}. For others, use PyG's "
        "GPSConv with accelerate."
    )


def _layer_norm(
    channels: int, eps: float = 1e-5, affine: bool = True, mode: str = "graph"
) -> torch.nn.Module:
    if mode not in ("graph", "node"):
        raise ValueError(f"mode must be 'graph' or 'node', not {mode!r}")
    return (_GraphLayerNorm if mode == "graph" else torch.nn.LayerNorm)(channels, eps, affine)


class _GraphLayerNorm(torch.nn.LayerNorm):
    """Takes its mean and variance over all nodes and channels of a graph."""

    def forward(self, x: Tensor, batch: Complete) -> Tensor:  # type: ignore[override]
        def graph_mean(values: Tensor) -> Tensor:
            means = pool(values.mean(1, keepdim=True), batch._graphs, "mean")
            return broadcast(means, batch._graphs)

        centred = x - graph_mean(x)
        out = centred * (graph_mean(centred.square()) + self.eps).rsqrt()
        return torch.addcmul(self.bias, out, self.weight) if self.elementwise_affine else out
