"""The attention ops under autograd, torch.compile and torch.func."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext.ops._attend import attend

from attention_support import SCORES, attention, make_inputs
from support import (
    Recorder,
    assert_same_with_gradients,
    random_edges,
    shuffled_batch,
    with_gradients,
)

pytestmark = pytest.mark.parametrize("score", SCORES)


def problem(score, device, nodes=6, edges=11, dtype=torch.float64, width=3):
    floats = [*make_inputs(score, nodes, nodes, 2, width, dtype), torch.randn(edges, 2).to(dtype)]
    indices = [random_edges(nodes, nodes, edges), shuffled_batch([1, 0, 2, nodes - 3])]
    return [tensor.to(device) for tensor in floats], [tensor.to(device) for tensor in indices]


def every_graph(a, b, c, bias, edge_index, batch, score, dropout=0.0):
    sparse = ox.Adjacency(edge_index, a.size(0))
    outs = [
        attention(score, a, b, c, sparse, edge_bias=bias, dropout=dropout),
        attention(score, a, b, c, ox.Complete(batch), dropout=dropout),
        attention(score, a, b, c, ox.Complete(batch, self_pairs=False), dropout=dropout),
    ]
    with torch.autocast(a.device.type, enabled=False):  # Or `cat` refuses float16.
        return torch.cat(outs)


def seeded(function):
    def run(*arguments):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return function(*arguments)

    return run


@pytest.mark.parametrize(("method", "dropout"), [("sort", 0.0), ("tiles", 0.4)])
def test_first_and_second_derivatives_match_finite_differences(
    device, gat_method, score, method, dropout
):
    gat_method(method)
    floats, indices = problem(score, device)
    leaves = [tensor.requires_grad_() for tensor in floats]
    function = seeded(lambda *leaves: every_graph(*leaves, *indices, score, dropout))
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, check_fwd_over_rev=True)


def test_opcheck_on_every_call_that_forward_and_backward_make(device, gat_method, score):
    floats, indices = problem(score, device, dtype=torch.float32)
    gat_method("sort")
    with Recorder() as recorder:
        with_gradients(lambda *leaves: every_graph(*leaves, *indices, score), floats)
    calls = [(op, args) for op, args in recorder.calls if "attend" in str(op)]
    assert len(calls) == 6
    for op, args in calls:
        # Tracing a second derivative would need the count of pairs.
        wanted = "backward" not in str(op)
        leaves = [
            arg.detach().clone().requires_grad_(wanted and arg.is_floating_point())
            if isinstance(arg, torch.Tensor)
            else arg
            for arg in args
        ]
        torch.library.opcheck(op, leaves)


def test_compiles_whole_with_graphs_built_inside_and_then_other_sizes(device, compile_whole, score):
    compiled = compile_whole(every_graph, "inductor" if score == "gat" else "aot_eager")
    for step, (nodes, edges) in enumerate([(6, 11), (9, 20), (600, 700)]):
        floats, indices = problem(score, device, nodes, edges)
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            assert_same_with_gradients(compiled, every_graph, floats, *indices, score)


def test_compiles_whole_with_dropout_and_graphs_built_outside(device, compile_whole, score):
    def function(a, b, c, graph):
        return attention(score, a, b, c, graph, dropout=0.3)

    compiled = compile_whole(function)
    for nodes in (6, 14):
        floats, (edge_index, batch) = problem(score, device, nodes, 2 * nodes, width=8)
        for graph in (ox.Adjacency(edge_index, nodes), ox.Complete(batch)):
            assert_same_with_gradients(seeded(compiled), seeded(function), floats[:3], graph)


def test_checkpointing_finds_the_same_mask(device, score):
    floats, indices = problem(score, device)
    saving = seeded(lambda *arguments: checkpoint(every_graph, *arguments, use_reentrant=False))
    assert_same_with_gradients(saving, seeded(every_graph), floats, *indices, score, 0.5)


def test_func_grad_twice(device, score):
    floats, indices = problem(score, device)

    def loss(floats):
        return every_graph(*floats, *indices, score).sin().sum()

    def gradient_norm(floats):
        return sum(grad.square().sum() for grad in torch.func.grad(loss)(floats))

    leaves = [tensor.clone().requires_grad_() for tensor in floats]
    first = torch.autograd.grad(loss(leaves), leaves, create_graph=True)
    second = torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)
    torch.testing.assert_close(torch.func.grad(loss)(floats), first)
    torch.testing.assert_close(torch.func.grad(gradient_norm)(floats), second)


@pytest.mark.filterwarnings("ignore:oversquash-ext has no kernels")
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_the_reference_agrees_with_the_kernels(backend, monkeypatch, score, dropout):
    floats, indices = problem(score, backend, 12, 40)
    sparse = ox.Adjacency(indices[0], 12)

    @seeded
    def function(a, b, c, bias):
        query, key, value = {"gat": (c, b, a), "gatv2": (b, a, a), "dot": (a, b, c)}[score]
        options = {"weight": c if score == "gatv2" else None, "slope": 0.2, "dropout": dropout}
        looped = attend(
            score, query, key, value, sparse, bias=torch.cat([bias, bias[:9]]), loops=9, **options
        )
        return torch.cat([looped, every_graph(a, b, c, bias, *indices, score, dropout)])

    def without_kernels(*leaves):
        with monkeypatch.context() as patch, Recorder() as recorder:
            patch.setattr(_native, "has_kernels", lambda device: False)
            out = function(*leaves)
        assert not any("attend" in str(op) for op, _ in recorder.calls)
        return out

    assert_same_with_gradients(without_kernels, function, floats)
