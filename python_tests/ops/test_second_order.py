"""Second and third derivatives of attention over all pairs."""

import random
from functools import partial

import pytest
import torch
from forces_support import assert_near, dense_attention, dense_scores, derivatives, seeded
from torch.utils.checkpoint import checkpoint

import oversquash_ext as ox
from oversquash_ext._common.measure import peak_bytes
from oversquash_ext.ops._attend import attend, attend_with_lse
from oversquash_ext.ops._second_order import blocks

from attention_support import SCORES
from gpu_support import needs_stand_in
from support import shuffled_batch

each_score = pytest.mark.parametrize("score", SCORES)


def make_inputs(score, nodes, heads=2, width=3):
    rows = (nodes, heads, width)
    ends = [rows[:2] if score == "gat" else rows] * 2
    shapes = [*ends, rows, *[rows[1:]] * (score == "gatv2")]
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def ours(score, graph, query, key, value, weight=None, *, op=attend, slope=0.2, dropout=0.0):
    options = {"weight": weight, "scale": 0.7 if score == "dot" else 1, "dropout": dropout}
    return op(score, query, key, value, graph, slope=slope, **options)


def dense(score, batch, self_pairs, query, key, value, *weight, dropout=0.0):
    scores = dense_scores(score, query, key, *weight)
    return dense_attention(scores, value, batch, self_pairs, dropout)


def small_blocks(monkeypatch, values):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", {"cpu": values, "cuda": values})


@each_score
@pytest.mark.parametrize(
    ("self_pairs", "dropout", "reads_sizes"),
    [(True, 0.0, True), (False, 0.3, True), (True, 0.3, False), (False, 0.0, False)],
)
def test_three_orders_match_dense_torch_for_the_output_and_the_lse(
    device, monkeypatch, score, self_pairs, dropout, reads_sizes
):
    small_blocks(monkeypatch, 500)
    monkeypatch.setattr(blocks, "reads_sizes", lambda graph: reads_sizes)
    batch = shuffled_batch([4, 0, 27, 1, 5])
    graph, inputs = ox.Complete(batch, self_pairs=self_pairs).to(device), make_inputs(score, 37)
    dropout *= device.type == "cpu"  # A GPU draws another seed.

    def joined(function):
        def run(*leaves):
            out, lse = seeded(function)(*leaves, dropout=dropout)
            return out + lse.nan_to_num(neginf=0).unsqueeze(2)

        return run

    found = derivatives(
        joined(partial(ours, score, graph, op=attend_with_lse)), [x.to(device) for x in inputs], 3
    )
    assert_near(
        found, derivatives(joined(partial(dense, score, batch, self_pairs)), inputs, 3), 1e-11
    )


@each_score
def test_forward_mode_passes_through_the_gradient_of_the_lse(device, score):
    batch, inputs = shuffled_batch([3, 4]), tuple(make_inputs(score, 7))

    def hessian_times_inputs(function, inputs):
        def loss(inputs):
            return sum(x.sin().sum() for x in function(*inputs))

        return [x.cpu() for x in torch.func.jvp(torch.func.grad(loss), (inputs,), (inputs,))[1]]

    function = partial(ours, score, ox.Complete(batch).to(device), op=attend_with_lse)
    found = hessian_times_inputs(function, tuple(x.to(device) for x in inputs))
    assert_near(found, hessian_times_inputs(partial(dense, score, batch, True), inputs), 1e-12)


@pytest.mark.parametrize("reads_sizes", [True, False])
def test_blocks_cover_each_pair_once(monkeypatch, reads_sizes):
    monkeypatch.setattr(blocks, "reads_sizes", lambda graph: reads_sizes)
    draw = random.Random(0)
    for _ in range(60):
        small_blocks(monkeypatch, draw.choice([1, 60, 900, 10**6]))
        sizes = [int(draw.random() ** 3 * 30) for _ in range(draw.randint(1, 12))]
        batch, self_pairs = shuffled_batch(sizes), draw.random() < 0.5
        batch = batch if draw.random() < 0.5 else batch.sort().values
        graph, sources = ox.Complete(batch, len(sizes)), batch
        if self_pairs and draw.random() < 0.7:
            sources = shuffled_batch([int(draw.random() ** 3 * 90) for _ in sizes]).sort().values
            graph = ox.Complete.between(sources, batch)
        visits, ends = torch.zeros(len(batch), len(sources)), graph._ends
        for block in blocks.plan(ends, graph._extents, 2, 3):
            spans = blocks.spans_by_size(ends, graph._extents)
            target, source, absent = blocks.nodes_of(block, spans, ends, self_pairs)
            pairs = torch.broadcast_tensors(target[:, None, :, None], source[:, None, None])
            visits.index_put_(pairs, torch.ones(()) if absent is None else (~absent).float(), True)
        expected = (batch[:, None] == sources).float()
        expected = expected if self_pairs else expected.fill_diagonal_(0)
        assert torch.equal(visits, expected), sizes


