"""A whole training step of PyG's stock models, with the graph prepared anew in each step."""

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext._common.measure import peak_bytes

from models import GPS_MODELS, MODELS, training_steps, untouched
from racing import Target

WORKLOADS = ["molecules", "peptides"]
LEAST = {"GCN": 1.5, "GAT": 2}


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
