import pytest
import torch

import oversquash_ext as ox
from oversquash_ext.reference._dropout import threefry

from attention_support import (
    SCORES,
    assert_attention_matches,
    attention,
    attention_by_loop,
    make_inputs,
)
from support import assert_equal, complete_edges, shuffled_batch


@pytest.fixture(params=["edges", "pairs", "others"])
def graph_and_edges(request):
    def make(sizes, device):
        batch = shuffled_batch(sizes)
        edges = complete_edges(batch, request.param != "others")
        edges = edges[:, torch.randperm(edges.size(1))]
        if request.param == "edges":
            return ox.Adjacency(edges, len(batch)).to(device), edges
        return ox.Complete(batch, self_pairs=request.param == "pairs").to(device), edges

    return make


def observed_mask(graph, nodes, heads, rate):
    """[targets, heads, sources], read off the output for one-hot values and equal scores."""
    value = torch.eye(nodes, device=graph.device).unsqueeze(1).expand(-1, heads, -1)
    scores = torch.zeros(nodes, heads, device=graph.device)
    return attention("gat", value, scores, scores, graph, dropout=rate).cpu() > 0


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([0, 0, 0, 0], 0x9D1C5EC6),
        ([0xFFFFFFFF] * 4, 0xFD36D048),
        ([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], 0xBA3E4725),
    ],
)
def test_the_generator_gives_random123s_known_answers(words, expected):
    assert threefry(*torch.tensor(words)) == expected


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_given_the_mask(backend, graph_and_edges, score, dtype):
    graph, edges = graph_and_edges([35, 1, 4], backend)
    torch.manual_seed(5)
    keep = observed_mask(graph, 40, 2, 0.25)[edges[1], :, edges[0]].double() / 0.75
    assert 0 < keep.count_nonzero() < keep.numel()

    def ours(*given):
        torch.manual_seed(5)
        return attention(score, *given, graph, dropout=0.25)

    def exact(*given):
        return attention_by_loop(score, *given, edges, keep=keep)

    assert_attention_matches(ours, exact, make_inputs(score, 40, 40, 2, 8, dtype), backend)


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_rate_and_independence(device, graph_and_edges, rate):
    graph, edges = graph_and_edges([300], device)
    first, second = (observed_mask(graph, 300, 2, rate) for _ in range(2))
    source, target = edges
    draws = [first[target, 0, source], first[target, 1, source], second[target, 0, source]]
    draws += [first[source, 0, target], first[target - 1, 0, source], first[target, 0, source - 1]]
    draws = torch.stack(draws).double()
    # About six standard errors of 90,000 draws.
    assert (draws[:4].mean(1) - (1 - rate)).abs().max() < 0.01
    assert (draws.corrcoef() - torch.eye(6)).abs().max() < 0.03


@pytest.mark.parametrize("score", SCORES)
def test_the_mean_is_the_output_without_dropout(device, graph_and_edges, score):
    graph, _ = graph_and_edges([12, 5], device)
    inputs = [part.to(device) for part in make_inputs(score, 17, 17, 2, 3)]
    runs = torch.stack([attention(score, *inputs, graph, dropout=0.3) for _ in range(400)])
    assert ((runs.mean(0) - attention(score, *inputs, graph)).abs() < 5 * runs.std(0) / 20).all()
    assert_equal(attention(score, *inputs, graph, dropout=1.0), torch.zeros(17, 2, 3))


def test_follows_torchs_seed_and_draws_nothing_at_rate_zero(device, graph_and_edges):
    graph, _ = graph_and_edges([20], device)
    masks = []
    for seed, idle_calls in ((1, 0), (1, 1), (2, 0)):
        torch.manual_seed(seed)
        for _ in range(idle_calls):
            observed_mask(graph, 20, 1, 0.0)
        masks.append(observed_mask(graph, 20, 1, 0.5))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[0], masks[2])
