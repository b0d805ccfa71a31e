from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import oversquash_ext as ox
from oversquash_ext import _native

from support import (
    FLOAT_TYPES,
    Recorder,
    assert_equal,
    assert_matches_float64,
    assert_same_with_gradients,
    complete_edges,
    random_edges,
    shuffled_batch,
    with_gradients,
)

ACTIVATIONS = {
    "identity": lambda z: z,
    "relu": torch.relu,
    "leaky_relu": lambda z: functional.leaky_relu(z, 0.3),
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def by_edge(x, gate, shift, edges, activation):
    source, target = edges
    messages = ACTIVATIONS[activation](gate[target] * x[source] + shift[target])
    return torch.zeros_like(shift).index_add(0, target, messages)


def make_inputs(sources, targets, width, dtype=torch.float64):
    # On a grid that every dtype holds, so that rounding moves no pair across a kink.
    rows = (sources, targets, targets)
    return [((8 * torch.randn(count, width)).round() / 8).to(dtype) for count in rows]


def assert_matches(graph, edges, inputs, activation, device, gated=True):
    def ours(x, shift, gate=None):
        return ox.ops.film_sum(x, gate, shift, graph.to(device), activation, 0.3)

    def exact(x, shift, gate=None):
        return by_edge(
            x, torch.ones_like(shift) if gate is None else gate, shift, edges, activation
        )

    assert_matches_float64(ours, exact, inputs if gated else inputs[:2], device)


OPTIONS = {
    "width": st.sampled_from([1, 3, 4, 7, 16, 20, 33, 132]),
    "activation": st.sampled_from(list(ACTIVATIONS)),
    "dtype": st.sampled_from(FLOAT_TYPES),
    "gated": st.booleans(),
}


@given(sources=st.integers(1, 20), targets=st.integers(1, 20), count=st.integers(0, 60), **OPTIONS)
def test_over_edges(backend, sources, targets, count, width, activation, dtype, gated):
    edges, inputs = (
        random_edges(sources, targets, count),
        make_inputs(sources, targets, width, dtype),
    )
    graph = ox.Adjacency(edges, (sources, targets))
    assert_matches(graph, edges, inputs, activation, backend, gated)


@given(sizes=st.lists(st.integers(0, 19), max_size=4), self_pairs=st.booleans(), **OPTIONS)
def test_over_all_pairs(backend, sizes, self_pairs, width, activation, dtype, gated):
    batch = shuffled_batch(sizes)
    graph, inputs = (
        ox.Complete(batch, self_pairs=self_pairs),
        make_inputs(*[sum(sizes)] * 2, width, dtype),
    )
    assert_matches(graph, complete_edges(batch, self_pairs), inputs, activation, backend, gated)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_hubs_and_graphs_longer_than_a_run(backend, activation):
    edges, inputs = random_edges(300, 300, 1500), make_inputs(300, 300, 4)
    edges[0, :600], edges[1, 600:1400] = 7, 150
    assert_matches(ox.Adjacency(edges, 300), edges, inputs, activation, backend)
    for sizes in ([300], [270, *[1] * 30]):
        batch = shuffled_batch(sizes)
        graph = ox.Complete(batch, self_pairs=False)
        assert_matches(graph, complete_edges(batch, False), inputs, activation, backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_from_tiny_to_huge(backend, activation, dtype):
    sizes = torch.cat([torch.logspace(-20, 4, 300), torch.linspace(0, 8, 340)]).to(dtype)
    z = torch.stack([sizes, -sizes]).view(-1, 32)
    graph = ox.Complete.from_sizes([1] * len(z)).to(backend)

    def ours(x):
        return ox.ops.film_sum(x, None, torch.zeros_like(x), graph, activation, 0.3)

    got, ones = with_gradients(ours, [z.to(backend)], torch.ones_like(z))
    wanted, _ = with_gradients(ACTIVATIONS[activation], [z.double()], ones)
    eps = torch.finfo(dtype).eps
    # Values keep their relative accuracy near zero too.
    allowed = 6 * eps * (wanted[0].abs() + z.abs().clamp(max=1))
    assert ((got[0].cpu() - wanted[0]).abs() <= allowed).all()
    torch.testing.assert_close(got[1].double().cpu(), wanted[1], rtol=0, atol=12 * eps)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_reaches_only_the_targets_of_its_node(backend, activation):
    x = torch.tensor([[torch.nan], [1.0], [2.0]], device=backend)
    graph = ox.Complete.from_sizes([2, 1], self_pairs=False).to(backend)
    out = ox.ops.film_sum(x, None, torch.ones_like(x), graph, activation)
    assert out.isnan().flatten().tolist() == [False, True, False]
    assert out[2] == 0


def test_results_do_not_depend_on_threads_or_strides(device, set_threads):
    inputs = [tensor.to(device) for tensor in make_inputs(900, 900, 24, torch.float32)]
    strided = [tensor.T.contiguous().T for tensor in inputs]
    sparse = ox.Adjacency(random_edges(900, 900, 20_000).clamp(max=700), 900)
    for graph in (sparse, ox.Complete(shuffled_batch([600, 300]))):
        results = []
        for threads, given_inputs in ((1, inputs), (3, strided)):
            set_threads(threads)
            function = lambda *leaves, on=graph: ox.ops.film_sum(*leaves, on.to(device), "silu")  # noqa: E731
            results.append(with_gradients(function, given_inputs, inputs[0])[0])
        for first, second in zip(*results, strict=True):
            assert_equal(first, second)


def every_graph(x, gate, shift, edges, batch):
    outs = [
        ox.ops.film_sum(x, gate, shift, ox.Adjacency(edges, x.size(0)), "gelu"),
        ox.ops.film_sum(x, None, shift, ox.Complete(batch), "tanh"),
        ox.ops.film_sum(x, gate, shift, ox.Complete(batch, self_pairs=False), "silu"),
    ]
    return outs[0] + outs[1] + outs[2]


def problem(device, nodes=6, edges=11):
    indices = [random_edges(nodes, nodes, edges), shuffled_batch([1, 0, 2, nodes - 3])]
    return (
        [part.to(device) for part in parts] for parts in (make_inputs(nodes, nodes, 3), indices)
    )


def test_first_and_second_derivatives_match_finite_differences(device):
    floats, indices = problem(device)
    leaves = [tensor.requires_grad_() for tensor in floats]
    function = partial(every_graph, edges=indices[0], batch=indices[1])
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, check_fwd_over_rev=True)


def test_mixed_dtypes_are_promoted_and_each_gets_its_own_gradient(device):
    (x, gate, shift), indices = problem(device)
    function = partial(every_graph, edges=indices[0], batch=indices[1])
    mixed, upstream = with_gradients(function, [x.bfloat16(), gate.float(), shift.float()])
    wide, _ = with_gradients(function, [x.float(), gate.float(), shift.float()], upstream)
    assert [result.dtype for result in mixed] == [
        torch.float32,
        torch.bfloat16,
        *[torch.float32] * 2,
    ]
    torch.testing.assert_close([mixed[0], *mixed[2:]], [wide[0], *wide[2:]])
    # It sums three gradients in 16 bits.
    assert (mixed[1] - wide[1]).norm() < torch.finfo(torch.bfloat16).eps * wide[1].norm()


def test_opcheck_on_every_call_that_forward_and_backward_make(device):
    floats, indices = problem(device)
    with Recorder() as recorder:
        with_gradients(lambda *leaves: every_graph(*leaves, *indices), floats)
    calls = [(op, args) for op, args in recorder.calls if "film_sum" in str(op)]
    assert len(calls) == 6
    for op, (first, *rest) in calls:
        rest = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in rest]
        torch.library.opcheck(op, [first.detach().requires_grad_("backward" not in str(op)), *rest])


