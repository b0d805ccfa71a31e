"""Every op over all pairs from one set of nodes to another, against its explicit edges."""

from functools import partial

import pytest
import torch
from forces_support import CUTOFF, assert_near, derivatives, explicit_bias, seeded

import oversquash_ext as ox
from oversquash_ext.ops._aggregate_complete import count_ties
from oversquash_ext.ops._attend import attend_with_lse
from oversquash_ext.ops._gated_sum import gated_sum
from oversquash_ext.ops._second_order import blocks
from oversquash_ext.reference._dropout import keeps

from attention_support import (
    assert_attention_matches,
    attention,
    attention_by_loop,
    make_inputs,
)
from support import (
    REDUCTIONS,
    aggregate_by_loop,
    assert_equal,
    assert_matches_float64,
    edges_between,
    shuffled_batch,
    with_gradients,
)

# The sources and the targets of each graph. The CPU's blocks have 256 nodes.
UNEVEN = [5, 0, 530, 0, 33, 7, 2], [270, 3, 2, 0, 40, 0]
SMALL = [3, 0, 9, 2, 1], [6, 2, 1, 0]
METHODS = [("gat", "sort"), ("gat", "tiles"), ("gatv2", "tiles"), ("dot", "tiles")]


def problem(sizes, device):
    batches = [shuffled_batch(own) for own in sizes]
    return ox.Complete.between(*(x.to(device) for x in batches)), edges_between(*batches)


def radial(graph, query, key, value, source_pos, target_pos, spline):
    pos = source_pos, target_pos
    return ox.ops.radial_attention(query, key, value, graph, pos, spline, CUTOFF)


def plainly_radial(edges, query, key, value, source_pos, target_pos, spline):
    bias = explicit_bias(torch.cat([source_pos, target_pos]), spline)[:, len(key) :]
    return attention_by_loop("dot", query, key, value, edges, bias=bias[:, edges[1], edges[0]].T)


def radial_inputs(graph):
    sizes = graph.num_sources, graph.num_targets
    others = [torch.randn(shape).double() for shape in [(sizes[0], 2), (sizes[1], 2), (2, 3)]]
    return *make_inputs("dot", *sizes, 2, 5), *others


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_aggregate(backend, reduce):
    graph, edges = problem(SMALL, backend)
    x = torch.randint(3, (graph.num_sources, 2, 3)).float()  # With ties.
    ours = partial(ox.ops.aggregate, graph=graph, reduce=reduce)
    plain = partial(aggregate_by_loop, edge_index=edges, num_targets=9, reduce=reduce)
    assert_matches_float64(ours, plain, [x], backend)


