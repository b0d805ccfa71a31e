"""What only a real GPU can show: streams, graph capture, and the absence of synchronisation."""

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext import _native

from support import REDUCTIONS, random_edges, shuffled_batch

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and _native.has_kernels(torch.device("cuda"))),
    reason="needs a GPU and a build with CUDA",
)


def make_step(reduce, device="cuda"):
    """Forward and backward of every kernel on built graphs, with rows heavy enough to split."""
    sparse = ox.Adjacency(random_edges(2000, 2000, 30_000).clamp(max=1500).to(device), 2000)
    batch = shuffled_batch([5, 1995]).to(device)
    full, others = ox.Complete(batch), ox.Complete(batch, self_pairs=False)
    weights = torch.rand(30_000, device=device)

    def step(x):
        x, weight = x.detach().requires_grad_(), weights.detach().requires_grad_()
        out = ox.ops.aggregate(x, sparse, reduce, weight)
        out = out + ox.ops.aggregate(x, full, reduce) + ox.ops.aggregate(x, others, reduce)
        heads = x.view(2000, 4, 16)
        for graph, dropout in ((sparse, 0.0), (full, 0.0), (others, 1.0)):
            # At rate 1 the mask is drawn, yet the result does not depend on the seed.
            parts = [
                ox.ops.gat_attention(heads, heads[..., 0], heads[..., 1], graph, dropout=dropout),
                ox.ops.gatv2_attention(heads, heads, heads[0], graph),
                ox.ops.dot_attention(heads, heads, heads, graph),
            ]
            out = out + sum(parts).flatten(1) + ox.ops.film_sum(x, x, x, graph)
        return out.detach(), *torch.autograd.grad(out, (x, weight), x.detach())

    return step, torch.randn(2000, 64, device=device)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_side_stream(reduce):
    step, x = make_step(reduce)
    expected = step(x)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel launched on any other stream would run during this sleep, and read zeros.
        torch.cuda._sleep(200_000_000)
        actual = step(late.copy_(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_graph_capture(reduce):
    step, x = make_step(reduce)
    expected = step(x)
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = step(static)
    static.copy_(x)
    graph.replay()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_synchronisation_once_the_graph_is_built(reduce):
    step, x = make_step(reduce)
    step(x)
    torch.cuda._sleep(2_000_000_000)
    step(x)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_card_that_is_not_the_current_one():
    x = torch.ones(300, 4, device="cuda:1")
    assert (ox.ops.aggregate(x, ox.Complete.from_sizes([300]).to(x.device)) == 300).all()
    assert torch.cuda.current_device() == 0
