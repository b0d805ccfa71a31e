"""Trains one model with and without FA on Alon & Yahav's Tree-NeighborsMatch.

Each leaf of a binary tree holds a key and a value. The root holds a key, and must name its value.
"""

import copy
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from oversquash_ext._common import Record
from oversquash_ext._common.files import check_writable, write_files
from oversquash_ext._common.output import as_png, new_figure, table
from oversquash_ext._convert.api import fully_adjacent
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.nn import TransformerConv

_DEPTH = 4
# Node i has the children 2i + 1 and 2i + 2, so the leaves come last.
_LEAVES, _NODES = 2**_DEPTH, 2 ** (_DEPTH + 1) - 1
_PERMUTATIONS, _WIDTH, _HEADS, _BATCH, _LEARNING_RATE = 800, 32, 4, 64, 3e-3


class _TreeModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = range(_DEPTH + 1)
        self.keys = torch.nn.Embedding(_LEAVES + 1, _WIDTH)
        self.values = torch.nn.Embedding(_LEAVES + 1, _WIDTH)
        self.convs = torch.nn.ModuleList(
            TransformerConv(_WIDTH, _WIDTH // _HEADS, _HEADS) for _ in layers
        )
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(_WIDTH) for _ in layers)
        self.readout = torch.nn.Linear(_WIDTH, _LEAVES)

    def forward(self, nodes: Tensor, trees: Adjacency, batch: Complete) -> Tensor:
        h = self.keys(nodes[:, 0]) + self.values(nodes[:, 1])
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = norm(h + conv(h, trees))
        return self.readout(h[::_NODES])


def _make_examples() -> tuple[Tensor, Tensor]:
    """(key, value) as [examples, nodes, 2], where 0 is none, and each example's class."""
    values = torch.rand(_PERMUTATIONS, _LEAVES).argsort()
    keys = torch.arange(1, _LEAVES + 1)
    nodes = torch.zeros(_PERMUTATIONS, _LEAVES, _NODES, 2, dtype=torch.int64)
    nodes[:, :, 0, 0] = keys
    nodes[:, :, -_LEAVES:, 0] = keys
    nodes[:, :, -_LEAVES:, 1] = values.unsqueeze(1) + 1
    return nodes.flatten(0, 1), values.flatten()


def _make_forest(device: torch.device) -> Adjacency:
    """One batch of trees: each node sends to its parent and to itself."""
    nodes = torch.arange(_NODES, device=device)
    tree = torch.cat([torch.stack([nodes[1:], (nodes[1:] - 1) // 2]), nodes.expand(2, -1)], 1)
    return Adjacency(torch.cat([tree + i * _NODES for i in range(_BATCH)], 1), _BATCH * _NODES)


def _train(
    model: torch.nn.Module, name: str, examples: Tensor, labels: Tensor, epochs: int, seed: int
) -> list[float]:
    """Returns the running training accuracy of each epoch."""
    device = labels.device
    trees = _make_forest(device)
    batch = Complete.from_sizes([_NODES] * _BATCH).to(device)
    optimizer = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True)
    shuffler, accuracies = torch.Generator().manual_seed(seed), []
    with tqdm(total=epochs * len(labels) // _BATCH, desc=name, unit="step") as bar:
        for _ in range(epochs):
            correct = labels.new_zeros(())
            for chosen in torch.randperm(len(labels), generator=shuffler).to(device).split(_BATCH):
                logits = model(examples[chosen].flatten(0, 1), trees, batch)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits, labels[chosen]).backward()
                optimizer.step()
                correct += (logits.argmax(1) == labels[chosen]).sum()
                bar.update()
            accuracies.append(correct.item() / len(labels))
            bar.set_postfix(accuracy=f"{accuracies[-1]:.3f}")
    return accuracies


def check_folder(epochs: int, seed: int, folder: Path) -> None:
    check_writable(folder, [name := _plot_name(epochs, seed)], name)


def _plot_name(epochs: int, seed: int) -> str:
    return f"tree-seed-{seed}-epochs-{epochs}.png"


def run(epochs: int, seed: int, folder: Path, device: torch.device) -> Record:
    torch.manual_seed(seed)
    examples, labels = (tensor.to(device) for tensor in _make_examples())
    plain = _TreeModel().to(device)
    models = {"without FA": plain, "with FA": fully_adjacent(copy.deepcopy(plain))}
    accuracy = {
        name: _train(model, name, examples, labels, epochs, seed) for name, model in models.items()
    }
    name = _plot_name(epochs, seed)
    (plot,) = write_files(folder, {name: _plot(accuracy, seed)}, name)
    return {"seed": seed, "chance": 1 / _LEAVES, "train_accuracy": accuracy, "plot": plot}


def _plot(accuracy: dict[str, list[float]], seed: int) -> bytes:
    figure = new_figure(6, 3.8)
    axes = figure.subplots()
    for (name, curve), marker in zip(accuracy.items(), "so", strict=True):
        axes.plot(range(1, len(curve) + 1), curve, marker=marker, label=name)
    axes.axhline(1 / _LEAVES, color="grey", linestyle=":", label="chance")
    axes.set(xlabel="epoch", ylabel="training accuracy", ylim=(0, 1.03))
    axes.set_title(f"Tree-NeighborsMatch, depth {_DEPTH}, one run (seed {seed})")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    return as_png(figure)


def describe(report: Record) -> list[str]:
    accuracy = report["train_accuracy"]
    by_epoch = enumerate(zip(*accuracy.values(), strict=True), 1)
    rows = [[str(epoch), *(f"{value:.3f}" for value in values)] for epoch, values in by_epoch]
    return [
        f"Training accuracy of {_DEPTH + 1} TransformerConv layers on trees of depth {_DEPTH}, "
        "where the root must",
        f"fetch one of {_LEAVES} leaves' values. Chance is {report['chance']:.3f}. Both models "
        "start from the same",
        "weights and see the same batches:",
        "",
        table([["epoch", *accuracy], *rows]),
        "",
        f"This is one seed ({report['seed']}) at an equal budget. It does not show what either "
        "model reaches",
        "with longer training, or on other data.",
        f"The plot is in {report['plot']}",
    ]