@each_score
def test_memory_is_linear_in_the_nodes(device, monkeypatch, score):
    small_blocks(monkeypatch, 2**17)
    graph = ox.Complete(shuffled_batch([1400, *[4] * 50]), self_pairs=False).to(device)
    inputs = [x.to(device, torch.float32) for x in make_inputs(score, 1600, 1, 8)]
    peak = peak_bytes(lambda: derivatives(partial(ours, score, graph), inputs, 2), device)
    assert peak < 1400**2 * 4  # One value for each pair.


@each_score
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_autocast_and_checkpointing_change_nothing(device, score, dtype, share):
    batch = shuffled_batch([9, 12])
    inputs = [x.to(dtype) for x in make_inputs(score, 21)]
    function = partial(ours, score, ox.Complete(batch).to(device))
    with torch.autocast(device.type, torch.bfloat16):
        found = derivatives(
            partial(checkpoint, function, use_reentrant=False), [x.to(device) for x in inputs], 2
        )
    exact = derivatives(
        lambda *x: dense(score, batch, True, *x)[0], [x.double() for x in inputs], 2
    )
    assert {x.dtype for x in found} == {dtype}
    assert_near(found, exact, share)


@each_score
def test_nan_stays_in_its_graph_and_no_nodes_give_no_rows(device, score):
    batch, inputs = shuffled_batch([5, 4, 0, 6]), make_inputs(score, 15)
    for x in inputs[:3]:
        x[batch == 0] = torch.nan
    inputs = [x.to(device) for x in inputs]
    graph = ox.Complete(batch).to(device)
    found = derivatives(lambda *rows: ours(score, graph, *rows, *inputs[3:]), inputs[:3], 2)
    assert all(x[batch > 0].isfinite().all() for x in found)
    nobody = partial(ours, score, ox.Complete(batch[:0], 2).to(device))
    found = derivatives(nobody, [x[:0] for x in inputs[:3]] + inputs[3:], 3)
    assert not any(x.any() for x in found)


@needs_stand_in
@each_score
def test_the_host_never_waits_for_a_gpu(score):
    import stand_in

    graph = ox.Complete(shuffled_batch([5, 0, 19, 2])).cuda()
    leaves = [x.cuda().requires_grad_() for x in make_inputs(score, 26)]
    with stand_in.logged() as log:
        out = ours(score, graph, *leaves, dropout=0.3)
        grads = torch.autograd.grad(out, leaves, out, create_graph=True)
        torch.autograd.grad(grads, leaves, grads)
    assert "bmm" in log.launch
    assert log.wait == []


@pytest.mark.parametrize("slope", [0.2, 0.0, -1.0])
def test_minus_infinity_masks_a_source_of_gat(device, slope):
    inputs = [x.to(device) for x in make_inputs("gat", 5)]
    inputs[1][[0, 3, 4]] = -torch.inf
    graph = ox.Complete.from_sizes([3, 2]).to(device)
    edges = ox.Adjacency(torch.tensor([[1, 2] * 3, [0, 0, 1, 1, 2, 2]]), 5).to(device)
    found, exact = (
        derivatives(partial(ours, "gat", over, slope=slope), inputs, 2) for over in (graph, edges)
    )
    assert_near(found, exact, 1e-12)


def test_film_sum_lists_its_pairs_and_refuses_too_many():
    x = torch.randn(4200, 8, requires_grad=True)
    out = ox.ops.film_sum(x, x, x, ox.Complete.from_sizes([4200]))
    (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(ValueError, match=r"17,640,000 pairs .* exceed the limit"):
        grad.sum().backward()
