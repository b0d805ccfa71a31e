from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import dropout

from oversquash_ext import nn
from oversquash_ext._layers.relational.base import RelationalLayer, layer_norm
from oversquash_ext.experiments._relational.config import HEADS, RelationalConfig
from oversquash_ext.graph import Adjacency, Complete

_LAYERS = {
    "rgcn": nn.RGCNLayer,
    "rgat": partial(nn.RGATLayer, heads=HEADS),
    "rgin": nn.RGINLayer,
    "film": nn.FiLMLayer,
    "mlp0": nn.EdgeMLPLayer,
    "mlp1": partial(nn.EdgeMLPLayer, hidden_layers=1),
}


def glorot(module: torch.nn.Module) -> torch.nn.Module:
    torch.nn.init.xavier_uniform_(module.weight)  # type: ignore[arg-type]
    if module.bias is not None:
        torch.nn.init.zeros_(module.bias)  # type: ignore[arg-type]
    return module


def _dense(inputs: int, outputs: int) -> torch.nn.Module:
    return torch.nn.Sequential(glorot(torch.nn.Linear(inputs, outputs, False)), torch.nn.Tanh())


def _layer(config: RelationalConfig, width: int, relations: int, cell: str) -> RelationalLayer:
    if config.model == "ggnn":
        return nn.GGNNLayer(width, relations, activation=config.activation, cell=cell)
    return _LAYERS[config.model](width, width, relations, activation=config.activation)  # type: ignore[operator]


class Stack(torch.nn.Module):
    """Brockschmidt's stack of relational layers. `relations` has a count for each layer."""

    def __init__(
        self, config: RelationalConfig, inputs: int, width: int, relations: Sequence[int], cell: str
    ) -> None:
        super().__init__()
        self.dropout, self.residual_every = config.dropout, config.residual_every
        self.project = torch.nn.Identity() if inputs == width else _dense(inputs, width)
        self.layers, self.after = torch.nn.ModuleList(), torch.nn.ModuleList()
        for place, count in enumerate(relations):
            self.layers.append(_layer(config, width, count, cell))
            after = torch.nn.Sequential()
            if config.layer_norm:
                after.add_module("norm", layer_norm(width))
            if place % config.dense_every == 0:
                after.add_module("dense", _dense(width, width))
            self.after.append(after)

    def forward(
        self, x: Tensor, graphs: Sequence[Adjacency | Complete], wanted: Tensor | None = None
    ) -> Tensor:
        """The final states. With `wanted`, those nodes alone are the last graph's targets."""
        h = kept = self.project(x)
        for place, (layer, graph) in enumerate(zip(self.layers, graphs, strict=True)):
            h = dropout(h, self.dropout, self.training)
            if place % self.residual_every == 0:
                h, kept = (torch.add(h, kept).mul_(0.5) if place else h), h
            is_narrowed = wanted is not None and place == len(graphs) - 1
            h = self.after[place](layer((h, h[wanted]) if is_narrowed else h, graph))
        return h
