"""Users' layers that call our torch_scatter, and PyG after `install`."""

import math

import pytest
import torch
from torch import nn

from oversquash_ext import torch_scatter as ts

from lazy_support import assert_exact, each_change, inputs
from support import run_python

pytestmark = pytest.mark.usefixtures("always_lazy")


class Reducing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.scatter, self.scale = function, nn.Parameter(torch.ones(8))

    def forward(self, x, edge_index, edge_attr):
        row, col = edge_index
        return self.scatter(x * self.scale, row, col, len(x) + 1)


def attention(x, row, col, size):
    weights = ts.scatter_softmax((x[row] * x[col]).sum(1, keepdim=True) / 9, col, 0, size)
    return ts.scatter_add(weights * x[row], col, 0, dim_size=size)


def masked(x):
    return x.masked_fill(x > 1, math.nan).masked_fill(x < -0.5, -math.inf)


LAYERS = {
    "attention": attention,
    "mean": lambda x, row, col, size: ts.scatter_mean(x[row], col[:, None], -2, None, size),
    "max": lambda x, row, col, size: ts.scatter_max(masked(x)[row], col, 0, None, size)[0],
    "min of pairs": lambda x, row, col, size: ts.scatter(
        masked(x[row] * x[col]).neg(), col, 0, None, size, "min"
    ),
    "onto": lambda x, row, col, size: ts.scatter_max(x[col], row, 0, x.flip(0))[0],
    "std": lambda x, row, col, size: ts.scatter_std(x[row], col, 0, dim_size=size),
    "logsumexp": lambda x, row, col, size: ts.scatter_logsumexp(masked(x)[row], col, 0, None, size),
    "log_softmax": lambda x, row, col, size: ts.segment_coo(
        ts.scatter_log_softmax(x[row], col, 0) * ts.gather_coo(x, col), col, dim_size=size
    ),
}


def with_ties():
    x, *others = inputs()
    return [x.round(), *others]


@each_change
@pytest.mark.parametrize("name", LAYERS)
def test_no_pair_is_listed_and_the_first_of_a_tie_gets_the_gradient(name, options):
    assert_exact(Reducing(LAYERS[name]), options, with_ties(), max_pairs=0)


@each_change
def test_the_places_of_a_maximum_are_listed_if_read(options):
    def weighted(x, row, col, size):
        return torch.mul(*ts.scatter_max(x[row], col, 0, dim_size=size))

    assert_exact(Reducing(weighted), options, with_ties())


AFTER_INSTALL = """
import importlib.util, sys, types, pytest, torch
import oversquash_ext.torch_scatter as ours

sys.modules["torch_scatter"] = types.ModuleType("torch_scatter")
with pytest.raises(RuntimeError, match="already imported"):
    ours.install()
del sys.modules["torch_scatter"]
ours.install()
ours.install()

import torch_scatter.composite.std
from torch_scatter.scatter import scatter_max
from torch_scatter.utils import broadcast
assert torch_scatter is ours and torch_scatter.__version__ == "2.1.2"
assert torch_scatter.scatter is ours.scatter and scatter_max is ours.scatter_max
assert importlib.util.find_spec("torch_scatter") is torch_scatter.__spec__
x, index = torch.ones(2, requires_grad=True), torch.tensor([0, 0])
assert torch.ops.torch_scatter.scatter_max(x, index, 0, None, None)[1] == 0

from torch_geometric.utils import scatter, segment
torch.jit.script(segment)(x, torch.tensor([0, 2]), "max").backward()
assert x.grad.tolist() == [0.5, 0.5]
assert torch.jit.script(scatter)(x, index) == 2
"""


def test_install_before_pyg_is_imported():
    result = run_python("-c", AFTER_INSTALL)
    assert result.returncode == 0, result.stderr
