"""Attention at extreme scores, sizes and thread counts."""

import pytest
import torch
from torch.nn.functional import leaky_relu

import oversquash_ext as ox
from oversquash_ext._common.measure import peak_bytes
from oversquash_ext.ops import dot_attention, gat_attention

from attention_support import SCORES, attention, attention_by_loop, make_inputs
from support import assert_equal, complete_edges, random_edges, shuffled_batch, with_gradients

INF = torch.inf


@pytest.fixture(params=["edges", "tiles", "sort"])
def all_pairs(request, gat_method):
    """Makes the graph of all pairs of a batch, for each of the kernels in turn."""
    if request.param == "edges":
        return lambda batch: ox.Adjacency(complete_edges(batch), len(batch))
    gat_method(request.param)
    return ox.Complete


@pytest.mark.parametrize(
    ("scores", "weights"),
    [
        ([1e4, 1e4, -1e4], [0.5, 0.5, 0]),
        ([-1e4, -1e4], [0.5, 0.5]),
        ([-INF, -INF], [0, 0]),
        ([-INF, -1e4, -INF], [0, 1, 0]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_huge_and_masked_scores(backend, all_pairs, scores, weights, dtype):
    count = len(scores)
    graph = all_pairs(torch.zeros(count, dtype=torch.int64, device=backend))
    value = torch.eye(count, dtype=dtype, device=backend).unsqueeze(1)
    source = torch.tensor(scores, dtype=dtype, device=backend).unsqueeze(1)
    (out, *grads), _ = with_gradients(
        lambda *given: gat_attention(*given, graph), [value, source, torch.zeros_like(source)]
    )
    assert_equal(out[:, 0], [weights] * count)
    assert all(grad.isfinite().all() for grad in grads)
    query = torch.ones_like(value)
    key = torch.nn.functional.pad(source, (0, count - 1)).unsqueeze(1)
    assert_equal(dot_attention(query, key, value, graph, 1.0)[:, 0], [weights] * count)


@pytest.mark.parametrize("slope", [0.0, 0.2, 1.0])
def test_minus_infinity_masks_a_source_or_a_target_at_any_slope(backend, all_pairs, slope):
    graph = all_pairs(torch.zeros(3, dtype=torch.int64, device=backend))
    inputs = [[[[1.0]], [[2]], [[6]]], [[-INF], [-1], [-1]], [[0.0], [-INF], [5]]]
    inputs = [torch.tensor(part, device=backend) for part in inputs]
    (out, *grads), _ = with_gradients(lambda *given: gat_attention(*given, graph, slope), inputs)
    torch.testing.assert_close(out.flatten().tolist(), [4.0, 0.0, 4.0], rtol=1e-6, atol=0)
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("score", SCORES)
def test_a_bias_of_minus_infinity_removes_an_edge_even_a_whole_split(backend, score):
    edge_index = random_edges(9, 1, 700).to(backend)
    bias = torch.zeros(700, 2, device=backend).index_fill(
        0, torch.arange(600, device=backend), -INF
    )
    inputs = [part.to(backend) for part in make_inputs(score, 9, 1, 2, 8)]
    whole, rest = ox.Adjacency(edge_index, (9, 1)), ox.Adjacency(edge_index[:, 600:], (9, 1))
    expected, upstream = with_gradients(lambda *given: attention(score, *given, rest), inputs)
    masked, _ = with_gradients(
        lambda *given: attention(score, *given, whole, edge_bias=bias), inputs, upstream
    )
    torch.testing.assert_close(masked, expected)
    assert_equal(attention(score, *inputs, whole, edge_bias=bias - INF), torch.zeros(1, 2, 8))


def test_without_self_pairs_a_dominant_node_still_sees_the_others(backend):
    graph = ox.Complete.from_sizes([3], self_pairs=False).to(backend)
    value, source = torch.tensor([[1.0, 2, 3], [110, 1, 2]], device=backend).unsqueeze(2)
    out = gat_attention(value.unsqueeze(2), source, torch.zeros_like(source), graph)
    assert out.flatten().tolist() == pytest.approx([2.7311, 1, 1], abs=1e-4)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("poisoned", [0, 1])
def test_nan_stays_in_its_graph(backend, all_pairs, score, poisoned):
    batch = shuffled_batch([5, 70, 3]).to(backend)
    graph, inside = all_pairs(batch), batch == 1
    inputs = [part.to(backend) for part in make_inputs(score, 78, 78, 1, 8, torch.float32)]
    clean, upstream = with_gradients(lambda *given: attention(score, *given, graph), inputs)
    inputs[poisoned][inside.nonzero()[7]] = torch.nan
    dirty, _ = with_gradients(lambda *given: attention(score, *given, graph), inputs, upstream)
    assert dirty[0][inside].isnan().any()
    for actual, expected in list(zip(dirty, clean, strict=True))[:3]:
        assert_equal(actual[~inside], expected[~inside])


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("size", [(0, 0), (0, 3), (3, 0), (3, 2), None])
def test_no_nodes_or_no_edges(backend, score, size):
    none = torch.zeros(2, 0, dtype=torch.int64, device=backend)
    graph = ox.Complete(none[0]) if size is None else ox.Adjacency(none, size)
    sources, targets = size or (0, 0)
    inputs = [part.to(backend) for part in make_inputs(score, sources, targets, 2, 8)]
    results, _ = with_gradients(lambda *given: attention(score, *given, graph), inputs)
    assert results[0].shape == (targets, 2, 8)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("score", SCORES)
def test_bits_do_not_depend_on_the_threads(device, set_threads, score):
    batch = shuffled_batch([700, 1, 299, *[20] * 50]).to(device)
    edge_index = (torch.rand(2, 20_000) ** 4 * 2000).long().to(device)
    inputs = [part.to(device) for part in make_inputs(score, 2000, 2000, 2, 16, torch.float32)]
    for graph in (
        ox.Adjacency(edge_index, 2000),
        ox.Complete(batch),
        ox.Complete(batch, self_pairs=False),
    ):
        runs = []
        for threads in (1, 2, 5):
            set_threads(threads)
            torch.manual_seed(0)
            runs.append(
                with_gradients(lambda *given, graph=graph: attention(score, *given, graph), inputs)[
                    0
                ]
            )
        torch.testing.assert_close(runs[1:], [runs[0]] * 2, rtol=0, atol=0)


def errors(results, exact):
    return [(got.cpu() - wanted).norm().item() for got, wanted in zip(results, exact, strict=True)]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("offset", [0, 1e4, -1e4])
def test_error_is_near_plain_float32s(device, all_pairs, score, offset):
    batch = torch.zeros(300, dtype=torch.int64)
    inputs = make_inputs(score, 300, 300, 2, 16, torch.float32)
    if score == "gat":
        inputs[1] += offset
    elif score == "gatv2":
        inputs[1][..., 0], inputs[2][:, 0] = offset, 1
    else:
        inputs[0][..., 0], inputs[1][..., 0] = offset / 25, 100

    def plain(*given):
        return attention_by_loop(score, *given, complete_edges(batch))

    theirs, upstream = with_gradients(plain, inputs)
    exact, _ = with_gradients(plain, [part.double() for part in inputs], upstream)
    graph = all_pairs(batch.to(device))
    ours, _ = with_gradients(
        lambda *given: attention(score, *given, graph),
        [part.to(device) for part in inputs],
        upstream,
    )
    for own, peer in zip(errors(ours, exact), errors(theirs, exact), strict=True):
        assert own <= 5 * peer


def test_error_at_a_million_nodes_is_near_plain_float32s(device):
    nodes, sample = 1_000_000, torch.arange(8) * 99_991
    inputs = make_inputs("gat", nodes, nodes, 1, 8, torch.float32)
    inputs[0] += 1  # With a mean of zero, running sums would stay small.

    def plain(value, source, target):
        return leaky_relu(target[sample] + source.T, 0.2).softmax(1) @ value[:, 0]

    graph = ox.Complete.from_sizes([nodes]).to(device)
    theirs, upstream = with_gradients(plain, inputs)
    exact, _ = with_gradients(plain, [part.double() for part in inputs], upstream)
    ours, _ = with_gradients(
        lambda *given: gat_attention(*given, graph)[sample, 0],
        [part.to(device) for part in inputs],
        upstream,
    )
    for own, peer in zip(errors(ours, exact), errors(theirs, exact), strict=True):
        assert own <= 5 * peer


@pytest.mark.parametrize(("score", "largest"), [("gat", 100_000), ("gatv2", 4000), ("dot", 4000)])
def test_memory_is_linear_in_the_nodes_of_a_ragged_batch(device, score, largest):
    graph = ox.Complete.from_sizes([largest] + [1] * 63).to(device)
    inputs = [
        part.to(device)
        for part in make_inputs(score, largest + 63, largest + 63, 1, 16, torch.float32)
    ]
    peak = peak_bytes(
        lambda: with_gradients(lambda *given: attention(score, *given, graph), inputs), device
    )
    assert peak < 20 * inputs[0].nbytes


@pytest.mark.parametrize("score", SCORES)
def test_edges_keep_nothing_per_edge_but_score_gradients(device, score):
    graph = ox.Adjacency(random_edges(500, 500, 100_000).to(device), 500)
    inputs = [part.to(device) for part in make_inputs(score, 500, 500, 2, 8, torch.float32)]
    inputs = [part.requires_grad_() for part in inputs]

    def forward(*given):
        return attention(score, *given, graph, dropout=0.1)

    assert peak_bytes(lambda: forward(*inputs), device) < graph.num_edges * 2  # below a bool mask
    score_gradients = graph.num_edges * 2 * 4
    peak = peak_bytes(lambda: with_gradients(forward, inputs), device)
    assert peak < score_gradients + graph.num_edges * 2
