"""Trains a PyG GIN on a TU data set, with and without a fully-adjacent last layer.

    python examples/train_tu.py path/to/NCI1

Each seed draws its own 80/10/10 split, which both models share. The test accuracy is that of the
epoch with the best validation accuracy.
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.io import read_tu_data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv, global_add_pool

import oversquash_ext as ox


class GIN(torch.nn.Module):
    def __init__(self, features: int, classes: int, width: int = 64, layers: int = 4) -> None:
        super().__init__()
        nn = torch.nn

        def block(inputs: int) -> list[nn.Module]:
            return [nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU()]

        widths = [features] + [width] * (layers - 1)
        self.convs = nn.ModuleList(GINConv(nn.Sequential(*block(w), *block(width))) for w in widths)
        self.classify = nn.Linear(layers * width, classes)

    def forward(self, data: Data) -> torch.Tensor:
        x, pooled = data.x, []
        for conv in self.convs:
            x = conv(x, data.edge_index)
            pooled.append(global_add_pool(x, data.batch))
        return self.classify(torch.cat(pooled, 1))


def read_graphs(folder: Path) -> list[Data]:
    edges = sorted(folder.glob("*_A.txt"))
    if len(edges) != 1:
        sys.exit(f"{folder} is not a TU folder: it must hold exactly one file named NAME_A.txt")
    dataset = InMemoryDataset()
    dataset.data, dataset.slices, _ = read_tu_data(
        str(folder), edges[0].name.removesuffix("_A.txt")
    )
    graphs = list(dataset)
    if len(graphs) < 10 or graphs[0].x is None or graphs[0].y is None:
        sys.exit("This example needs ten graphs or more, with graph labels and node labels.")
    return graphs


@torch.no_grad()
def accuracy(model: GIN, graphs: list[Data]) -> float:
    model.eval()
    hits = sum((model(data).argmax(1) == data.y).sum().item() for data in DataLoader(graphs, 512))
    return hits / len(graphs)


def train(graphs: list[Data], seed: int, epochs: int, fully_adjacent: bool) -> float:
    torch.manual_seed(seed)
    shuffled, tenth = [graphs[i] for i in torch.randperm(len(graphs))], len(graphs) // 10
    test, validation, training = (
        shuffled[:tenth],
        shuffled[tenth : 2 * tenth],
        shuffled[2 * tenth :],
    )
    model = GIN(graphs[0].num_features, 1 + max(int(graph.y) for graph in graphs))
    if fully_adjacent:
        ox.fully_adjacent(model)  # The one line.

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scores = []
    for _ in range(epochs):
        model.train()
        for data in DataLoader(training, 64, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(data), data.y).backward()
            optimizer.step()
        scores.append((accuracy(model, validation), accuracy(model, test)))
    return max(scores, key=lambda score: score[0])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds NAME_A.txt and the other TU files")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if min(options.epochs, options.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")

    graphs, results = read_graphs(options.folder), []
    print(f"Test accuracy, {len(graphs)} graphs\nseed    GIN  GIN+FA")
    for seed in range(options.seeds):
        results.append([train(graphs, seed, options.epochs, changed) for changed in (False, True)])
        print("{:4} {:6.1%}  {:6.1%}".format(seed, *results[-1]), flush=True)
    print("mean {:6.1%}  {:6.1%}".format(*map(statistics.mean, zip(*results, strict=True))))


if __name__ == "__main__":
    main()
