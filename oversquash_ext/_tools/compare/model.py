"""One residual GIN, and the least change to it that makes each variant."""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import LayerNorm, Linear, Module, ModuleList, ReLU, Sequential

from oversquash_ext._data.packed import GraphBatch
from oversquash_ext._tools.compare.config import (
    BASE,
    FA_FORMS,
    HEADS,
    REWIRINGS,
    WALK_STEPS,
    CompareConfig,
)
from oversquash_ext._tools.compare.inputs import Batch
from oversquash_ext.nn import GINConv, GPSLayer
from oversquash_ext.ops import aggregate
from oversquash_ext.ops._pool import broadcast


class Shape(NamedTuple):
    features: int
    width: int
    layers: int
    classes: int


def shape_of(variant: str, config: CompareConfig, features: int, classes: int) -> Shape:
    """Sizes a variant. Wider comes nearest to deeper's count of weights, and GPS to plain's."""
    plain = Shape(features, config.width, config.layers, classes)
    deeper = plain._replace(layers=2 * config.layers)
    if variant == "wider":
        widths = range(config.width, 2 * config.width)
        return _nearest(variant, plain, widths, _count_parameters(BASE, deeper))
    if variant == "gps":
        widths = range(HEADS, config.width + 1, HEADS)
        encoded = plain._replace(features=features + WALK_STEPS)
        return _nearest(variant, encoded, widths, _count_parameters(BASE, plain))
    return deeper if variant == "deeper" else plain


def _nearest(variant: str, shape: Shape, widths: range, parameters: int) -> Shape:
    def excess(width: int) -> int:
        return _count_parameters(variant, shape._replace(width=width)) - parameters

    above = bisect_left(widths, 0, key=excess)
    either_side = widths[max(above - 1, 0) : above + 1]
    return shape._replace(width=min(either_side, key=lambda width: abs(excess(width))))


def _count_parameters(variant: str, shape: Shape) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in Network(variant, shape).parameters())


def _mlp(width: int) -> Module:
    # LayerNorm, unlike BatchNorm, serves the virtual nodes and the real ones alike.
    return Sequential(Linear(width, width), LayerNorm(width), ReLU(), Linear(width, width))


class Network(Module):
    def __init__(self, variant: str, shape: Shape, labels_nodes: bool = False) -> None:
        super().__init__()
        self.variant, self.labels_nodes, width = variant, labels_nodes, shape.width
        self.embed, self.classify = Linear(shape.features, width), Linear(width, shape.classes)
        self.norm = LayerNorm(width)
        self.layers = ModuleList(self._layer(width) for _ in range(shape.layers))
        if variant in REWIRINGS:
            # New edges are a relation of their own, with a weight for each channel.
            self.gates = torch.nn.Parameter(torch.ones(shape.layers, width))

    def _layer(self, width: int) -> Module:
        if self.variant != "gps":
            return _mlp(width)
        local = GINConv(_mlp(width))
        return GPSLayer(width, local, HEADS, norm="layer_norm", norm_kwargs={"mode": "node"})

    def forward(self, batch: Batch) -> Tensor:
        graphs = batch.graphs
        h = self.embed(graphs.x)
        virtual = h.new_zeros(len(graphs.sizes), h.size(1))
        for number, layer in enumerate(self.layers):
            if self.variant == "gps":
                h = layer(h, graphs.edges, graphs.pairs)
                continue
            is_last = number == len(self.layers) - 1
            heard = self._hear(h, graphs, is_last)
            if batch.new_edges is not None:
                heard = heard + self.gates[number] * aggregate(h, batch.new_edges)
            if self.variant == "virtual-node":
                heard = heard + broadcast(virtual, graphs.pairs._graphs)
                if not is_last:
                    virtual = virtual + layer(virtual + graphs.pool(h, "sum"))
            h = h + layer(h + heard)
        h = self.norm(h)
        return self.classify(h if self.labels_nodes else graphs.pool(h, "mean"))

    def _hear(self, h: Tensor, graphs: GraphBatch, is_last: bool) -> Tensor:
        form = FA_FORMS.get(self.variant)
        if form is None or not (is_last or form.is_everywhere):
            return aggregate(h, graphs.edges)
        pooled = aggregate(h, graphs.pairs, "mean" if form.is_mean else "sum")
        if not form.keeps_edges:
            return pooled
        return aggregate(h, graphs.edges) + pooled - h / graphs.sizes[graphs.pairs.batch, None]
