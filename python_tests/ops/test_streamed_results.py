"""Results of 8 MB or more bypass the CPU's cache. Narrower slices of the same work do not."""

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext import _native

from attention_support import SCORES, attention, make_inputs

NODES = 17_000


@pytest.fixture(params=["avx2", "avx512"])
def streaming(request, set_threads):
    if request.param not in _native.binary.build_info()["instruction_sets"]:
        pytest.skip(f"needs {request.param}")
    before = _native.binary.instruction_set()
    _native.binary.set_instruction_set(request.param)
    set_threads(2)
    yield
    _native.binary.set_instruction_set(before)


@pytest.fixture
def graph():
    """Node 0 has a heavy row by target, and node 1 by source."""
    edge_index = torch.randint(NODES, (2, 2 * NODES))
    edge_index[1, :700], edge_index[0, -700:] = 0, 1
    return ox.Adjacency(edge_index, NODES)


def with_gradients(function, inputs, upstream):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, upstream)


@pytest.mark.usefixtures("streaming")
@pytest.mark.parametrize("width", [128, 144, 130])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_aggregate(graph, reduce, width):
    x, upstream = torch.randn(2, NODES, width)

    def whole(x):
        return ox.ops.aggregate(x, graph, reduce)

    def in_slices(x):
        return torch.cat([whole(part.contiguous()) for part in x.split(64, 1)], 1)

    found, expected = (with_gradients(each, [x], upstream) for each in (whole, in_slices))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("streaming")
@pytest.mark.parametrize(("heads", "width"), [(5, 16), (2, 40)])
@pytest.mark.parametrize("score", SCORES)
def test_attention(graph, score, heads, width):
    inputs = make_inputs(score, NODES, NODES, heads, width)
    upstream = torch.randn(NODES, heads, width, dtype=torch.float64)

    def whole(*inputs):
        return attention(score, *inputs, graph)

    def head_by_head(*inputs):
        each = [tensor.split(1, int(len(tensor) == NODES)) for tensor in inputs]
        return torch.cat([whole(*map(torch.clone, own)) for own in zip(*each, strict=True)], 1)

    found, expected = (with_gradients(each, inputs, upstream) for each in (whole, head_by_head))
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
