"""A whole training step of PyG's stock models, with the graph prepared anew in each step."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox
from oversquash_ext.experiments._measure import peak_bytes

import workloads
from racing import Target
from workloads import HEADS

WORKLOADS = ["molecules", "peptides"]
MODELS = {
    "GCN": lambda width: pyg.GCN(width, width, 4),
    "GIN": lambda width: pyg.GIN(width, width, 4),
    "GraphSAGE": lambda width: pyg.GraphSAGE(width, width, 4),
    "GAT": lambda width: pyg.GAT(width, width, 4, heads=HEADS),
}
LEAST = {"GCN": 1.5, "GAT": 2}


class GPS(torch.nn.Module):
    def __init__(self, width, local):
        super().__init__()
        self.blocks = torch.nn.ModuleList(pyg.GPSConv(width, local(), HEADS) for _ in range(4))

    def forward(self, x, edge_index, batch):
        for block in self.blocks:
            x = block(x, edge_index, batch)
        return x


GPS_MODELS = {
    "GPS + GCN": lambda width: GPS(width, lambda: pyg.GCNConv(width, width)),
    "GPS + GIN": lambda width: GPS(width, lambda: pyg.GINConv(pyg.MLP([width] * 3, norm=None))),
}


def training_steps(name, workload, device, *changes):
    """For each of `changes`, a step of a model that starts from the same weights."""
    data = workloads.load(workload, device)
    original = (MODELS | GPS_MODELS)[name](data.width).to(device)
    x, wanted = data.features(), data.features()

    def step_of(change):
        model = change(copy.deepcopy(original))
        optimiser = torch.optim.Adam(model.parameters(), 1e-4)

        def step():
            optimiser.zero_grad()
            out = model(x, data.edge_index, batch=data.batch)
            torch.nn.functional.mse_loss(out, wanted).backward()
            optimiser.step()
            return out.detach()

        return step

    return [step_of(change) for change in changes]


def untouched(model):
    return model


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", MODELS)
def test_accelerate_beside_eager_pyg(race, note, device, name, workload):
    ours, theirs = training_steps(name, workload, device, ox.accelerate, untouched)
    race(f"accelerate {name}", workload, ours, {"PyG": theirs}, cpu=Target(each=LEAST.get(name)))
    if name == "GAT":
        own, peer = (peak_bytes(step, torch.device(device)) / 1e6 for step in (ours, theirs))
        verdict = "met" if own <= 0.6 * peer else "MISSED"
        note(
            f"accelerate GAT, {workload}, {device}: a peak of {own:.0f} MB, {own / peer:.0%} of "
            f"PyG's {peer:.0f} MB (at most 60%: {verdict})."
        )


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", GPS_MODELS)
def test_accelerate_gps_beside_eager_pyg(race, note, device, name, workload):
    ours, theirs = training_steps(name, workload, device, ox.accelerate, untouched)
    race(f"accelerate {name}", workload, ours, {"PyG": theirs}, cpu=Target(each=1.5))
    own, peer = (peak_bytes(step, torch.device(device)) / 1e6 for step in (ours, theirs))
    note(f"accelerate {name}, {workload}, {device}: a peak of {own:.0f} MB, and PyG {peer:.0f}.")


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", LEAST)
def test_accelerate_beside_compiled_pyg(race, device, name, workload):
    torch.compiler.reset()
    ours, theirs = training_steps(name, workload, device, ox.accelerate, torch.compile)
    race(f"accelerate {name} / compiled", workload, ours, {"compiled PyG": theirs})


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", MODELS)
def test_fully_adjacent_beside_the_unchanged_model(race, device, name, workload):
    ours, theirs = training_steps(name, workload, device, ox.fully_adjacent, untouched)
    peers = {"unchanged": theirs}
    race(f"fully_adjacent {name}", workload, ours, peers, cpu=Target(each=1), same_result=False)
