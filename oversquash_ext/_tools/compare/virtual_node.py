"""A virtual node for a model that was not written for one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import LayerNorm, Linear, Module, ModuleList, ReLU, Sequential

from oversquash_ext._common.errors import UserError
from oversquash_ext._tools.compare.tracing import Run, nodes_in
from oversquash_ext.graph import Complete
from oversquash_ext.ops._pool import broadcast, pool

WIDTH = 64


class WithVirtualNode(Module):
    """After a graph layer, each graph's mean passes an MLP and is added to all of its nodes.

    The data gains no row, so embeddings, edge features, labels and the readout stay as they are.
    Each MLP starts at zero, so the model starts as the plain one.
    """

    def __init__(self, model: Module, runs: list[Run], nodes: int) -> None:
        super().__init__()
        served = {
            run.name: run.nodes
            for run in runs[:-1] or runs
            if run.nodes is not None and len(run.nodes) == nodes
        }
        if not served:
            raise UserError("no graph layer but the last returns a row of floats for each node")
        self.model, self.mlps = model, ModuleList(map(_mlp, served.values()))
        for name, mlp in zip(served, self.mlps, strict=True):
            model.get_submodule(name).register_forward_hook(partial(self._add, mlp))

    def forward(self, batch: Any) -> Tensor:
        # It stays until the next call, since checkpointing runs a layer again in backward.
        self.pairs = Complete(batch.batch, batch.num_graphs)
        return self.model(batch)

    def _add(self, mlp: Any, layer: Module, arguments: Any, output: Any) -> Any:
        h = nodes_in(output)
        if h is None or h.shape != (len(self.pairs.batch), mlp[0].in_features):
            return output
        heard = mlp(pool(h, self.pairs._graphs, "mean").to(mlp[0].weight.dtype))
        h = h + broadcast(heard.to(h.dtype), self.pairs._graphs)
        if isinstance(output, Tensor):
            return h
        if type(output) in (tuple, list):
            return type(output)([h, *output[1:]])
        output.x = h
        return output


def _mlp(nodes: Tensor) -> Module:
    first, last = Linear(nodes.size(1), WIDTH), Linear(WIDTH, nodes.size(1))
    for weight in last.parameters():
        torch.nn.init.zeros_(weight)
    dtype = torch.promote_types(nodes.dtype, torch.float32)
    return Sequential(first, LayerNorm(WIDTH), ReLU(), last).to(nodes.device, dtype)
