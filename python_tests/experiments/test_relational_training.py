import importlib
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oversquash_ext as ox
from oversquash_ext._compat import foreach
from oversquash_ext.experiments._relational.optimizers import RMSProp, clip_each_tensor
from oversquash_ext.experiments._relational.task import fill_batches


@pytest.fixture(params=["foreach", "loops"])
def _with_and_without_foreach(request, monkeypatch):
    if request.param == "loops":
        for name in filter(lambda name: name.startswith("_foreach_"), dir(torch)):
            monkeypatch.delattr(torch, name)
    importlib.reload(foreach)
    yield
    monkeypatch.undo()
    importlib.reload(foreach)


@pytest.mark.usefixtures("_with_and_without_foreach")
def test_rmsprop_against_tensorflows_rule():
    weight = torch.nn.Parameter(torch.tensor(3.0, dtype=torch.float64))
    optimizer, expected, square, velocity = RMSProp([weight], 0.1), 3.0, 1.0, 0.0
    for grad in (0.5, -2.0, 0.0, 1e-3):
        weight.grad = torch.tensor(grad, dtype=torch.float64)
        optimizer.step()
        square = 0.98 * square + 0.02 * grad**2
        velocity = 0.85 * velocity + 0.1 * grad / math.sqrt(square + 1e-10)
        expected -= velocity
        assert weight.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.usefixtures("_with_and_without_foreach")
def test_each_relations_gradient_is_clipped_on_its_own():
    layer = ox.nn.EdgeMLPLayer(2, 4, 3)
    layer.weight.grad = torch.tensor([0, 0.1, 7]).view(3, 1, 1).repeat(1, 4, 4)
    layer.norm.weight.grad, layer.norm.bias.grad = torch.full((4,), 9.0), torch.full((4,), 0.25)
    clip_each_tensor(layer)
    assert layer.weight.grad.norm(dim=(1, 2)).tolist() == pytest.approx([0, 0.4, 1])
    assert (layer.norm.weight.grad.norm(), layer.norm.bias.grad.norm()) == (1, 0.5)


@given(st.lists(st.integers(1, 30), min_size=1), st.integers(1, 50))
def test_batches_are_filled_greedily_below_the_budget(sizes, budget):
    sizes, order = torch.tensor(sizes), torch.randperm(len(sizes))
    batches = list(fill_batches(order, sizes, budget))
    assert torch.equal(torch.cat(batches), order)
    assert all(len(batch) == 1 or 0 < sizes[batch].sum() < budget for batch in batches)
    for batch, following in itertools.pairwise(batches):
        assert sizes[batch].sum() + sizes[following[0]] >= budget
