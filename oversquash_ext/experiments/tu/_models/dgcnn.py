import math

import torch
from torch import Tensor, nn

from oversquash_ext._data.packed import GraphBatch
from oversquash_ext.ops import aggregate


def nodes_kept(sizes: Tensor, quantile: float) -> int:
    """The size of the graph at that quantile, but enough for the two 1-D convolutions."""
    rank = max(math.ceil(round(quantile * len(sizes), 9)), 1)
    return max(int(sizes.kthvalue(rank).values), 10)


class DGCNN(nn.Module):
    def __init__(
        self, features: int, classes: int, width: int, layers: int, fa: bool, kept: int
    ) -> None:
        super().__init__()
        self.fa, self.kept = fa, kept
        widths = [features, *[width] * layers, 1]
        self.convs = nn.ModuleList(map(nn.Linear, widths, widths[1:]))
        self.per_node = nn.Linear(sum(widths[1:]), 16)  # A convolution whose stride is its kernel.
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.MaxPool1d(2),
            nn.Conv1d(16, 32, 5),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * (kept // 2 - 4), 128),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(128, classes),
        )

    def forward(self, batch: GraphBatch) -> Tensor:
        h, looped, states = batch.x, batch.edges._with_loops().graph, []
        for conv in self.convs:
            z = conv(h)
            if self.fa and conv is self.convs[-1]:  # A self loop comes on top of the self pair.
                sources = batch.sizes[batch.pairs.batch].unsqueeze(1) + 1
                h = torch.tanh((z + aggregate(z, batch.pairs)) / sources)
            else:
                h = torch.tanh(aggregate(z, looped, "mean"))
            states.append(h)
        return self.head(
            self.per_node(self._sort_pool(torch.cat(states, 1), batch)).transpose(1, 2)
        )

    def _sort_pool(self, h: Tensor, batch: GraphBatch) -> Tensor:
        """Keeps the top nodes, by their largest value, since PyG 1.4 first sorts the channels."""
        graph_of, ranks = batch.pairs.batch, batch.positions()
        order = h.amax(1).argsort(descending=True, stable=True)
        order = order[graph_of[order].argsort(stable=True)]
        # The nodes that are not kept all go to one more place, which is then cut off.
        out = h.new_zeros(len(batch.sizes), self.kept + 1, h.size(1))
        out[graph_of, ranks.clamp(max=self.kept)] = h.index_select(0, order)
        return out[:, :-1].sort(dim=2).values
