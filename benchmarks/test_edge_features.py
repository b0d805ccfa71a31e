"""PyG's layers with edge features, forward and backward, with the graph prepared in each step.

`-k "not compiled"` leaves out the peer that is slow to build.
"""

from functools import partial

import pytest

import oversquash_ext as ox

from layer_steps import FUSED_WITH_FEATURES, WITH_FEATURES, compiled, layer_steps
from models import untouched
from racing import Target

LEAST_MEAN = {"mesh": 3, "peptides": 1.5}
each_workload = pytest.mark.parametrize("workload", LEAST_MEAN)


@pytest.mark.parametrize("layer", [*FUSED_WITH_FEATURES, "PNAConv"])
@each_workload
def test_accelerate_beside_eager_pyg(race, device, workload, layer):
    ours, theirs = layer_steps(WITH_FEATURES[layer], workload, device, ox.accelerate, untouched)
    work, weigh = f"accelerate with edge features, {workload}", workload == "mesh"
    target = Target(mean=LEAST_MEAN[workload], memory=0.35)
    if layer not in FUSED_WITH_FEATURES:
        work, target = f"{work}, outside the mean", None
    race(work, layer, ours, {"PyG": theirs}, cpu=target, same_result=False, weigh=weigh, turns=5)


@pytest.mark.parametrize("layer", ["GINEConv", "GATConv"])
def test_keep_edges_beside_the_sparse_layer(race, device, layer):
    changes = partial(ox.fully_adjacent, keep_edges=True), untouched
    ours, theirs = layer_steps(
        WITH_FEATURES[layer], "peptides", device, *changes, same_result=False
    )
    peers = {"PyG, sparse": theirs}
    race("keep_edges, peptides", layer, ours, peers, cpu=Target(each=0.7), same_result=False)


@pytest.mark.parametrize("layer", FUSED_WITH_FEATURES)
@each_workload
def test_accelerate_beside_compiled_pyg(race, device, workload, layer):
    ours, theirs = layer_steps(WITH_FEATURES[layer], workload, device, ox.accelerate, compiled)
    work = f"accelerate with edge features, {workload} / compiled"
    race(work, layer, ours, {"compiled PyG": theirs}, cpu=Target(each=1), same_result=False)
