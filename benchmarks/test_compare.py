"""`ox.compare` beside the loop that a user would write: the same model, steps and evaluations."""

import copy
import itertools

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, GIN, global_mean_pool

import oversquash_ext as ox

from racing import Target

SEEDS, TURNS, MOST = 3, 3, 1.10


class Net(torch.nn.Module):
    def __init__(self, pools):
        super().__init__()
        self.body, self.pools = GIN(16, 32, 3, 4) if pools else GCN(16, 64, 2, 4), pools

    def forward(self, batch):
        out = self.body(batch.x, batch.edge_index)
        return global_mean_pool(out, batch.batch) if self.pools else out


def graph(nodes, labels):
    edges = torch.randint(nodes, (2, 2 * nodes))
    edge_index = torch.cat([edges, edges.flip(0)], 1)
    return Data(x=torch.randn(nodes, 16), edge_index=edge_index, y=torch.randint(4, (labels,)))


def accuracy(out, y):
    return (out.argmax(1) == y).float().mean().item()


def plain_loop(graphs, splits, epochs):
    """One graph needs no loader."""
    pools = len(graphs) > 1
    if pools:
        train, validation, test = (
            DataLoader([graphs[number] for number in part], 32, shuffle=part is splits[0])
            for part in splits
        )
    else:
        train = validation = test = graphs
    rows = [slice(None)] * 3 if pools else splits

    @torch.no_grad()
    def score(model, loader, rows):
        found = [(model.eval()(batch)[rows], batch.y[rows]) for batch in loader]
        return accuracy(*map(torch.cat, zip(*found, strict=True)))

    for _ in range(SEEDS):
        model, best = Net(pools), -1
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(epochs):
            model.train()
            for batch in train:
                optimizer.zero_grad()
                cross_entropy(model(batch)[rows[0]], batch.y[rows[0]]).backward()
                optimizer.step()
            if (found := score(model, validation, rows[1])) >= best:
                best, weights = found, copy.deepcopy(model.state_dict())
        model.load_state_dict(weights)
        score(model, test, rows[2])


@pytest.mark.parametrize("labels", ["graphs", "nodes"])
def test_the_time_over_a_plain_loop(race, device, tmp_path, labels):
    if device != "cpu":
        pytest.skip("the plain loop is the CPU's")
    pools, count, epochs = (True, 1000, 10) if labels == "graphs" else (False, 3000, 100)
    graphs = [graph(25, 1) for _ in range(count)] if pools else [graph(count, count)]
    splits = torch.arange(count).split([count * 8 // 10, count // 10, count // 10])
    options = {"loss": cross_entropy, "metric": accuracy, "variants": [], "splits": splits}
    options["quiet"] = True
    folders = (tmp_path / str(number) for number in itertools.count())

    def ours(epochs=epochs):
        ox.compare(
            lambda: Net(pools), graphs, **options, seeds=SEEDS, epochs=epochs, out=next(folders)
        )

    ours(epochs=1)  # Imports.
    peers, target = (
        {"plain loop": lambda: plain_loop(graphs, splits, epochs)},
        Target(each=1 / MOST),
    )
    race("compare", f"labels on {labels}", ours, peers, cpu=target, same_result=False, turns=TURNS)
