import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, ReLU, Sequential
from torch.nn.functional import linear, pad

from oversquash_ext._data.packed import GraphBatch
from oversquash_ext._data.tu.node_sets import NodeBatch
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.ops import aggregate
from oversquash_ext.torch_scatter import segment_max_csr

_LONGEST_WALK = 5  # The paper's deepest model. Sums over much longer ones overflow.
_MAX_WALK_ENTRIES = 2**28


class SAGE(Module):
    """A node is one of its own neighbours, and has no weight of its own."""

    def __init__(
        self, features: int, classes: int, width: int, layers: int, fa: bool, aggregation: str
    ) -> None:
        super().__init__()
        self.width, self.fa, self.aggregation = width, fa, aggregation
        self.convs = ModuleList(Linear(width if i else features, width) for i in range(layers))
        # Only the maximum is followed by an activation, through one Linear for all layers.
        self.after = Sequential(*([Linear(width, width), ReLU()] if aggregation == "max" else []))
        self.head = Sequential(Linear(layers * width, width), ReLU(), Linear(width, classes))

    def forward(self, batch: GraphBatch | NodeBatch) -> Tensor:
        """The logits, from the graphs or from the `walks` of their nodes."""
        if isinstance(batch, GraphBatch):
            return self.head(batch.pool(torch.cat(self._states(batch), 1), "max"))
        states = torch.cat(self._mapped(batch.x), 1)
        if batch.graphs is None or not states.is_cpu:
            return self.head(batch.pool(states, "max"))
        # Nodes that tie have equal walks, so one may take the whole gradient. That is faster than
        # sharing it, but this function's checks would keep a GPU waiting.
        return self.head(segment_max_csr(states, batch.graphs.ptr.long())[0])

    def gains_from_walks(self, x: Tensor) -> bool:
        """Whether the `walks` of a data set with these features are the cheaper way, and fit."""
        layers = len(self.convs)
        is_cheaper = self.aggregation != "max" and x.size(1) <= 2 * self.width
        return is_cheaper and layers <= _LONGEST_WALK and layers * x.numel() <= _MAX_WALK_ENTRIES

    def walks(self, batch: GraphBatch) -> Tensor:
        """Aggregates the features through each layer in turn, and joins the results.

        Sums and means commute with the weights, and no activation follows them. So this is done
        once for a data set. Each layer appends a column of ones, which stands for its bias.
        """
        found = [batch.x]
        for graph in self._graphs(batch):
            found.append(pad(aggregate(found[-1], graph, self.aggregation), (0, 1), value=1))
        return torch.cat(found[1:], 1)

    def _graphs(self, batch: GraphBatch) -> list[Adjacency | Complete]:
        looped = batch.edges._with_loops().graph
        return [*[looped] * (len(self.convs) - 1), batch.pairs if self.fa else looped]

    def _states(self, batch: GraphBatch) -> list[Tensor]:
        states = [batch.x]
        for conv, graph in zip(self.convs, self._graphs(batch), strict=True):
            assert isinstance(conv, Linear)
            heard = aggregate(linear(states[-1], conv.weight), graph, self.aggregation)
            states.append(self.after(heard + conv.bias))
        return states[1:]

    def _mapped(self, walks: Tensor) -> list[Tensor]:
        """The states, each from the product of all weights up to its layer."""
        products: list[Tensor] = []
        for conv in self.convs:
            assert isinstance(conv, Linear)
            product = products[-1] @ conv.weight.T if products else conv.weight.T
            products.append(torch.cat([product, conv.bias.unsqueeze(0)]))
        parts = walks.split_with_sizes([product.size(0) for product in products], 1)
        return [*map(torch.mm, parts, products)]
