"""Softmaxes over parts of a row, and their merging."""

import pytest
import torch
from torch.nn.functional import leaky_relu

import oversquash_ext as ox
from oversquash_ext.ops._attend import attend, attend_with_lse, merge_attention

from support import assert_same_with_gradients, complete_edges, random_edges, shuffled_batch

SCORES = ["gat", "gatv2", "dot"]


def inputs(score, nodes, device, width=3):
    scored = (nodes, 2) if score == "gat" else (nodes, 2, width)
    shapes = [scored, scored, (nodes, 2, width), *[(2, width)] * (score == "gatv2")]
    return [torch.randn(shape, dtype=torch.float64).to(device) for shape in shapes]


def run(function, score, graph, query, key, value, weight=None, **options):
    return function(score, query, key, value, graph, weight=weight, slope=0.2, **options)


def dense_lse(score, counts, query, key, _value, weight=None):
    if score == "dot":
        scores = torch.einsum("ihc,jhc->ijh", query, key)
    else:
        scores = leaky_relu(query.unsqueeze(1) + key, 0.2)
        scores = scores if weight is None else (scores * weight).sum(3)
    return (scores + counts.log().unsqueeze(2)).logsumexp(1)


@pytest.mark.parametrize(
    ("score", "over"),
    [("gat", "sort"), *((score, over) for score in SCORES for over in ("edges", "tiles"))],
)
def test_the_lse_and_its_gradient(backend, gat_method, score, over):
    gat_method("sort" if over == "sort" else "tiles")
    batch = shuffled_batch([1, 0, 70, 4])
    edges = complete_edges(batch)
    if over == "edges":  # Node 0 is a hub.
        edges = torch.cat(
            [edges[:, ::9], random_edges(75, 1, 600), torch.arange(75).repeat(2, 1)], 1
        )
    counts = torch.zeros(75, 75).double()
    counts.index_put_(tuple(edges.flip(0)), counts.new_ones(()), accumulate=True)
    graph = (ox.Adjacency(edges, 75) if over == "edges" else ox.Complete(batch)).to(backend)
    assert_same_with_gradients(
        lambda *x: (lambda out, lse: out * lse.unsqueeze(2))(
            *run(attend_with_lse, score, graph, *x)
        ),
        lambda *x: (
            run(attend, score, graph, *x) * dense_lse(score, counts.to(backend), *x)[..., None]
        ),
        inputs(score, 75, backend),
    )


def problem(device):
    """Node 0 is alone in its graph, and no edge ends in it."""
    batch, edges = (
        torch.tensor([0, 1, 2, 1, 2, 2]),
        random_edges(6, 5, 7) + torch.tensor([[0], [1]]),
    )
    return edges.to(device), batch.to(device)


def merged(score, edges, batch, self_pairs, *floats, **options):
    graphs = ox.Adjacency(edges, batch.size(0)), ox.Complete(batch, self_pairs=self_pairs)
    return merge_attention([run(attend_with_lse, score, one, *floats, **options) for one in graphs])


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("self_pairs", [False, True])
def test_merged_parts_are_one_softmax_to_the_second_order(device, gat_method, score, self_pairs):
    gat_method("sort")
    edges, batch = problem(device)
    joined = ox.Adjacency(torch.cat([edges, complete_edges(batch, self_pairs)], 1), 6)

    def ours(*floats):
        return merged(score, edges, batch, self_pairs, *floats)

    floats = inputs(score, 6, device)
    assert_same_with_gradients(ours, lambda *floats: run(attend, score, joined, *floats), floats)
    leaves = [part.requires_grad_() for part in floats]
    assert torch.autograd.gradcheck(ours, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, leaves, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("sources", [0, 2])
def test_a_target_without_sources_has_an_lse_of_minus_infinity(device, sources):
    query, key, value = (part.requires_grad_() for part in inputs("dot", 3, device))
    graph = ox.Adjacency(torch.zeros(2, sources, dtype=torch.int64, device=device), (sources, 3))
    _, lse = attend_with_lse("dot", query, key[:sources], value[:sources], graph)
    assert lse.isneginf().all(1).tolist() == [sources == 0, True, True]
    (grad,) = torch.autograd.grad(lse, query, torch.ones_like(lse))
    assert grad.any(2).all(1).tolist() == [sources > 0, False, False]


def test_merging_compiles_whole_and_maps(device, compile_whole):
    edges, batch = problem(device)

    def ours(*floats):
        return merged("dot", edges, batch, False, *floats)

    floats = inputs("dot", 6, device)
    assert_same_with_gradients(compile_whole(ours), ours, floats)
    gradient = torch.func.grad(lambda query: ours(query, *floats[1:]).sin().sum())
    queries = torch.stack(floats[:2])
    torch.testing.assert_close(
        torch.vmap(gradient)(queries), torch.stack([*map(gradient, queries)])
    )
