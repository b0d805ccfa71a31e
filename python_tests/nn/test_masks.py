"""The masks that `FullyAdjacent` and `Complete.from_mask` take, against the bool [B, N] one."""

import dense_layers
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import oversquash_ext as ox

from support import randomized

MASK = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]]).bool()
LAYERS = {
    "GCN": lambda: ox.nn.GCNConv(5, 6),
    "GAT": lambda: pyg.GATConv(5, 6),
    "GATv2": lambda: pyg.GATv2Conv(5, 6),
    "SAGE max": lambda: pyg.SAGEConv(5, 6, "max"),
    "own code": lambda: pyg.LEConv(5, 6),
    "dense GIN": lambda: pyg.DenseGINConv(nn.Linear(5, 6)),
    "a user's": dense_layers.MeanSage,
}
close = torch.testing.assert_close


def poisoned(*leading):
    return torch.randn(*leading, 3, 4, 5).double().masked_fill(~MASK[..., None], torch.nan)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 1), (3, 1, 4)])
def test_zeros_and_ones_of_any_type(dtype, shape):
    layer, x = ox.nn.FullyAdjacent(randomized(LAYERS["GCN"]())), poisoned()
    mask = MASK.to(dtype).view(shape)
    close(layer(x, mask=mask), layer(x, mask=MASK))
    assert ox.Complete.from_mask(mask).batch.tolist() == [0, 0, 0, 2, 2]


@pytest.mark.parametrize("value", [-torch.inf, torch.nan, 0.5, 2])
def test_other_values_are_refused(value):
    mask = torch.zeros(3, 4).masked_fill(~MASK, value)
    with pytest.raises(ValueError, match="1 for a real node"):
        ox.nn.FullyAdjacent(LAYERS["GCN"]())(poisoned(), mask=mask)
    with pytest.raises(ValueError, match="1 for a real node"):
        ox.Complete.from_mask(mask)


@pytest.mark.parametrize("make", [LAYERS["GAT"], LAYERS["dense GIN"], dense_layers.Symmetric])
def test_further_leading_dimensions(make):
    layer, x = ox.nn.FullyAdjacent(randomized(make())), poisoned(2)
    expected = torch.stack([layer(own, mask=MASK) for own in x])
    for mask in (MASK, MASK.expand(2, 3, 4)):
        close(layer(x, mask=mask), expected)
    close(layer(x.transpose(0, 1), mask=MASK), expected.transpose(0, 1))
    with pytest.raises(ValueError, match="dimension of size 1"):
        layer(poisoned(3), mask=MASK)


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_of_each_sample_by_vmap_over_masks(name):
    layer, x = ox.nn.FullyAdjacent(randomized(LAYERS[name]())), poisoned()

    def loss(weights, x, mask):
        return torch.func.functional_call(layer, weights, x, {"mask": mask}).sin().sum()

    weights, step = dict(layer.named_parameters()), torch.func.grad_and_value(loss)
    gradients, losses = torch.vmap(step, (None, 0, 0))(weights, x, MASK.float())
    for sample in range(3):
        expected = loss(weights, x[sample], MASK[sample])
        theirs = torch.autograd.grad(expected, list(weights.values()), materialize_grads=True)
        close([losses[sample], *(own[sample] for own in gradients.values())], [expected, *theirs])


def test_vmap_over_masks_refuses_statistics_that_would_count_the_padding():
    layer = ox.nn.FullyAdjacent(pyg.GINConv(nn.BatchNorm1d(5, track_running_stats=False)))
    with pytest.raises(ValueError, match="statistics"):
        torch.vmap(lambda x, mask: layer(x, mask=mask))(poisoned(2), MASK.expand(2, 3, 4))
