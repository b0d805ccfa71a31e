"""A whole training step of PyG's stock models, with the graph prepared anew in each step."""

import pytest
import torch

import oversquash_ext as ox

from models import GPS_MODELS, MODELS, training_steps, untouched
from racing import Target

WORKLOADS = ["molecules", "peptides"]
LEAST = {"GCN": 1.5, "GAT": 2}


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", MODELS)
def test_accelerate_beside_eager_pyg(race, device, name, workload):
    ours, theirs = training_steps(name, workload, device, ox.accelerate, untouched)
    target = Target(each=LEAST.get(name), memory=0.6)
    race(f"accelerate {name}", workload, ours, {"PyG": theirs}, cpu=target, weigh=name == "GAT")


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", GPS_MODELS)
def test_accelerate_gps_beside_eager_pyg(race, device, name, workload):
    ours, theirs = training_steps(name, workload, device, ox.accelerate, untouched)
    race(f"accelerate {name}", workload, ours, {"PyG": theirs}, cpu=Target(each=1.5), weigh=True)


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
