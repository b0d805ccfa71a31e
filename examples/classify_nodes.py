"""Classifies nodes with each way of making the last layer fully adjacent.

    python examples/classify_nodes.py path/to/ENZYMES
    python examples/classify_nodes.py path/to/cora_edges.txt

From a TU folder it predicts the node labels from the node attributes, on unseen graphs. An edge
list, with a line `u v` for each undirected edge and nodes from 0, has no labels. So it plants
four classes that neighbours tend to share, and gives each node a noisy view of its own.

Each seed draws its own split, which all variants share. The test accuracy is that of the epoch
with the best validation accuracy. "Spread" is how far that epoch's outputs lie from the mean of
their graph, relative to their size: at 0, all nodes of a graph have one output.
"""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch_geometric.data import Data
from torch_geometric.io import read_tu_data
from torch_geometric.nn import GCN, GIN, GraphSAGE
from torch_geometric.utils import add_self_loops, scatter, to_undirected

import oversquash_ext as ox

# Without a linear map after it, the last GIN layer would have only one ReLU for each class.
MODELS: dict[str, Any] = {"GCN": GCN, "GIN": partial(GIN, jk="last"), "SAGE": GraphSAGE}
WEIGHED = {"keep_edges": True, "edge_weight": "mean"}
# The model's options, and those of `fully_adjacent`.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "plain": ({}, None),
    "FA": ({}, {}),
    "keep_edges": ({}, {"keep_edges": True}),
    "keep_edges, mean": ({}, WEIGHED),
    "keep_edges, mean, no self pairs": ({}, {**WEIGHED, "self_pairs": False}),
    "jk": ({"jk": "cat"}, None),
    "jk, FA": ({"jk": "cat"}, {}),
}


class Score(NamedTuple):
    validation: float
    test: float
    spread: float


def read_tu(folder: Path) -> Data:
    names = [path.name.removesuffix("_A.txt") for path in folder.glob("*_A.txt")]
    if len(names) != 1:
        sys.exit(f"{folder} is not a TU folder: it must hold exactly one file named NAME_A.txt")
    data, slices, sizes = read_tu_data(str(folder), names[0])
    width = sizes["num_node_attributes"]
    if not (width and sizes["num_node_labels"] and len(slices["x"]) > 10):
        sys.exit("This example needs ten graphs or more, with node attributes and node labels.")
    x, labels = data.x[:, :width], data.x[:, width:].argmax(1)
    first_nodes = slices["x"][:-1].repeat_interleave(slices["edge_index"].diff())
    batch = torch.repeat_interleave(slices["x"].diff())
    x = (x - x.mean(0)) / x.std(0).clamp(min=1e-6)
    return Data(x, data.edge_index + first_nodes, y=labels, batch=batch)


def plant_classes(path: Path, classes: int = 4) -> Data:
    """A node's class is the highest of some random fields, each smoothed along the edges."""
    edges = to_undirected(torch.from_numpy(numpy.loadtxt(path, dtype="int64", ndmin=2)).T)
    nodes = int(edges.max()) + 1
    source, target = add_self_loops(edges, num_nodes=nodes)[0]
    fields = torch.randn(nodes, classes)
    for _ in range(10):
        fields = scatter(fields[source], target, reduce="mean")
    labels = (fields - fields.mean(0)).argmax(1)
    x = torch.eye(classes)[labels] + torch.randn(nodes, classes)
    return Data(x, edges, y=labels, batch=torch.zeros(nodes, dtype=torch.long))


def split(data: Data) -> list[torch.Tensor]:
    """Masks for 60% training, 20% validation and 20% test: of the graphs, or of a sole graph."""
    unit = data.batch if data.batch.any() else torch.arange(data.num_nodes)
    fifth = (torch.randperm(int(unit.max()) + 1) % 5)[unit]
    return [fifth > 1, fifth == 1, fifth == 0]


def spread(out: torch.Tensor, batch: torch.Tensor) -> float:
    out = out.double() - out.double().mean(1, keepdim=True)  # A softmax ignores this mean.
    return float((out - scatter(out, batch, reduce="mean")[batch]).norm() / out.norm())


def train(model: torch.nn.Module, data: Data, masks: list[torch.Tensor], epochs: int) -> Score:
    training, validation, test = masks
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    best = Score(-1, 0, 0)
    for _ in range(epochs):
        # The models have no dropout, so one pass serves both to train and to evaluate.
        out = model(data.x, data.edge_index, batch=data.batch)
        hits = (out.argmax(1) == data.y).double()
        if (accuracy := float(hits[validation].mean())) > best.validation:
            best = Score(accuracy, float(hits[test].mean()), spread(out.detach(), data.batch))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(out[training], data.y[training]).backward()
        optimizer.step()
    return best


def run(path: Path, name: str, variant: str, seed: int, epochs: int) -> Score:
    torch.manual_seed(seed)
    data = read_tu(path) if path.is_dir() else plant_classes(path)
    masks, (built, changed) = split(data), VARIANTS[variant]
    model = MODELS[name](data.num_features, 32, 3, int(data.y.max()) + 1, **built)
    if changed is not None:
        ox.fully_adjacent(model, **changed)
    return train(ox.accelerate(model), data, masks, epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="a TU folder, or an edge list")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if min(options.epochs, options.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    if not options.path.exists():
        parser.error(f"{options.path} does not exist")

    print(f"{'':37}spread  validation    test  test of each seed")
    for name in options.models:
        for variant in VARIANTS:
            seeds = range(options.seeds)
            scores = [run(options.path, name, variant, seed, options.epochs) for seed in seeds]
            mean = Score(*map(statistics.mean, zip(*scores, strict=True)))
            each = " ".join(f"{score.test:.1%}" for score in scores)
            means = f"{mean.spread:6.3f}  {mean.validation:10.1%}  {mean.test:6.1%}"
            print(f"{name:5}{variant:32}{means}  {each}", flush=True)


if __name__ == "__main__":
    main()
