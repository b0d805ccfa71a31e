"""Forward-mode derivatives of every op, against those of plain PyTorch in float64."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp

import oversquash_ext as ox
from oversquash_ext._common.measure import peak_bytes
from oversquash_ext.ops._gated_sum import gated_sum
from oversquash_ext.reference import _listing

from attention_support import attention
from every_op import CASES, Case
from support import REDUCTIONS, assert_equal, assert_matches_float64

close = torch.testing.assert_close


def by_duals(function, floats, tangents):
    with forward_ad.dual_level():
        duals = (
            x if t is None else forward_ad.make_dual(x, t)
            for x, t in zip(floats, tangents, strict=True)
        )
        return tuple(forward_ad.unpack_dual(function(*duals)))


def test_jvp_and_duals_for_all_arguments_and_for_each(case):
    floats, tangents = case.inputs(), case.inputs()
    close(jvp(case.ours, floats, tangents), jvp(case.plain, floats, tangents))
    for chosen in tangents:
        alone = [tangent if tangent is chosen else None for tangent in tangents]
        close(by_duals(case.ours, floats, alone), by_duals(case.plain, floats, alone))


def test_jacfwd_and_hessian(case):
    first, *others = case.inputs()
    directions = torch.randn(*first.shape, 2).to(first)

    def derivatives(function):
        def along(steps):
            return function(first + directions @ steps, *others)

        steps = first.new_zeros(2)
        return jacfwd(along)(steps), hessian(lambda steps: along(steps).sin().sum())(steps)

    close(derivatives(case.ours), derivatives(case.plain))


def test_a_tangent_has_derivatives_of_both_modes(case):
    floats, inner, outer = case.inputs(), case.inputs(), case.inputs()

    def derivatives(function):
        def tangent(*floats):
            return jvp(lambda *floats: function(*floats).sin(), floats, inner)[1]

        return jvp(tangent, floats, outer), grad(lambda floats: tangent(*floats).sum())(floats)

    close(derivatives(case.ours), derivatives(case.plain))


@pytest.mark.parametrize(
    "name", [name for name in CASES if name.split("-")[0] in ("gated", "scores", "typed", "tiled")]
)
def test_the_internal_ops_match_finite_differences(device, name):
    """The public ops' own files check theirs."""
    case = Case(name, device)
    leaves = [x.requires_grad_() for x in case.inputs()]
    assert torch.autograd.gradcheck(case.ours, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(case.ours, leaves, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize(
    "name", ["max-edges", "min-pairs", "max-others", "weighted max-edges", "scatter min-edges"]
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_tied_extremes_average_their_tangents(device, name, dtype):
    case = Case(name, device)
    floats, tangents = [x.sign() for x in case.inputs(dtype=dtype)], case.inputs(dtype=dtype)

    def tangent(function, *tangents):
        return jvp(function, tuple(x.to(tangents[0]) for x in floats), tangents)[1]

    assert_matches_float64(
        partial(tangent, case.ours), partial(tangent, case.plain), tangents, device
    )


@pytest.mark.parametrize("name", ["gatv2-pairs", "dot-others", "film-others"])
def test_blocks_of_targets_add_up(device, monkeypatch, name):
    monkeypatch.setattr(_listing, "BLOCK_VALUES", 1)
    case = Case(name, device)
    test_jacfwd_and_hessian(case)
    test_a_tangent_has_derivatives_of_both_modes(case)


def test_masked_edges_and_empty_graphs_have_zero_tangents(device):
    graph = ox.Adjacency(torch.tensor([[0, 1, 1], [0, 0, 1]], device=device), 2)
    x, bias = torch.ones(2, 1, 8, device=device), torch.tensor([[0], [-torch.inf], [-torch.inf]])
    inputs = x, bias.to(device)

    def masked(x, bias):
        return attention("gat", x, x[..., 0], x[..., 0], graph, edge_bias=bias)

    assert_equal(jvp(masked, inputs, tuple(map(torch.ones_like, inputs)))[1][:, 0, 0], [1, 0])
    nobody = ox.Complete.from_sizes([0]).to(device)
    assert jvp(lambda x: attention("dot", x, x, x, nobody), (x[:0],), (x[:0],))[1].shape == (
        0,
        1,
        8,
    )


LINEAR = {
    **{reduce: partial(ox.ops.aggregate, reduce=reduce) for reduce in REDUCTIONS[1:3]},
    "gated": lambda x, graph: gated_sum(x, x, x, graph),
    "film": lambda x, graph: ox.ops.film_sum(x, x, x, graph),
    "dot": lambda x, graph: ox.ops.dot_attention(*[x[:, None]] * 3, graph)[:, 0],
}


@pytest.mark.parametrize("name", LINEAR)
def test_memory_is_linear_in_the_nodes_even_where_the_tangent_needs_a_gradient(
    device, monkeypatch, name
):
    monkeypatch.setattr(_listing, "BLOCK_VALUES", 2**17)
    graph = ox.Complete.from_sizes([600, 1], self_pairs=False).to(device)
    x = torch.randn(601, 8, device=device, requires_grad=True)
    peak = peak_bytes(lambda: jvp(partial(LINEAR[name], graph=graph), (x,), (x,)), device)
    assert (
        peak < (600 if name in ("film", "dot") else 20) * x.nbytes
    )  # 600: one value for each pair.
