"""Dot and GATv2 attention whose edges each add a vector."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext.ops._attend import attend_with_lse

from attention_support import (
    assert_attention_matches,
    attention,
    attention_with_vectors,
    make_inputs,
)
from support import (
    assert_same_with_gradients,
    fewer_examples,
    random_edges,
    with_gradients,
)

KINDS = ["given", "mapped", "table"]
each_score = pytest.mark.parametrize("score", ["dot", "gatv2"])
each_kind = pytest.mark.parametrize("kind", KINDS)


def problem(score, kind, edges, size, heads, width, columns=3, dtype=torch.float64):
    """Returns our function and the plain one, and the floats that both take."""
    count, rows = edges.size(1), []
    floats = make_inputs(score, *size, heads, width, dtype)
    if kind == "given":
        own = [torch.randn(count, heads, width)]
    elif kind == "mapped":
        own = [torch.randn(count, columns), torch.randn(columns, heads * width) / columns**0.5]
    else:
        own, rows = [torch.randn(columns, heads * width) / 2], [torch.randint(columns, (count, 2))]

    def ours(a, b, c, *own):
        tensors = (part.to(a.device) for part in (*rows, *own))
        keywords = dict(zip(("edge_attr", "edge_map"), tensors, strict=False))
        return attention(score, a, b, c, ox.Adjacency(edges.to(a.device), size), **keywords)

    def plain(a, b, c, *own):
        return attention_with_vectors(score, edges, a, b, c, *rows, *own)

    return ours, plain, [*floats, *(part.to(dtype) for part in own)]


@fewer_examples(2)
@given(
    score=st.sampled_from(["dot", "gatv2"]),
    kind=st.sampled_from(KINDS),
    size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    count=st.sampled_from([0, 1, 7, 33, 120]),
    heads=st.sampled_from([1, 2, 4, 5]),
    width=st.sampled_from([3, 8, 16, 24]),
    columns=st.sampled_from([1, 3, 8, 16, 21]),
)
def test_any_shape(backend, score, kind, size, count, heads, width, columns):
    edges = random_edges(*size, count)
    assert_attention_matches(*problem(score, kind, edges, size, heads, width, columns), backend)


@each_score
@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hubs_at_both_ends(backend, score, kind, dtype):
    edges = random_edges(9, 9, 700)
    edges[0, :560], edges[1, 140:] = 2, 5
    ours, plain, floats = problem(score, kind, edges, (9, 9), 1, 8, dtype=dtype)
    assert_attention_matches(ours, plain, floats, backend)


@each_score
@each_kind
def test_a_head_wider_than_a_warp_holds(backend, score, kind):
    ours, plain, floats = problem(
        score, kind, random_edges(3, 3, 9), (3, 3), 2, 264, 3, torch.float32
    )
    assert_attention_matches(ours, plain, floats, backend)


@pytest.mark.filterwarnings("ignore:oversquash-ext has no kernels")
@each_score
@pytest.mark.parametrize("is_mapped", [False, True])
def test_the_reference_agrees_on_loops_bias_dropout_and_the_lse(
    backend, monkeypatch, score, is_mapped
):
    graph = ox.Adjacency(random_edges(5, 5, 40), 5).to(backend)
    own = [(45, 3), (3, 2, 4)] if is_mapped else [(45, 2, 4)]
    shapes = [*[(5, 2, 4)] * 3, (45, 2), *own]

    def function(query, key, value, bias, edge_attr, edge_map=None):
        options = {"bias": bias, "edge_attr": edge_attr, "edge_map": edge_map, "slope": 0.2}
        options["weight"] = key[0] if score == "gatv2" else None
        with torch.random.fork_rng():
            torch.manual_seed(3)
            out, lse = attend_with_lse(
                score, query, key, value, graph, loops=5, dropout=0.3, **options
            )
        return out * lse.unsqueeze(2)

    def without_kernels(*floats):
        with monkeypatch.context() as patch:
            patch.setattr(_native, "has_kernels", lambda device: False)
            return function(*floats)

    floats = [torch.randn(shape, dtype=torch.float64).to(backend) for shape in shapes]
    assert_same_with_gradients(function, without_kernels, floats)


@pytest.mark.parametrize("learned", [3, 4])
def test_either_gradient_alone(backend, learned):
    ours, plain, floats = problem("gatv2", "mapped", random_edges(5, 5, 20), (5, 5), 2, 8)

    def of_one(function, device):
        def run(x):
            others = [*floats[:learned], x, *floats[learned + 1 :]]
            return function(*(part.to(device) for part in others)).cpu()

        return run

    assert_same_with_gradients(of_one(ours, backend), of_one(plain, "cpu"), [floats[learned]])


@each_kind
def test_results_do_not_depend_on_the_thread_count(set_threads, kind):
    edges = random_edges(300, 300, 6000).clamp(max=250)
    ours, _, floats = problem("gatv2", kind, edges, (300, 300), 4, 16, dtype=torch.float32)
    upstream, results = torch.randn(300, 4, 16), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(with_gradients(ours, floats, upstream)[0])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_table_compiles_whole_and_has_higher_derivatives(device, compile_whole):
    graph, rows = (
        ox.Adjacency(random_edges(4, 4, 9), 4).to(device),
        torch.arange(9, device=device) % 3,
    )

    def function(x, table):
        return ox.ops.dot_attention(x, x, x, graph, edge_attr=rows, edge_map=table)

    leaves = [
        torch.randn(shape).double().to(device).requires_grad_() for shape in [(4, 2, 3), (3, 6)]
    ]
    assert_same_with_gradients(compile_whole(function), function, leaves)
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, check_fwd_over_rev=True)


X, EDGE = torch.ones(3, 2, 4), ox.Adjacency(torch.tensor([[0], [1]]), 3)


def test_a_row_outside_the_table_is_refused(device):
    x, rows, table = (own.to(device) for own in (X, torch.tensor([3]), torch.ones(3, 8)))
    with pytest.raises(IndexError, match=r"edge_attr.*the number of rows in edge_map"):
        ox.ops.dot_attention(x, x, x, EDGE.to(device), edge_attr=rows, edge_map=table)


@pytest.mark.parametrize(
    ("graph", "edge_attr", "edge_map", "message"),
    [
        (EDGE, None, torch.ones(3, 8), "without edge_attr"),
        (ox.Complete.from_sizes([3]), X, None, "lists no edges"),
        (EDGE, torch.ones(1, 8), None, r"edge_attr must have shape \[1, 2, 4\]"),
        (EDGE, torch.ones(1, 3), torch.ones(3, 4), r"edge_map must have shape \[3, 8\]"),
        (EDGE, torch.ones(1, 0), torch.ones(0, 8), "K above 0"),
        (EDGE, torch.ones(1, 2), torch.ones(3, 8), r"edge_attr must have shape \[1, 3\]"),
        (EDGE, torch.tensor([0, 1]), torch.ones(3, 8), r"integer edge_attr must have shape \[1\]"),
        (EDGE, torch.tensor([True]), torch.ones(3, 8), "int32 or int64"),
        (EDGE, torch.tensor([3]), torch.ones(3, 8), r"holds 3, which is outside \[0, 3\)"),
        (EDGE, torch.tensor([2**32]), torch.ones(3, 8), "outside"),
    ],
)
def test_bad_input_is_named(graph, edge_attr, edge_map, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        ox.ops.dot_attention(X, X, X, graph, edge_attr=edge_attr, edge_map=edge_map)
