"""What only a real GPU can show: streams, graph capture, and the absence of synchronisation."""

from functools import partial

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext.torch_scatter._fused import fused

import gpu_support
from gpu_support import Problem, needs_real_gpu, rings
from pyg_support import FAST, STOCK, Holder
from support import REDUCTIONS, random_edges, shuffled_batch

pytestmark = needs_real_gpu


def make_step(reduce, device="cuda"):
    """Forward and backward of every kernel on built graphs, with rows heavy enough to split."""
    sparse = ox.Adjacency(random_edges(2000, 2000, 30_000).clamp(max=1500).to(device), 2000)
    batch = shuffled_batch([5, 1995]).to(device)
    full, others = ox.Complete(batch), ox.Complete(batch, self_pairs=False)
    between = ox.Complete.between(batch, shuffled_batch([1990, 0, 10]).to(device))
    weights = torch.rand(30_000, device=device)

    def step(x):
        x, weight = x.detach().requires_grad_(), weights.detach().requires_grad_()
        out = ox.ops.aggregate(x, sparse, reduce, weight)
        out = out + ox.ops.aggregate(x, full, reduce) + ox.ops.aggregate(x, others, reduce)
        heads = x.view(2000, 4, 16)
        vectors = {"edge_attr": weight.unsqueeze(1), "edge_map": x[:1]}
        out = out + ox.ops.dot_attention(heads, heads, heads, sparse, **vectors).flatten(1)
        for graph, dropout in ((sparse, 0.0), (full, 0.0), (between, 0.0), (others, 1.0)):
            # At rate 1 the mask is drawn, yet the result does not depend on the seed.
            parts = [
                ox.ops.gat_attention(heads, heads[..., 0], heads[..., 1], graph, dropout=dropout),
                ox.ops.gatv2_attention(heads, heads, heads[0], graph),
                ox.ops.dot_attention(heads, heads, heads, graph),
            ]
            out = out + sum(parts).flatten(1) + ox.ops.film_sum(x, x, x, graph)
        term = ox.ops.MessageTerm(x, x, weight[:, None], x[:1], "sigmoid")
        scores = ox.ops.edge_messages(term, sparse, heads=4)
        out = out + ox.ops.aggregate_messages(term, sparse, reduce, gate=term, edge_weight=scores)
        radial = ox.ops.radial_attention(heads, heads, heads, others, x[:, :3], heads[0], 3.0)
        out = out + torch.autograd.grad(radial, x, heads, create_graph=True)[0]
        return out.detach(), *torch.autograd.grad(out, (x, weight), x.detach())

    return step, torch.randn(2000, 64, device=device)


def make_group_step(kind):
    """The kernels of torch_scatter, on a sorted index: its public functions wait for a check."""
    groups = ox.Complete(shuffled_batch([5, 1995]).cuda())._targets

    def step(x):
        out = fused("scatter", kind, 0.0, x := x.detach().requires_grad_(), groups)[0]
        return out.detach(), *torch.autograd.grad(out, x, out.detach())

    return step, torch.randn(2000, 64, device="cuda")


each_step = pytest.mark.parametrize(
    "make",
    [partial(make_step, reduce) for reduce in REDUCTIONS]
    + [partial(make_group_step, kind) for kind in ("max", "softmax")],
    ids=[*REDUCTIONS, "first max", "softmax"],
)


@each_step
def test_side_stream(make):
    step, x = make()
    expected = step(x)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel launched on any other stream would run during this sleep, and read zeros.
        torch.cuda._sleep(200_000_000)
        actual = step(late.copy_(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_step
def test_graph_capture(make):
    step, x = make()
    expected = step(x)
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = step(static)
    static.copy_(x)
    graph.replay()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_step
def test_no_synchronisation_once_the_graph_is_built(make):
    step, x = make()
    step(x)
    torch.cuda._sleep(2_000_000_000)
    step(x)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_another_stream_waits_for_a_graph_that_is_still_being_copied():
    edges, x = random_edges(2000, 2000, 30_000), torch.randint(9, (2000, 8)).float()
    pinned = ox.Adjacency(edges, 2000).pin_memory()
    expected, x = ox.ops.aggregate(x, pinned), x.cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        graph = pinned.to("cuda", non_blocking=True)
    torch.testing.assert_close(ox.ops.aggregate(x, graph).cpu(), expected, rtol=0, atol=0)


def assert_replays(run, x):
    """After the warm-up on a side stream that torch asks for."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        expected = run(x)
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run(static)
    static.copy_(x)
    for _ in range(2):
        graph.replay()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in FAST if " " not in name])
def test_a_fully_adjacent_layer_is_captured(name):
    model = ox.fully_adjacent(Holder(FAST[name]())).cuda()
    given = Problem(model.conv)
    inputs = given.edge_index, given.others
    assert_replays(lambda x: gpu_support.step(model, x, *inputs, batch=given.pairs), given.x)


@pytest.mark.parametrize("name", ["GCN", "GIN", "GAT", "GraphSAGE", "PNA"])
def test_a_model_with_both_changes_is_captured_and_compiled_into_cuda_graphs(name):
    model = ox.fully_adjacent(ox.accelerate(STOCK[name]())).cuda()
    x, edge_index, batch = rings([18] * 32)
    graph, pairs = ox.Adjacency(edge_index, len(x)), ox.Complete(batch)
    assert_replays(lambda x: gpu_support.step(model, x, graph, batch=pairs), x)
    torch.compiler.reset()
    compiled = torch.compile(model.eval(), mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):  # It warms up, records, and then replays.
            edges = edge_index[:, torch.randperm(edge_index.size(1))].roll(1, 0)
            edges[0] = edges[0].roll(1)
            expected = model(x, edges, batch=batch)
            torch.testing.assert_close(
                compiled(x, edges, batch=batch), expected, rtol=1e-3, atol=1e-3
            )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_card_that_is_not_the_current_one():
    x = torch.ones(300, 4, device="cuda:1")
    assert (ox.ops.aggregate(x, ox.Complete.from_sizes([300]).to(x.device)) == 300).all()
    assert torch.cuda.current_device() == 0
