import random
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import oversquash_ext as ox
from oversquash_ext import _native
from oversquash_ext.ops import MessageTerm, aggregate_messages, edge_messages

from message_support import ACTIVATIONS, EDGE_KINDS, ENDINGS, Problem, on_grid
from support import (
    FLOAT_TYPES,
    Recorder,
    assert_equal,
    assert_matches_float64,
    assert_same_with_gradients,
    fewer_examples,
    random_edges,
    with_gradients,
)


def assert_matches(problem, device, dtype=torch.float64):
    inputs = [x.to(dtype) for x in problem.floats]
    assert_matches_float64(problem.ours, problem.plain, inputs, device)


@pytest.mark.parametrize("ending", ENDINGS)
@fewer_examples(2)
@given(
    seed=st.integers(0, 2**30),
    count=st.sampled_from([37, 0, 1, 16, 70]),
    width=st.sampled_from([20, 1, 3, 8, 33, 64, 148]),
    dtype=st.sampled_from(FLOAT_TYPES),
)
def test_any_message(backend, ending, seed, count, width, dtype):
    choices = random.Random(seed)
    sizes = choices.randint(1, 20), choices.randint(1, 20)
    problem = Problem.drawn(choices, random_edges(*sizes, count), sizes, width, ending)
    assert_matches(problem, backend, dtype)


@pytest.mark.parametrize("ending", ENDINGS)
def test_hubs_with_and_without_a_remainder(backend, ending):
    edges = random_edges(40, 30, 1300)
    edges[0, :600], edges[1], edges[1, 100:612] = 7, edges[1].clamp(min=1), 0
    edges[1, 700:] = 29
    terms = ("source target mapped", "relu"), ("source target table", "sigmoid")
    problem = Problem(edges[:, torch.randperm(1300)], (40, 30), 4, ending, *terms, heads=1)
    assert_matches(problem, backend, torch.float32)