def test_ties_are_counted_for_each_target(device):
    batches = torch.tensor([[1, 1, 1, 0], [1, 0, 2, 1]], device=device)
    x = torch.tensor([[2.0], [1], [2], [5]], device=device)
    assert_equal(count_ties(x, "max", ox.Complete.between(*batches)), [[2], [1], [1], [2]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("score", "method"), METHODS)
def test_attention(backend, gat_method, score, method, dtype):
    gat_method(method)
    graph, edges = problem(UNEVEN if dtype == torch.float32 else SMALL, backend)
    inputs = make_inputs(score, graph.num_sources, graph.num_targets, 2, 12, dtype)
    ours = partial(attention, score, graph=graph)
    plain = partial(attention_by_loop, score, edge_index=edges)
    assert_attention_matches(ours, plain, inputs, backend)


@pytest.mark.parametrize("sizes", [(600, 300), (300, 600)])
def test_both_ends_may_have_several_blocks(device, sizes):
    graph = ox.Complete.between(*(torch.zeros(n, dtype=torch.int64, device=device) for n in sizes))

    def plain(*heads):
        query, key, value = (x[:, 0] for x in heads)
        return ((query @ key.T * 8**-0.5).softmax(1) @ value).unsqueeze(1)

    inputs = make_inputs("dot", *sizes, 1, 8)
    assert_attention_matches(partial(attention, "dot", graph=graph), plain, inputs, device)


def test_dropout_draws_for_each_pair(backend):
    graph, edges = problem(SMALL, backend)
    seed = seeded(torch.randint)(-(2**31), 2**31, (2,), dtype=torch.int32, device=backend).cpu()
    keep = keeps(seed, edges[1], edges[0], 2, 0.5) * 2
    ours = seeded(partial(attention, "dot", graph=graph, dropout=0.5))
    plain = partial(attention_by_loop, "dot", edge_index=edges, keep=keep)
    assert_attention_matches(ours, plain, make_inputs("dot", 15, 9, 2, 8), backend)


@pytest.mark.parametrize("method", ["sort", "tiles"])
def test_the_lse_is_that_of_the_explicit_edges(backend, gat_method, method):
    gat_method(method)
    graph, edges = problem(SMALL, backend)
    inputs = [x.to(backend) for x in make_inputs("gat", 15, 9, 2, 8)[::-1]]

    def both(over, *heads):
        out, lse = attend_with_lse("gat", *heads, over, slope=0.2)
        return torch.cat([out, lse.exp().unsqueeze(2)], 2)

    actual, upstream = with_gradients(partial(both, graph), inputs)
    listed = ox.Adjacency(edges.to(backend), (15, 9))
    torch.testing.assert_close(actual, with_gradients(partial(both, listed), inputs, upstream)[0])


def test_radial_attention(backend):
    graph, edges = problem(([5, 0, 260, 3], [260, 3, 2]), backend)
    ours, plain = partial(radial, graph), partial(plainly_radial, edges)
    assert_attention_matches(ours, plain, radial_inputs(graph), backend)


def test_film_sum_and_gated_sum(backend):
    graph, (source, target) = problem(UNEVEN, backend)
    inputs = [torch.randn(rows, 5) for rows in [graph.num_sources] * 2 + [graph.num_targets] * 2]

    def ours(x, far, gate, shift):
        return ox.ops.film_sum(x, gate, shift, graph, "tanh") + gated_sum(gate, far, x, graph)

    def plain(x, far, gate, shift):
        film = (gate[target] * x[source] + shift[target]).tanh()
        gated = (gate[target] + far[source]).sigmoid() * x[source]
        return torch.zeros_like(shift).index_add(0, target, film + gated)

    assert_matches_float64(ours, plain, inputs, backend)


@pytest.mark.parametrize("sizes", [([], [2, 1]), ([2, 1], []), ([], []), ([2], [0, 3])])
def test_without_any_pair_all_results_and_derivatives_are_zero(backend, gat_method, sizes):
    graph, _ = problem([[*own, 0] for own in sizes], backend)
    counts = graph.num_sources, graph.num_targets
    rows = [torch.randn(count, 4) for count in counts]
    cases = [
        ("tiles", partial(radial, graph), radial_inputs(graph)),
        ("tiles", lambda x, y: ox.ops.film_sum(x, y, y, graph, "tanh"), rows),
        ("tiles", lambda x, y: gated_sum(y, x, x, graph), rows),
        ("tiles", lambda x: ox.ops.aggregate(x, graph, "max"), rows[:1]),
        *(
            (method, partial(attention, score, graph=graph), make_inputs(score, *counts, 2, 8))
            for score, method in METHODS
        ),
    ]
    for method, op, inputs in cases:
        gat_method(method)
        out, *others = derivatives(op, [x.to(backend) for x in inputs], 2)
        assert len(out) == counts[1]
        assert not any(x.any() for x in (out, *others))


@pytest.mark.parametrize(("score", "method"), METHODS)
def test_a_nan_in_a_graph_without_pairs_reaches_nothing(backend, gat_method, score, method):
    gat_method(method)
    graph = ox.Complete.between(*torch.tensor([[0, 2, 2], [1, 2, 2]], device=backend))
    inputs = [x.to(backend) for x in make_inputs(score, 3, 3, 2, 8)]
    for x in inputs[: 2 if score == "gatv2" else 3]:
        x[0] = torch.nan
    out, *grads = with_gradients(partial(attention, score, graph=graph), inputs)[0]
    assert not out[0].any()
    assert all(x[1:].isfinite().all() for x in (out, *grads))


@pytest.mark.parametrize("reads_sizes", [True, False])
@pytest.mark.parametrize("score", ["gatv2", "radial"])
def test_second_derivatives(device, monkeypatch, score, reads_sizes):
    monkeypatch.setattr(blocks, "reads_sizes", lambda ends: reads_sizes)
    graph, edges = problem(SMALL, device)
    if score == "radial":
        ours, plain = partial(radial, graph), partial(plainly_radial, edges)
        inputs = radial_inputs(graph)
    else:
        ours = partial(attention, score, graph=graph)
        plain = partial(attention_by_loop, score, edge_index=edges)
        inputs = make_inputs(score, 15, 9, 2, 5)
    actual = derivatives(ours, [x.to(device) for x in inputs], 2)
    assert_near(actual, derivatives(plain, inputs, 2), 1e-11)


def test_compiled_code_builds_the_graph_for_any_sizes(device, compile_whole):
    def cross(query, key, source_batch, target_batch):
        graph = ox.Complete.between(source_batch, target_batch)
        attended = ox.ops.gat_attention(key, key[..., 0], query[..., 0], graph)
        return attended + ox.ops.aggregate(key, graph, "mean")

    compiled = compile_whole(cross)
    for sizes in (SMALL, ([4, 2], [0, 1, 3])):
        batches = [shuffled_batch(own).to(device) for own in sizes]
        inputs = [torch.randn(len(batch), 2, 8, device=device) for batch in batches[::-1]]
        expected, upstream = with_gradients(lambda *x, b=batches: cross(*x, *b), inputs)
        actual, _ = with_gradients(lambda *x, b=batches: compiled(*x, *b), inputs, upstream)
        torch.testing.assert_close(actual, expected)


def test_inputs_of_the_wrong_end_are_named():
    graph, _ = problem(SMALL, "cpu")
    query, key, value, source_pos, target_pos, spline = radial_inputs(graph)
    with pytest.raises(ValueError, match="9 rows, but the graph has 15 source nodes"):
        ox.ops.aggregate(query, graph)
    with pytest.raises(ValueError, match=r"query must have shape \[9, 2, 5\]"):
        ox.ops.dot_attention(key, key, value, graph)
    with pytest.raises(ValueError, match=r"source_pos must have shape \[15, 2\]"):
        radial(graph, query, key, value, target_pos, source_pos, spline)
    with pytest.raises(TypeError, match=r"must be \(source_pos, target_pos\)"):
        ox.ops.radial_attention(query, key, value, graph, source_pos, spline, CUTOFF)
