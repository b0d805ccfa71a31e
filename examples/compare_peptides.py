"""Does FA or a virtual node help a model of your own on Peptides-func?

    python examples/compare_peptides.py path/to/peptides-func --out peptides-run

The folder holds graphs.jsonl.gz and the published splits.json. The same command resumes a run.
The data is from the Long Range Graph Benchmark (Dwivedi et al., 2022), under CC BY-NC 4.0.
"""

import argparse
import gzip
import json
from pathlib import Path

import torch
from torch.nn import BatchNorm1d, Embedding, Linear, Module, ModuleList, ReLU, Sequential
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv, global_mean_pool

import oversquash_ext as ox


class Net(Module):
    def __init__(self, width=32, layers=4, labels=10):
        super().__init__()
        self.atoms, self.bonds = Embedding(119, width), Embedding(5, width)
        self.convs = ModuleList(GINEConv(mlp(width, width)) for _ in range(layers))
        self.head = mlp(width, labels)

    def forward(self, batch):
        h, bonds = self.atoms(batch.x), self.bonds(batch.edge_attr)
        for conv in self.convs:
            h = h + conv(h, batch.edge_index, bonds)
        return self.head(global_mean_pool(h, batch.batch))


def mlp(width, outputs):
    return Sequential(Linear(width, width), BatchNorm1d(width), ReLU(), Linear(width, outputs))


def peptide(line):
    record = json.loads(line)
    bonds = torch.tensor(record["graph"])  # Each is [atom, type, atom].
    return Data(
        x=torch.tensor(record["atoms"]),
        edge_index=torch.cat([bonds[:, [0, 2]], bonds[:, [2, 0]]]).T.contiguous(),
        edge_attr=bonds[:, 1].repeat(2),
        y=torch.tensor([record["labels"]], dtype=torch.float32),
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default="peptides-run")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args(arguments)

    with gzip.open(options.folder / "graphs.jsonl.gz") as lines:
        graphs = list(map(peptide, lines))
    epochs = options.epochs
    result = ox.compare(
        lambda: ox.accelerate(Net()),
        graphs,
        splits=json.loads((options.folder / "splits.json").read_bytes()),
        loss=torch.nn.BCEWithLogitsLoss(),
        metric="average_precision",
        variants=["fa", "virtual-node"],
        seeds=options.seeds,
        epochs=epochs,
        batch_size=64,
        learning_rate=3e-3,
        scheduler=lambda optimizer: CosineAnnealingLR(optimizer, epochs),
        out=options.out,
        workers=options.workers,
    )
    print(result)
    print("\nEach seed's test average precision, in percent:")
    for row in result.to_dict()["variants"]:
        scores = (run["test_average_precision"] for run in row["runs"])
        print(
            row["variant"], *("diverged" if own is None else f"{100 * own:.1f}" for own in scores)
        )


if __name__ == "__main__":
    main()
