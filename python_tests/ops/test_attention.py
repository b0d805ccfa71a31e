"""The attention kernels against a float64 softmax over explicit edges."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oversquash_ext as ox

from attention_support import (
    SCORES,
    assert_attention_matches,
    attention,
    attention_by_loop,
    make_inputs,
)
from support import FLOAT_TYPES, SIMULATED, complete_edges, random_edges, shuffled_batch


def check_edges(score, edge_index, size, inputs, device, option=None):
    graph = ox.Adjacency(edge_index.to(device), size)
    options = [] if option is None else [option]

    def ours(a, b, c, bias=None):
        return attention(score, a, b, c, graph, *options, edge_bias=bias)

    def exact(a, b, c, bias=0):
        return attention_by_loop(score, a, b, c, edge_index, option, bias)

    assert_attention_matches(ours, exact, inputs, device)


def check_pairs(score, batch, inputs, device, self_pairs=True, option=None):
    graph = ox.Complete(batch.to(device), self_pairs=self_pairs)
    options = [] if option is None else [option]
    exact = partial(
        attention_by_loop, score, edge_index=complete_edges(batch, self_pairs), option=option
    )
    assert_attention_matches(
        lambda *given: attention(score, *given, graph, *options), exact, inputs, device
    )


@given(
    score=st.sampled_from(SCORES),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    edges=st.integers(0, 70),
    heads=st.integers(1, 5),
    width=st.integers(1, 40),
    dtype=st.sampled_from(FLOAT_TYPES),
    biased=st.booleans(),
    option=st.sampled_from([None, 0.0, 1.0, -0.5, 1.5]),
)
def test_over_random_edges(backend, score, size, edges, heads, width, dtype, biased, option):
    torch.manual_seed(edges)
    inputs = make_inputs(score, *size, heads, width, dtype)
    inputs += [torch.randn(edges, heads).to(dtype)] * biased
    check_edges(score, random_edges(*size, edges), size, inputs, backend, option)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("flipped", [False, True])
def test_hubs_on_both_sides_of_a_split(backend, score, flipped):
    hubs = torch.repeat_interleave(torch.tensor([255, 0, 256, 257, 3, 512, 800]))
    edge_index = torch.stack([torch.randint(40, hubs.shape), hubs])[:, torch.randperm(len(hubs))]
    edge_index, size = (edge_index.flip(0), (7, 40)) if flipped else (edge_index, (40, 7))
    inputs = [*make_inputs(score, *size, 2, 16), 3 * torch.randn(len(hubs), 2).double()]
    check_edges(score, edge_index, size, inputs, backend)


@given(
    score=st.sampled_from(SCORES),
    sizes=st.lists(st.integers(0, 20), max_size=4),
    heads=st.integers(1, 3),
    width=st.integers(1, 40),
    dtype=st.sampled_from(FLOAT_TYPES),
    self_pairs=st.booleans(),
    option=st.sampled_from([None, 0.0, -0.5, 1.5]),
)
def test_over_all_pairs_of_small_graphs(
    backend, score, sizes, heads, width, dtype, self_pairs, option
):
    torch.manual_seed(width)
    batch = shuffled_batch([1, *sizes])
    inputs = make_inputs(score, len(batch), len(batch), heads, width, dtype)
    check_pairs(score, batch, inputs, backend, self_pairs, option)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_graphs_on_both_sides_of_a_tile_and_a_block(backend, gat_method, score, self_pairs):
    gat_method("tiles")
    batch = shuffled_batch([33, 1, 64, 65, 257] + ([] if SIMULATED else [520]))
    inputs = make_inputs(score, len(batch), len(batch), 1, 8, torch.float32)
    check_pairs(score, batch, inputs, backend, self_pairs)


@pytest.mark.parametrize("width", [1, 48, 100, 256, 264, 600])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_head_widths(backend, gat_method, width, dtype):
    batch, edge_index = shuffled_batch([9, 2]), random_edges(11, 11, 20)
    for score in SCORES:
        inputs = make_inputs(score, 11, 11, 2, width, dtype)
        check_edges(score, edge_index, (11, 11), inputs, backend)
        for method in ("tiles", "sort") if score == "gat" else ("tiles",):
            gat_method(method)
            check_pairs(score, batch, inputs, backend)


@settings(max_examples=25)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 7, 16, 17, 40, 64, 65, 81, 130]), max_size=4),
    heads=st.integers(1, 3),
    width=st.sampled_from([1, 8, 16, 24, 72]),
    dtype=st.sampled_from(FLOAT_TYPES),
    slope=st.sampled_from([0.0, 0.2, 1.0]),
    tied=st.booleans(),
)
def test_gat_by_sorting(backend, gat_method, sizes, heads, width, dtype, slope, tied):
    gat_method("sort")
    torch.manual_seed(width)
    batch = shuffled_batch([*sizes, 3])
    value, *scores = make_inputs("gat", len(batch), len(batch), heads, width, dtype)
    # Rounding makes many pairs' scores exactly zero, from zeros of both signs too.
    scores = [part.round() if tied else part for part in scores]
    check_pairs("gat", batch, [value, *scores], backend, option=slope)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gat_by_sorting_a_graph_of_many_chunks(backend, dtype):
    batch = shuffled_batch([5, 1100])
    check_pairs("gat", batch, make_inputs("gat", 1105, 1105, 1, 8, dtype), backend)


@pytest.mark.parametrize(
    ("sizes", "keywords", "self_pairs", "kernel"),
    [
        ([1000], {}, True, "attend_sorted"),
        ([2000] + [1] * 3000, {}, True, "attend_sorted"),
        ([8] * 100, {}, True, "attend_pairs"),
        ([1000], {}, False, "attend_pairs"),
        ([1000], {"dropout": 0.1}, True, "attend_pairs"),
        ([1000], {"negative_slope": 1.1}, True, "attend_pairs"),
        ([1000], {"negative_slope": -0.1}, True, "attend_pairs"),
    ],
)
def test_gat_sorts_only_where_that_is_exact_and_faster(
    device, monkeypatch, sizes, keywords, self_pairs, kernel
):
    calls = []
    for name in ("attend_sorted", "attend_pairs"):
        monkeypatch.setattr(ox._native.binary, name, lambda *_, name=name: calls.append(name))
    graph = ox.Complete.from_sizes(sizes, self_pairs=self_pairs).to(device)
    inputs = [part.to(device) for part in make_inputs("gat", sum(sizes), sum(sizes), 1, 8)]
    attention("gat", *inputs, graph, **keywords)
    assert calls == [kernel]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    "scramble",
    [
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: torch.stack([x, x], 1)[:, 1],
        lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
        lambda x: x[:1].expand_as(x),
    ],
    ids=["transposed", "strided", "misaligned", "expanded"],
)
def test_any_layout_of_inputs_and_gradient(backend, score, scramble):
    edge_index = random_edges(6, 6, 15)
    inputs = [
        *make_inputs(score, 6, 6, 2, 8),
        torch.randn(15, 2).double(),
        torch.randn(6, 2, 8).double(),
    ]
    inputs = [scramble(part.to(backend)) for part in inputs]
    graph = ox.Adjacency(edge_index.to(backend), 6)
    results = []
    for *leaves, upstream in (
        inputs,
        [part.clone(memory_format=torch.contiguous_format) for part in inputs],
    ):
        leaves = [part.detach().requires_grad_() for part in leaves]
        out = attention(score, *leaves[:3], graph, edge_bias=leaves[3])
        results.append([out, *torch.autograd.grad(out, leaves, upstream)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


FULL, ROWS, SCORED = ox.Complete.from_sizes([3]), torch.ones(3, 2, 4), torch.ones(3, 2)
EDGES = ox.Adjacency(torch.zeros(2, 5, dtype=torch.int64), (3, 2))


@pytest.mark.parametrize(
    ("score", "arguments", "keywords", "error", "message"),
    [
        ("gat", (SCORED, SCORED, SCORED, FULL), {}, ValueError, r"\[nodes, heads, channels\]"),
        ("gat", (ROWS[:, :0], SCORED, SCORED, FULL), {}, ValueError, "at least one head"),
        ("gat", (ROWS[:2], SCORED, SCORED, FULL), {}, ValueError, "value has 2 rows"),
        ("gat", (ROWS, ROWS, SCORED, FULL), {}, ValueError, r"src_score must have shape \[3, 2\]"),
        (
            "gat",
            (ROWS, SCORED, SCORED, EDGES),
            {},
            ValueError,
            r"dst_score must have shape \[2, 2\]",
        ),
        ("gat", (ROWS, SCORED.long(), SCORED, FULL), {}, TypeError, "src_score must be float"),
        ("gat", (ROWS, SCORED, SCORED, FULL, torch.nan), {}, ValueError, "slope must be finite"),
        (
            "gat",
            (ROWS, SCORED, SCORED, torch.zeros(2, 5)),
            {},
            TypeError,
            "Adjacency or a Complete",
        ),
        ("gatv2", (ROWS, ROWS, ROWS[:1], FULL), {}, ValueError, r"att must have shape \[2, 4\]"),
        ("dot", (ROWS, ROWS.to("meta"), ROWS, FULL), {}, ValueError, "key is on meta"),
        ("dot", (ROWS, ROWS, ROWS, FULL, torch.ones(1)), {}, TypeError, "scale must be a number"),
        ("dot", (ROWS, ROWS, ROWS, FULL), {"dropout": 1.5}, ValueError, "between 0 and 1"),
        ("dot", (ROWS, ROWS, ROWS, FULL), {"edge_bias": SCORED}, ValueError, "lists no edges"),
        (
            "dot",
            (ROWS[:2], ROWS, ROWS, EDGES),
            {"edge_bias": SCORED},
            ValueError,
            r"shape \[5, 2\]",
        ),
    ],
)
def test_bad_input_is_named(score, arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        attention(score, *arguments, **keywords)
