"""`torch.export` and `torch.func` through changed models."""

import copy
import io

import pytest
import torch
from torch.export import Dim
from torch.func import functional_call, grad, jacrev, vmap

import oversquash_ext as ox

from pyg_support import (
    FAST,
    STOCK,
    Holder,
    edge_inputs,
    edges_within,
    in_all_steps,
    problem,
    with_explicit_edges,
)
from support import randomized

ANY_SIZE = {"x": {0: Dim.DYNAMIC}, "edge_index": {1: Dim.DYNAMIC}, "batch": {0: Dim.DYNAMIC}}


def saved_and_loaded(program):
    torch.export.save(program, stored := io.BytesIO())
    stored.seek(0)
    return torch.export.load(stored).module()


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize(("name", "strict"), [*((name, False) for name in STOCK), ("GAT", True)])
def test_an_exported_model_serves_other_graphs(device, name, strict):
    original = randomized(STOCK[name](layers=2)).to(device).eval()
    model = ox.accelerate(ox.fully_adjacent(copy.deepcopy(original)))
    x, edge_index, batch = problem(device=device)
    program = torch.export.export(
        model, (x, edge_index), {"batch": batch}, dynamic_shapes=ANY_SIZE, strict=strict
    )
    assert "oversquash_ext.group_and_measure" in program.graph_module.code
    x, _, batch = problem([3, 40, 1, 2], device)
    edge_index = edges_within(batch.cpu(), 99).to(device)
    expected = with_explicit_edges(original, batch)(x, edge_index)
    torch.testing.assert_close(saved_and_loaded(program)(x, edge_index, batch=batch), expected)


class Outer(torch.nn.Module):
    """torch.export checks its input against `forward`, so that must name `batch`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, edge_index, others, batch=None):
        return self.model(x, edge_index, others, **({} if batch is None else {"batch": batch}))


@pytest.mark.parametrize("name", [name for name in FAST if " " not in name])
@pytest.mark.parametrize("change", [in_all_steps, ox.accelerate])
def test_each_layer_exports(name, change):
    held = Holder(randomized(FAST[name]())).eval()
    model = Outer(change(copy.deepcopy(held)))

    def inputs(sizes):
        x, edge_index, batch = problem(sizes)
        others = edge_inputs(held.conv, 20)
        return x, edge_index, others, batch if change is in_all_steps else None

    if change is ox.accelerate and not repr(model.model.conv).startswith("Accelerated"):
        pytest.skip("accelerate leaves it alone")
    exported, other = torch.export.export(model, inputs([4, 1, 6])).module(), inputs([2, 9])
    torch.testing.assert_close(exported(*other), model(*other))


@pytest.mark.parametrize("name", ["GCN", "GAT", "PNA"])
def test_jacobians_and_gradients_of_each_sample(name):
    original = randomized(STOCK[name](layers=2))
    model = ox.accelerate(ox.fully_adjacent(copy.deepcopy(original)))
    x, edge_index, batch = problem()
    explicit = with_explicit_edges(original, batch)
    torch.testing.assert_close(
        jacrev(lambda x: model(x, edge_index, batch=batch))(x),
        torch.autograd.functional.jacobian(lambda x: explicit(x, edge_index), x),
    )

    def loss(weights, x):
        return functional_call(model, weights, (x, edge_index), {"batch": batch}).square().sum()

    samples = torch.randn(2, *x.shape).double()
    found = vmap(grad(loss), (None, 0))(dict(model.named_parameters()), samples)
    for place, sample in enumerate(samples):
        total = explicit(sample, edge_index).square().sum()
        expected = torch.autograd.grad(total, list(explicit.parameters()))
        torch.testing.assert_close([part[place] for part in found.values()], list(expected))