def test_compiles_whole_with_graphs_built_inside_and_then_other_sizes(device, compile_whole):
    compiled = compile_whole(every_graph)
    for step, sizes in enumerate([(6, 11), (9, 20), (40, 700)]):
        floats, indices = problem(device, *sizes)
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            assert_same_with_gradients(compiled, every_graph, floats, *indices)


def test_the_reference_stands_in_on_other_devices(monkeypatch):
    floats, indices = problem("cpu")
    expected, upstream = with_gradients(lambda *leaves: every_graph(*leaves, *indices), floats)
    monkeypatch.setattr(_native, "needs_reference", lambda device: True)
    actual, _ = with_gradients(lambda *leaves: every_graph(*leaves, *indices), floats, upstream)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(3, 2, 1)}, ValueError, r"x must have shape \[nodes, channels\]"),
        ({"x": torch.ones(4, 2)}, ValueError, "x has 4 rows"),
        ({"gate": torch.ones(2)}, ValueError, r"gate must have shape \[3, 2\]"),
        ({"shift": None}, TypeError, "shift must be a tensor"),
        ({"shift": torch.ones(3, 2).long()}, TypeError, "shift must be float32"),
        ({"graph": torch.zeros(3).long()}, TypeError, "graph must be an Adjacency or a Complete"),
        ({"activation": torch.nn.ReLU()}, ValueError, "activation must be one of identity, "),
        ({"negative_slope": torch.nan}, ValueError, "negative_slope must be finite"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    x = torch.ones(3, 2)
    arguments = {"x": x, "gate": x, "shift": x, "graph": ox.Complete.from_sizes([3])}
    with pytest.raises(error, match=message):
        ox.ops.film_sum(**{**arguments, **change})
