import math

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, ReLU, Sequential

from oversquash_ext._common.errors import UserError
from oversquash_ext._data.packed import GraphBatch
from oversquash_ext.training._batch_norm import BatchNorm

MAX_DENSE_ENTRIES = 2**28


def check_fits(graphs: int, nodes: int) -> None:
    if graphs * nodes**2 > MAX_DENSE_ENTRIES:
        raise UserError(
            f"DiffPool is dense: {graphs} graphs of up to {nodes:,} nodes are more than "
            f"{MAX_DENSE_ENTRIES:,} pairs in a batch. Lower --batch-size, or choose another model."
        )


class _Tower(Module):
    """Three mean convolutions, side by side. As in the original, BatchNorm counts the padding."""

    def __init__(self, inputs: int, width: int, last: int) -> None:
        super().__init__()
        self.convs = ModuleList([Linear(inputs, width), Linear(width, width), Linear(width, last)])
        self.norms = ModuleList([BatchNorm(width), BatchNorm(width)])

    def forward(self, h: Tensor, links: Tensor, mask: Tensor) -> Tensor:
        degrees, states = links.sum(2, keepdim=True).clamp(min=1), []
        for layer, conv in enumerate(self.convs):
            h = conv(links @ h / degrees) * mask
            if layer < len(self.norms):
                h = self.norms[layer](h.relu().flatten(0, 1)).view(h.shape)
            states.append(h)
        return torch.cat(states, 2)


class _Block(Module):
    def __init__(self, inputs: int, width: int, clusters: int) -> None:
        super().__init__()
        self.embed = _Tower(inputs, width, 2 * width)
        self.assign = _Tower(inputs, width, clusters)
        self.scores = Linear(2 * width + clusters, clusters)

    def forward(self, h: Tensor, links: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The clusters' states and links, and the block's loss."""
        shares = self.scores(self.assign(h, links, mask)).softmax(2, dtype=mask.dtype) * mask
        link_loss = (links - shares @ shares.mT).norm() / links.numel()
        entropy = -(shares * (shares + 1e-15).log()).sum(2).mean()
        return (
            shares.mT @ self.embed(h, links, mask),
            shares.mT @ links @ shares,
            link_loss + entropy,
        )


class DiffPool(Module):
    def __init__(
        self, features: int, classes: int, width: int, blocks: int, fa: bool, most_nodes: int
    ) -> None:
        super().__init__()
        self.fa, self.blocks, clusters = fa, ModuleList(), most_nodes
        for block in range(blocks):
            clusters = math.ceil(clusters / (10 if blocks == 1 else 4))
            self.blocks.append(_Block(4 * width if block else features, width, clusters))
        self.last = _Tower(4 * width, width, 2 * width)
        self.head = Sequential(Linear((blocks + 1) * 4 * width, 50), ReLU(), Linear(50, classes))

    def forward(self, batch: GraphBatch) -> tuple[Tensor, Tensor]:
        h, links, mask = _padded(batch)
        pooled, losses = [], []
        for block in self.blocks:
            if self.fa and block is self.blocks[-1]:
                links = mask * mask.mT
            h, links, loss = block(h, links, mask)
            mask = mask.new_ones(*h.shape[:2], 1)
            pooled.append(h.amax(1))
            losses.append(loss)
        pooled.append(self.last(h, links, mask).amax(1))
        return self.head(torch.cat(pooled, 1)), torch.stack(losses).sum()


def _padded(batch: GraphBatch) -> tuple[Tensor, Tensor, Tensor]:
    """[graphs, nodes, features], [graphs, targets, sources] and [graphs, nodes, 1]."""
    graph_of, position, x = batch.pairs.batch, batch.positions(), batch.x
    shape = (len(batch.sizes), max(int(batch.pairs._host_sizes().max()), 1))
    h, links, mask = (x.new_zeros(*shape, last) for last in (x.size(1), shape[1], 1))
    source, target = batch.edges.edge_index
    h[graph_of, position] = x
    one = x.new_ones(())  # A number would be copied from the host, which waits for that.
    links[graph_of[target], position[target], position[source]] = one
    mask[graph_of, position] = one
    return h, links, mask
