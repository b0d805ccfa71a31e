"""Whatever a model may do in place round a PyG layer, it may do round the changed one."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox

from pyg_support import FAST, Holder, edge_inputs, in_all_steps, problem, values_of_pairs
from support import assert_same_training_step, complete_edges, randomized

# With nothing added after it, the layer's result is the very tensor that a kernel wrote.
BARE = {
    "GATConv bare": lambda: pyg.GATConv(5, 8, 2, bias=False),
    "GATv2Conv bare": lambda: pyg.GATv2Conv(5, 8, bias=False),
    "TransformerConv bare": lambda: pyg.TransformerConv(5, 8, 2, root_weight=False),
    "GCNConv bare": lambda: pyg.GCNConv(5, 8, bias=False),
    "GINConv bare": lambda: pyg.GINConv(torch.nn.Identity()),
    "GINConv max": lambda: pyg.GINConv(torch.nn.Linear(5, 6), aggr="max"),
}


def doubles_its_output(run, x):
    return run(x).view(-1).mul_(2)


def doubles_its_input(run, x):
    h = x + 1
    out = run(h).clone()
    h *= 2
    return out


@pytest.mark.parametrize("name", FAST | BARE)
@pytest.mark.parametrize("change", [ox.accelerate, in_all_steps])
def test_in_place_changes_that_pyg_allows(name, change):
    plain = Holder(randomized((FAST | BARE)[name]()))
    model, (x, edge_index, batch) = change(copy.deepcopy(plain)), problem()
    real = edge_inputs(plain.conv, edge_index.size(1))
    if "edge_weight" in real:
        real["edge_weight"].requires_grad_()
    keywords, theirs = {}, (edge_index, real)
    if change is in_all_steps:
        pairs = complete_edges(batch).flip(0)
        keywords, theirs = {"batch": batch}, (pairs, values_of_pairs(real, pairs.size(1)))

    def pyg_allows(step):
        try:
            step(
                lambda h: copy.deepcopy(plain)(h, *theirs), x.clone().requires_grad_()
            ).sum().backward()
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            return False
        return True

    steps = list(filter(pyg_allows, [doubles_its_output, doubles_its_input]))
    if not steps:
        pytest.skip("PyG's own layer allows neither")
    for step in steps:
        assert_same_training_step(
            model,
            plain,
            lambda x, step=step: step(lambda h: model(h, edge_index, real, **keywords), x),
            lambda x, step=step: step(lambda h: plain(h, *theirs), x),
            x,
        )