@pytest.mark.parametrize("kind", EDGE_KINDS)
def test_each_gradient_alone_is_as_among_the_others(backend, kind):
    terms = (f"source target {kind}", "elu"), (f"source target {kind}", "tanh")
    problem = Problem(random_edges(5, 7, 20), (5, 7), 4, "sum", *terms, heads=2, shares=True)
    floats = [x.to(backend) for x in problem.floats]
    (_, *grads), upstream = with_gradients(problem.ours, floats)
    for place, expected in enumerate(grads):
        leaves = [x.detach().requires_grad_(own == place) for own, x in enumerate(floats)]
        problem.ours(*leaves).backward(upstream)
        torch.testing.assert_close(leaves[place].grad, expected)


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_backward_pass_finds_every_extreme_again(backend, activation, reduce):
    """Off the grid, a pass that rounded in its own way would lose some targets' gradients."""
    edges = random_edges(9, 9, 40)
    graph, ones = ox.Adjacency(edges, 9).to(backend), torch.ones(9, 20, device=backend)
    shapes = (9, 20), (9, 20), (40, 3), (3, 20)
    value = MessageTerm(*(torch.randn(shape).to(backend) for shape in shapes), activation)
    for end in ("source", "target"):
        gate = MessageTerm(**{end: ones.requires_grad_()})
        out = aggregate_messages(value, graph, reduce, gate=gate)
        (grad,) = torch.autograd.grad(out.sum(), ones)
        torch.testing.assert_close(grad.sum(0), out.sum(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_softplus_from_tiny_to_huge(backend, dtype):
    sizes = torch.cat([torch.logspace(-20, 4, 300), torch.linspace(0, 30, 340)]).to(dtype)
    z = torch.stack([sizes, -sizes]).view(-1, 32)
    graph = ox.Adjacency(random_edges(1, 1, len(z)), 1).to(backend)

    def ours(z):
        return edge_messages(MessageTerm(edge=z, activation="softplus"), graph)

    got, ones = with_gradients(ours, [z.to(backend)], torch.ones_like(z))
    wanted, _ = with_gradients(ACTIVATIONS["softplus"], [z.double()], ones)
    info = torch.finfo(dtype)
    got = [x.double().cpu() for x in got]
    torch.testing.assert_close(got, wanted, rtol=6 * info.eps, atol=4 * info.tiny)


def test_a_softmax_takes_huge_and_masked_scores(backend):
    edges = torch.tensor([[0, 1, 2, 3, 0, 0], [0, 0, 0, 0, 1, 1]])
    scores = torch.tensor([[-torch.inf], [1e30], [1e30], [-1e30]], device=backend)
    values, graph = torch.arange(4.0, device=backend)[:, None], ox.Adjacency(edges, (4, 3))

    def ours(values, scores):
        gate = MessageTerm(scores)
        return aggregate_messages(MessageTerm(values), graph.to(backend), "softmax", gate=gate)

    results, _ = with_gradients(ours, [values, scores], torch.ones(3, 1))
    expected = [1.5, 0, 0], [0, 0.5, 0.5, 0], [0, -0.25, 0.25, 0]
    assert tuple(result.flatten().tolist() for result in results) == expected


@pytest.mark.parametrize("reduce", ["sum", "max", "min", "softmax"])
@pytest.mark.parametrize("activation", ["relu", "softplus"])
def test_nan_reaches_only_the_targets_of_its_node(backend, activation, reduce):
    x = torch.tensor([[torch.nan], [1.0], [2.0]], device=backend)
    graph = ox.Adjacency(torch.tensor([[1, 0, 2, 1, 2], [0, 0, 0, 1, 1]]), 3).to(backend)
    out = aggregate_messages(MessageTerm(x, activation=activation), graph, reduce)
    assert out.isnan().flatten().tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("sizes", "count", "width", "features"),
    [((0, 3), 0, 2, 2), ((3, 0), 0, 2, 2), ((3, 3), 5, 0, 2), ((3, 3), 5, 2, 0)],
)
@pytest.mark.parametrize("ending", ["softmax", "heads"])
def test_empty_dimensions(backend, ending, sizes, count, width, features):
    terms = ("source mapped", "tanh"), ("target table", "tanh")
    edges = random_edges(3, 3, count)
    assert_matches(Problem(edges, sizes, width, ending, *terms, 1, features=features), backend)


def test_rows_may_be_one_row_expanded_or_a_slice_of_columns(backend):
    terms = ("source target wide", "silu"), ("source target mapped", "tanh")
    problem = Problem(random_edges(6, 6, 20), (6, 6), 8, "mean", *terms, heads=2)
    for lay_out in (lambda x: x[:1].expand_as(x), lambda x: torch.cat([x[:, :1], x], 1)[:, 1:]):
        assert_matches_float64(
            lambda *floats, f=lay_out: problem.ours(*map(f, floats)),
            lambda *floats, f=lay_out: problem.plain(*map(f, floats)),
            [x.float() for x in problem.floats],
            backend,
        )


class Sizes(TorchDispatchMode):
    """The bytes of each tensor that is made, within our ops too."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "oversquash_ext":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        out = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.made += [x.nbytes for x in tree_leaves(out) if torch.is_tensor(x)]
        return out


@pytest.mark.parametrize("ending", ["sum", "max", "softmax", "heads"])
@pytest.mark.parametrize("kind", EDGE_KINDS)
def test_nothing_has_edges_times_channels_but_one_gradient_of_wide_features(kind, ending):
    terms = (f"source target {kind}", "relu"), (f"source target {kind}", "sigmoid")
    edges = random_edges(50, 50, 6000)
    problem = Problem(edges, (50, 50), 64, ending, *terms, heads=2, shares=True)
    floats = [x.bfloat16() for x in problem.floats]
    with Sizes() as sizes:
        with_gradients(problem.ours, floats)
    messages = 6000 * 64 * 2
    assert [size for size in sizes.made if size > messages / 2] == [messages] * (kind == "wide")


def small_problems(count=11, nodes=6):
    edges, sizes = random_edges(nodes, nodes, count), (nodes, nodes)
    mapped = ("source mapped", "softplus"), ("target mapped", "sigmoid")
    return [
        Problem(edges, sizes, 4, "normalized", *mapped, heads=2, shares=True),
        Problem(edges, sizes, 4, "softmax", ("source table", "tanh")),
        Problem(edges, sizes, 4, "heads", ("target", "gelu"), ("source wide", "elu"), heads=2),
    ]


@pytest.mark.parametrize("place", range(3))
def test_first_and_second_derivatives_match_finite_differences(device, place):
    problem = small_problems()[place]
    leaves = [torch.randn_like(x).to(device).requires_grad_() for x in problem.floats]
    assert torch.autograd.gradcheck(problem.ours, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(
        problem.ours, leaves, fast_mode=True, check_fwd_over_rev=True
    )


@pytest.mark.parametrize("needs_reference", [False, True])
def test_mixed_dtypes_are_promoted_even_under_autocast(device, monkeypatch, needs_reference):
    monkeypatch.setattr(_native, "needs_reference", lambda device: needs_reference)
    terms = ("source wide", "silu"), ("target mapped", "sigmoid")
    problem = Problem(random_edges(6, 6, 20), (6, 6), 8, "sum", *terms)
    floats = [x.to(device, torch.float32) for x in problem.floats]
    expected, upstream = with_gradients(problem.ours, floats)
    floats[1], floats[2] = floats[1].bfloat16(), floats[2].half()
    autocast = torch.autocast(device.type, torch.bfloat16)
    actual, _ = with_gradients(autocast(problem.ours), floats, upstream)
    assert [x.dtype for x in actual] == [torch.float32, *(x.dtype for x in floats)]
    torch.testing.assert_close(actual, [x.to(y) for x, y in zip(expected, actual, strict=True)])


def test_opcheck_on_every_call_that_forward_and_backward_make(device):
    problem = small_problems()[1]
    with Recorder() as recorder:
        with_gradients(problem.ours, [x.to(device) for x in problem.floats])
    calls = [(op, args) for op, args in recorder.calls if "sort" not in str(op)]
    assert len(calls) == 3
    for op, args in calls:
        torch.library.opcheck(op, [x.detach() if torch.is_tensor(x) else x for x in args])


def gated_layer(x, edge, edge_map, edge_index, rows):
    graph = ox.Adjacency(edge_index, x.size(0))
    gate = MessageTerm(x, x, edge, edge_map, "sigmoid")
    scores = edge_messages(MessageTerm(x, None, rows, edge_map), graph, gate=gate, heads=2)
    value = MessageTerm(x, None, edge, edge_map, "leaky_relu", 0.2)
    return aggregate_messages(value, graph, gate=gate, edge_weight=scores, normalize=1e-6)


def test_compiles_whole_with_the_graph_built_inside_and_then_other_sizes(device, compile_whole):
    compiled = compile_whole(gated_layer)
    for step, (nodes, count) in enumerate([(6, 11), (9, 20), (40, 700)]):
        floats = [on_grid(*shape).to(device) for shape in ((nodes, 4), (count, 3), (3, 4))]
        indices = random_edges(nodes, nodes, count), torch.randint(3, (count, 2))
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            assert_same_with_gradients(
                compiled, gated_layer, floats, *(x.to(device) for x in indices)
            )


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_reference_stands_in_on_other_devices(monkeypatch, ending):
    monkeypatch.setattr(_native, "needs_reference", lambda device: True)
    for choices in map(random.Random, range(6)):
        assert_matches(Problem.drawn(choices, random_edges(5, 9, 14), (5, 9), 6, ending), "cpu")


def test_changing_the_row_numbers_afterwards_does_not_reach_the_gradient(device):
    table, rows = torch.zeros(2, 1, device=device, requires_grad=True), torch.zeros(3, 1).int()
    rows, graph = rows.to(device), ox.Adjacency(random_edges(2, 2, 3), 2).to(device)
    out = aggregate_messages(MessageTerm(edge=rows, edge_map=table), graph)
    rows += 1
    out.sum().backward()
    assert_equal(table.grad, [[3], [0]])


X, ROWS = torch.ones(3, 4), torch.zeros(5, 1).long()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value": X}, TypeError, "value must be a MessageTerm, not Tensor"),
        ({"gate": MessageTerm()}, ValueError, "gate needs a source, a target or an edge"),
        ({"value": MessageTerm(X[0])}, ValueError, "value.source must have two dimensions"),
        ({"value": MessageTerm(X[:2])}, ValueError, r"value.source must have shape \[3, 4\]"),
        ({"gate": MessageTerm(None, X[:, :2])}, ValueError, r"gate.target must have shape \[3, 4"),
        ({"value": MessageTerm(X, edge=X)}, ValueError, r"value.edge must have shape \[5, 4\]"),
        ({"value": MessageTerm(X, edge=ROWS)}, TypeError, "value.edge must be float32"),
        ({"value": MessageTerm(X, edge_map=X)}, ValueError, "given without value.edge"),
        ({"gate": MessageTerm(X, X, ROWS / 1, X)}, ValueError, r"edge_map must have shape \[1, 4"),
        ({"gate": MessageTerm(X, X, ROWS[:, 0], X)}, ValueError, r"must have shape \[5, K\]"),
        ({"gate": MessageTerm(X, X, ROWS.bool(), X)}, TypeError, "must be int32 or int64"),
        ({"gate": MessageTerm(X, X, ROWS + 3, X)}, IndexError, "gate.edge holds 3, which is out"),
        ({"value": MessageTerm(X, X, ROWS - 1, X)}, IndexError, "value.edge holds -1"),
        ({"value": MessageTerm(X, activation="")}, ValueError, "activation must be one of"),
        ({"value": MessageTerm(X, negative_slope=torch.nan)}, ValueError, "slope must be finite"),
        ({"graph": ox.Complete.from_sizes([3])}, TypeError, "graph must be an Adjacency, not"),
        ({"reduce": "none"}, ValueError, "reduce must be one of sum, "),
        ({"edge_weight": torch.ones(4)}, ValueError, r"edge_weight must have shape \[5\]"),
        ({"edge_weight": torch.ones(5, 3)}, ValueError, "divide the 4 channels, not 3"),
        ({"normalize": 1e-6}, ValueError, "normalize needs a gate"),
        ({"heads": 0}, ValueError, "heads must be positive"),
        ({"heads": 2.0}, TypeError, "heads must be an integer"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    op = edge_messages if "heads" in change else aggregate_messages
    call = partial(op, value=MessageTerm(X), graph=ox.Adjacency(random_edges(3, 3, 5), 3))
    with pytest.raises(error, match=message):
        call(**change)
