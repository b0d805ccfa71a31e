"""Dot attention over all pairs in 16 bits, which a GPU hands to torch's flash attention."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import oversquash_ext as ox
from oversquash_ext.ops import _flash
from oversquash_ext.ops._attend import attend_with_lse

from gpu_support import needs_gpu
from support import assert_equal, with_gradients

pytestmark = needs_gpu
SIZES = [130, 0, 1, 257, 64]


@pytest.fixture
def flash_calls(monkeypatch):
    if not _flash._has_flash_attention(torch.device("cuda", 0)):
        pytest.skip("this card or this torch has no flash attention")
    calls = []

    def count(name):
        original = getattr(_flash, name)
        monkeypatch.setattr(_flash, name, lambda *args: calls.append(name) or original(*args))

    count("forward")
    count("backward")
    return calls


@contextlib.contextmanager
def deterministic(is_on):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def graph_by_graph(query, key, value):
    """Plain PyTorch, in the inputs' own precision."""
    parts = zip(*(x.transpose(0, 1).split(SIZES, 1) for x in (query, key, value)), strict=True)
    with sdpa_kernel(SDPBackend.MATH):
        return torch.cat([scaled_dot_product_attention(*own) for own in parts], 1).transpose(0, 1)


def in_16_bits(query, key, value):
    parts = zip(*(x.transpose(0, 1).split(SIZES, 1) for x in (query, key, value)), strict=True)
    outs = [(q @ k.mT * q.size(2) ** -0.5).softmax(2) @ v for q, k, v in parts]
    return torch.cat(outs, 1).transpose(0, 1)


def problem(dtype=torch.bfloat16, width=16):
    """Query, key and value are slices of one tensor, as after a joint projection."""
    inputs = torch.randn(sum(SIZES), 3, 2, width).to("cuda", dtype).unbind(1)
    return inputs, ox.Complete.from_sizes(SIZES).cuda()


@pytest.mark.parametrize("is_repeatable", [False, True])
@pytest.mark.parametrize("width", [12, 64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_its_error_is_within_twice_plain_pytorchs(flash_calls, dtype, width, is_repeatable):
    inputs, graph = problem(dtype, width)
    with deterministic(is_repeatable):
        ours, upstream = with_gradients(lambda *x: ox.ops.dot_attention(*x, graph), inputs)
    assert flash_calls == ["forward", "backward"][: 2 - is_repeatable]
    on_host = [x.cpu() for x in inputs]
    exact, _ = with_gradients(graph_by_graph, [x.double() for x in on_host], upstream)
    plain, _ = with_gradients(in_16_bits, on_host, upstream)
    for actual, rounded, expected in zip(ours, plain, exact, strict=True):
        allowed = 2 * (rounded - expected).norm()
        assert (actual.cpu() - expected).norm() <= allowed < 0.02 * expected.norm()


def test_it_repeats_its_bits_when_asked_to(flash_calls):
    inputs, graph = problem()
    upstream = torch.randn_like(inputs[0])
    with deterministic(True):
        runs = [
            with_gradients(lambda *x: ox.ops.dot_attention(*x, graph), inputs, upstream)[0]
            for _ in range(3)
        ]
    assert flash_calls == ["forward"] * 3
    torch.testing.assert_close(runs[1:], runs[:-1], rtol=0, atol=0)


def test_its_lse_has_a_gradient_through_our_backward_kernel(flash_calls):
    inputs, graph = problem()

    def lse(*heads):
        return attend_with_lse("dot", *heads, graph, scale=0.25)[1]

    ours, upstream = with_gradients(lse, inputs)
    assert flash_calls == ["forward"]
    exact, _ = with_gradients(lse, [x.double() for x in inputs], upstream)
    for actual, expected in zip(ours, exact, strict=True):
        assert (actual - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()


def test_nan_stays_in_its_graph(flash_calls):
    inputs, graph = problem()
    inputs[2][129] = torch.nan
    results, _ = with_gradients(lambda *x: ox.ops.dot_attention(*x, graph), inputs)
    assert flash_calls == ["forward", "backward"]
    assert_equal(results[0].isnan().flatten(1).all(1), graph.batch == 0)
    assert not any(result[130:].isnan().any() for result in results)


def test_our_kernel_keeps_what_flash_attention_would_change_or_slow(flash_calls):
    inputs, graph = problem()
    batch, attend = graph.batch, ox.ops.dot_attention
    attend(*(x.float() for x in inputs), graph)
    attend(*inputs, graph, dropout=0.1)
    attend(*inputs, graph, scale=-1.0)
    attend(*inputs, ox.Complete(batch, self_pairs=False))
    attend(*inputs, ox.Complete(batch.flip(0)))
    attend(*inputs, ox.Complete(torch.arange(len(batch), device="cuda") // 18))
    attend(*problem(width=136)[0], graph)
    with sdpa_kernel(SDPBackend.MATH):
        attend(*inputs, graph)
    assert flash_calls == []


@pytest.mark.parametrize(
    ("targets", "calls"), [([40, 0, 300, 2, 9], ["forward", "backward"]), ([40, 1, 300, 2, 9], [])]
)
def test_it_serves_two_sets_unless_a_graph_has_only_one(flash_calls, targets, calls):
    (_, key, value), one_set = problem()
    batch = torch.repeat_interleave(torch.tensor(targets)).cuda()
    query = torch.randn(len(batch), 2, 16).to(key)
    graph = ox.Complete.between(one_set.batch, batch)

    def attend(*heads):
        return ox.ops.dot_attention(*heads, graph)

    ours, upstream = with_gradients(attend, (query, key, value))
    assert flash_calls == calls
    exact, _ = with_gradients(attend, [x.double() for x in (query, key, value)], upstream)
    for actual, expected in zip(ours, exact, strict=True):
        assert (actual - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()


def test_it_compiles_whole_and_has_second_derivatives(flash_calls, compile_whole):
    inputs, graph = problem()
    attend = ox.ops.dot_attention
    assert_equal(compile_whole(attend)(*inputs, graph), attend(*inputs, graph))
    assert flash_calls == ["forward"] * 2

    def curvature(dtype):
        query, key, value = (x.detach().to(dtype).requires_grad_() for x in inputs)
        out = attend(query, key, value, graph)
        (grad,) = torch.autograd.grad(out, query, inputs[1].to(dtype), create_graph=True)
        return torch.autograd.grad(grad, key, inputs[0].to(dtype))[0].double()

    rounded, exact = curvature(torch.bfloat16), curvature(torch.float64)
    assert (rounded - exact).norm() < torch.finfo(torch.bfloat16).eps * exact.norm()
