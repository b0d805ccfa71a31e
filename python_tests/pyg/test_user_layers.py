"""Layers as people write them, changed by one line, against the untouched layer on listed edges."""

import copy

import pytest
import torch

import oversquash_ext as ox

from support import randomized
from user_layers import HELD_OUT, LAYERS, Model, explicit_pairs, tiny_problem

pytestmark = pytest.mark.usefixtures("always_lazy")

WIDTHS = 8, 3
CASES = LAYERS | {f"held_out {name}": case for name, case in HELD_OUT.items()}
VARIANTS = {"pairs": {}, "no self pairs": {"self_pairs": False}, "kept": {"keep_edges": True}}
each_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


def each_case(wanted=lambda case: True):
    chosen = {name: case for name, case in CASES.items() if wanted(case)}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


def twins(case, with_edges=False):
    """Dropout draws from another stream when it is fused, so those layers are evaluated."""
    plain = randomized(Model(case, *WIDTHS, with_edges)).train(not case.has_dropout)
    return copy.deepcopy(plain), plain


def weighed(tensors):
    """A number that tells every element of every tensor apart."""
    waves = (torch.arange(1, own.numel() + 1).to(own).sin().view(own.shape) for own in tensors)
    return sum((own * wave).sum() for own, wave in zip(tensors, waves, strict=True))


def step(model, problem, pairs=None, order=1):
    """Outputs, derivatives and buffers by name. `pairs` has the options of pairs to list."""
    problem, leaves = problem.with_leaves()
    leaves |= dict(model.named_parameters())
    values = model(*(problem if pairs is None else explicit_pairs(problem, **pairs)))
    results = {"outputs": values}
    for done in range(1, order + 1):
        values = torch.autograd.grad(
            weighed(values),
            list(leaves.values()),
            create_graph=done < order,
            materialize_grads=True,
        )
        results[f"derivative {done}"] = dict(zip(leaves, values, strict=True))
    return results | {"buffers": dict(model.named_buffers())}


def assert_same_step(model, plain, pairs=None, order=1, device="cpu"):
    problem = tiny_problem(*WIDTHS)
    problem, model, plain = (
        problem._make(own.to(device) for own in problem),
        model.to(device),
        plain.to(device),
    )
    expected = step(plain, problem, pairs, order)
    torch.testing.assert_close(step(model, problem, None, order), expected)


@each_variant
@each_case()
def test_fully_adjacent_is_exact_and_lists_no_pair(case, options):
    model, plain = twins(case)
    assert_same_step(ox.fully_adjacent(model, "layer", max_pairs=0, **options), plain, options)


@each_variant
@each_case(lambda case: case.edge_outputs)
def test_edge_outputs_of_all_pairs_are_right_when_read(case, options):
    model, plain = twins(case, with_edges=True)
    assert_same_step(ox.fully_adjacent(model, "layer", **options), plain, options)


@each_case(lambda case: case.twice_differentiable)
def test_fully_adjacent_has_second_derivatives(case):
    model, plain = twins(case)
    assert_same_step(ox.fully_adjacent(model, "layer"), plain, {}, order=2)


@each_case(lambda case: case.has_dropout)
def test_dropout_on_all_pairs_draws_anew_and_lists_no_pair(case):
    model = ox.fully_adjacent(twins(case)[0].train(), "layer", max_pairs=0)
    problem = tiny_problem(*WIDTHS)
    first, second = step(model, problem), step(model, problem)
    assert not torch.allclose(first["outputs"][0], second["outputs"][0])
    assert all(grad.isfinite().all() for grad in first["derivative 1"].values())


@pytest.mark.gpu
@each_case()
def test_on_a_gpu(case):
    """Kept edges take the routes of real edges and of pairs at once."""
    model, plain = twins(case)
    model = ox.fully_adjacent(model, "layer", max_pairs=0, keep_edges=True)
    assert_same_step(model, plain, {"keep_edges": True}, device="cuda")
    assert_same_step(ox.accelerate(ox.restore(model)), plain, device="cuda")


@each_case()
def test_accelerate_changes_no_result(case):
    model, plain = twins(case)
    assert_same_step(ox.accelerate(model), plain)
    assert "lowered" in ox.explain(model)


@each_case(lambda case: case.twice_differentiable)
def test_accelerate_has_second_derivatives(case):
    model, plain = twins(case)
    assert_same_step(ox.accelerate(model), plain, order=2)


@each_case(lambda case: case.edge_outputs)
def test_edge_outputs_of_real_edges_are_right_when_read(case):
    model, plain = twins(case, with_edges=True)
    assert_same_step(ox.accelerate(model), plain)
