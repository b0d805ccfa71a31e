"""Small graphs and a small model for `ox.compare`."""

import gzip
import json

import torch
from torch.nn import Embedding, Linear, Module, ModuleList, ReLU, Sequential
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv, global_mean_pool

import oversquash_ext as ox


class Net(Module):
    """Looks up the nodes' and the edges' features, as models of molecules do."""

    def __init__(self, outputs=2, layers=2, pools=True, width=8):
        super().__init__()
        self.atoms, self.bonds, self.pools = Embedding(8, width), Embedding(3, width), pools
        self.convs = ModuleList(
            GINEConv(Sequential(Linear(width, width), ReLU(), Linear(width, width)))
            for _ in range(layers)
        )
        self.head = Linear(width, outputs)

    def forward(self, batch):
        h = self.atoms(batch.x)
        for conv in self.convs:
            h = h + conv(h, batch.edge_index, self.bonds(batch.edge_attr))
        return self.head(global_mean_pool(h, batch.batch) if self.pools else h)


def path(size, generator, **attributes):
    forward = torch.stack([torch.arange(size - 1), torch.arange(1, size)])
    return Data(
        x=torch.randint(8, (size,), generator=generator),
        edge_index=torch.cat([forward, forward.flip(0)], 1),
        edge_attr=torch.randint(1, 3, (size - 1,), generator=generator).repeat(2),
        **attributes,
    )


def paths(count=20, label=lambda number, graph: torch.tensor([number % 2]), seed=0):
    generator = torch.Generator().manual_seed(seed)
    graphs = [path(6 + number % 3, generator) for number in range(count)]
    for number, graph in enumerate(graphs):
        graph.y = label(number, graph)
    return graphs


def compared(make_model=Net, graphs=None, **options):
    options = {"variants": [], "seeds": 1, "epochs": 1, "quiet": True} | options
    return ox.compare(make_model, paths() if graphs is None else graphs, **options)


def rows_of(result):
    return {row["variant"]: row for row in result.to_dict()["variants"]}


def runs_of(result):
    """Each variant's runs, without their times."""
    return {
        name: [{key: run[key] for key in run if key != "seconds"} for run in row["runs"]]
        for name, row in rows_of(result).items()
    }


def write_peptides(folder, labels=2):
    folder.mkdir(parents=True, exist_ok=True)
    with gzip.open(folder / "graphs.jsonl.gz", "wt") as file:
        for number, graph in enumerate(paths()):
            bonds = [[atom, 1 + atom % 2, atom + 1] for atom in range(graph.num_nodes - 1)]
            classes = [number >> label % 2 & 1 for label in range(labels)]
            print(
                json.dumps({"atoms": graph.x.tolist(), "graph": bonds, "labels": classes}),
                file=file,
            )
    parts = {"train": [*range(12)], "val": [12, 13, 14, 15], "test": [16, 17, 18, 19]}
    (folder / "splits.json").write_text(json.dumps(parts))
    return folder
