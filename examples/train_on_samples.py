"""Trains on neighbour samples of one large graph, with an FA layer from fixed landmarks.

    python examples/train_on_samples.py
    python examples/train_on_samples.py path/to/cora_edges.txt

With `single_graph=True`, an FA layer joins the nodes that happen to be sampled together, so a
node's prediction depends on its batch. Here every sample also holds the same few landmarks and
their neighbourhoods, and the pairs run from those to the seeds. The script trains both models, and
counts the test predictions that change when the same nodes are batched in another way.

The graph is generated, or read from a list with a line `u v` for each undirected edge and nodes
from 0. Neighbours tend to share one of four planted classes, of which each node has a noisy view.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GIN, MLP, GINConv, TransformerConv
from torch_geometric.utils import k_hop_subgraph, to_undirected

import oversquash_ext as ox

CLASSES, WIDTH, HOPS, FANOUT, LANDMARKS, BATCH_SIZE = 4, 32, 2, 5, 32, 64
LAYERS: dict[str, Callable[[], nn.Module]] = {
    "Transformer": lambda: TransformerConv(WIDTH, WIDTH // 4, heads=4),
    "GIN": lambda: GINConv(MLP([WIDTH] * 3, norm=None)),
}


class Sample(NamedTuple):
    """A subgraph, and the rows of `x` that hold its seeds and the landmarks."""

    x: Tensor
    edge_index: Tensor
    seeds: Tensor
    landmarks: Tensor


class Model(nn.Module):
    """Without landmarks, its FA layer takes all pairs of the sample."""

    landmarks: Tensor

    def __init__(self, conv: nn.Module, landmarks: Tensor) -> None:
        super().__init__()
        # BatchNorm would tie a node to its batch too, in training.
        self.local = GIN(CLASSES, WIDTH, HOPS, norm=None)
        self.fully_adjacent = ox.nn.FullyAdjacent(conv, single_graph=True, edge_weight="mean")
        self.classify = nn.Linear(WIDTH, CLASSES)
        self.register_buffer("landmarks", landmarks)  # They belong in a checkpoint.

    def forward(self, sample: Sample) -> Tensor:
        x = self.local(sample.x, sample.edge_index).relu()
        if len(self.landmarks) == 0:
            return self.classify(self.fully_adjacent(x)[sample.seeds].relu())
        ends = sample.landmarks, sample.seeds
        pairs = ox.Complete.between(*map(torch.zeros_like, ends))  # Both lie in graph 0.
        return self.classify(self.fully_adjacent((x[ends[0]], x[ends[1]]), pairs).relu())


def make_graph(path: Path | None, nodes: int) -> Data:
    if path is None:  # a ring, in which each node is joined to four of the next fifty
        first = torch.arange(nodes).repeat(4)
        listed = torch.stack([first, (first + torch.randint_like(first, 1, 51)) % nodes])
    else:
        listed = torch.from_numpy(numpy.loadtxt(path, dtype="int64", ndmin=2)).T
        nodes = int(listed.max()) + 1
    edge_index, fields = to_undirected(listed), torch.randn(nodes, CLASSES)
    graph = ox.Adjacency(edge_index, nodes)
    for _ in range(20):
        fields = fields.lerp(ox.ops.aggregate(fields, graph, "mean"), 0.5)
    y = (fields - fields.mean(0)).argmax(1)
    return Data(torch.eye(CLASSES)[y] + torch.randn_like(fields), edge_index, y=y)


def draw_neighbours(edge_index: Tensor) -> Tensor:
    """Keeps up to FANOUT edges into each node. All batches of an epoch share one such draw."""
    shuffled = edge_index[:, torch.randperm(edge_index.size(1))]
    targets, order = shuffled[1].sort(stable=True)
    rank = torch.arange(len(targets)) - torch.searchsorted(targets, targets)
    return shuffled[:, order[rank < FANOUT]]


def sample(x: Tensor, drawn: Tensor, seeds: Tensor, landmarks: Tensor) -> Sample:
    """Holds all that the local layers read for the seeds, and for the landmarks."""
    roots = torch.cat([seeds, landmarks])
    nodes, edges, rows, _ = k_hop_subgraph(roots, HOPS, drawn, relabel_nodes=True, num_nodes=len(x))
    return Sample(x[nodes], edges, rows[: len(seeds)], rows[len(seeds) :])


def train(model: Model, data: Data, nodes: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(epochs):
        drawn = draw_neighbours(data.edge_index)
        for seeds in nodes[torch.randperm(len(nodes))].split(BATCH_SIZE):
            out = model(sample(data.x, drawn, seeds, model.landmarks))
            optimizer.zero_grad()
            nn.functional.cross_entropy(out, data.y[seeds]).backward()
            optimizer.step()


@torch.no_grad()
def predict(model: Model, x: Tensor, drawn: Tensor, nodes: Tensor, batch_size: int) -> Tensor:
    """Returns the scores of `nodes`, which it deals into batches at random."""
    out = torch.empty(len(nodes), CLASSES)
    for places in torch.randperm(len(nodes)).split(batch_size):
        out[places] = model(sample(x, drawn, nodes[places], model.landmarks))
    return out


def run(options: argparse.Namespace, landmarks: int, seed: int) -> str:
    torch.manual_seed(seed)
    data = make_graph(options.path, options.nodes)
    training, test = torch.randperm(data.num_nodes).tensor_split(2)
    drawn, chosen = draw_neighbours(data.edge_index), torch.randperm(data.num_nodes)[:landmarks]
    model = Model(LAYERS[options.layer](), chosen)
    train(model, data, training, options.epochs)

    sizes = BATCH_SIZE, BATCH_SIZE, BATCH_SIZE // 4
    first, *others = (predict(model.eval(), data.x, drawn, test, size) for size in sizes)
    accuracy = (first.argmax(1) == data.y[test]).double().mean()
    shuffled, smaller = ((own.argmax(1) != first.argmax(1)).double().mean() for own in others)
    change = max((own - first).abs().max() for own in others)
    return f"{accuracy:10.1%}{shuffled:12.2%}{smaller:17.2%}{change:19.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, nargs="?", help="an edge list")
    parser.add_argument("--nodes", type=int, default=5_000, help="of the generated graph")
    parser.add_argument("--layer", choices=LAYERS, default="GIN", help="the FA layer")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if min(options.epochs, options.seeds) < 1 or options.nodes < LANDMARKS:
        parser.error(f"--epochs and --seeds must be at least 1, and --nodes at least {LANDMARKS}")
    if options.path is not None and not options.path.is_file():
        parser.error(f"{options.path} is not a file")

    print(f"{'':30}predictions that change when")
    print("sources     seed  accuracy  reshuffled   4 times smaller  most a score moves")
    for name, landmarks in (("landmarks", LANDMARKS), ("the sample", 0)):
        for seed in range(options.seeds):
            print(f"{name:12}{seed:4}{run(options, landmarks, seed)}", flush=True)


if __name__ == "__main__":
    main()
