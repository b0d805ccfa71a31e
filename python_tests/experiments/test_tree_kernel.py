"""The CPU kernel for a whole layer, which serves the paper's width."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from oversquash_ext import _native
from oversquash_ext.experiments.tree._config import TYPES, preset
from oversquash_ext.experiments.tree._task import TreeTask

from plain_tree import assert_same_as_plain

CPU = torch.device("cpu")
each_type = pytest.mark.parametrize("type", TYPES)


@pytest.fixture
def calls(monkeypatch):
    made, kernel = [], _native.binary.tree_layer
    monkeypatch.setattr(_native.binary, "tree_layer", lambda *a: made.append(kernel(*a)))
    return made


@each_type
def test_each_build_agrees_with_pyg(backend, calls, type):
    # The batches are planned example by example, with rows to skip, and without.
    assert_same_as_plain(preset("smoke", type, 3), backend, [2, 5, 21])
    assert len(calls) == (12 if type == "gin" else 24) * (backend == CPU)


@pytest.mark.parametrize(
    "changes", [{"chain": True}, {"fa": "all"}, {"fa": "root", "unroll": True}, {"num_layers": 2}]
)
@each_type
def test_other_shapes_agree_with_pyg(calls, type, changes):
    assert_same_as_plain(preset("smoke", type, 3, **changes), CPU, [2, 7])
    assert calls


def gradients(task, examples):
    logits = task.model(task.plan(examples))
    loss = cross_entropy(logits, task.data.labels(examples))
    return logits, *torch.autograd.grad(loss, [*task.model.parameters()])


@each_type
def test_many_rows_in_float32_agree_with_separate_ops_in_float64(backend, type):
    if backend.type != "cpu":
        pytest.skip("only the CPU has this kernel")
    config = preset("paper", type, 4, max_permutations=100)
    ours, other = TreeTask(config, backend), TreeTask(config, backend)
    other.model.double()._fused = None
    examples = ours.data.train[::9]
    for own, expected in zip(gradients(ours, examples), gradients(other, examples), strict=True):
        assert (own - expected).norm() <= 1e-3 * expected.norm() + 1e-7


def test_a_second_forward_pass_leaves_the_first_ones_memory_alone():
    task = TreeTask(preset("smoke", "gin", 3), CPU)
    examples, others = task.data.train.chunk(2)
    expected = gradients(task, examples)
    logits = task.model(task.plan(examples))
    gradients(task, others)
    loss = cross_entropy(logits, task.data.labels(examples))
    found = logits, *torch.autograd.grad(loss, [*task.model.parameters()])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    del expected, logits, loss, found
    for _ in range(3):
        gradients(task, examples)
    assert len(task.model._fused._spare) == 3  # As many as were in use at once.


def call(type, x, sources, counts=None):
    rows, size = len(sources) // 3, {"gcn": 35, "gat": 37, "gin": 72, "ggnn": 198}[type]
    generator = torch.Generator().manual_seed(0)
    parameters, grad = (torch.randn(count, 32, generator=generator) for count in (size, rows))
    results = torch.empty(rows, 32), torch.empty_like(x), torch.empty_like(parameters)
    shared = torch.empty(2 * rows, 32), torch.empty(4, 32), x, parameters, sources, counts, 9, type
    _native.binary.tree_layer(results[0], *shared)
    _native.binary.tree_layer_backward(*results[1:], grad, *shared)
    return results


@each_type
def test_threads_do_not_change_the_result(set_threads, type):
    x, counts, results = torch.randn(700, 32), torch.randint(3, (5000,)).float(), []
    sources = torch.randint(-1, 700, (15000,), dtype=torch.int32)
    for threads in (1, 3):
        set_threads(threads)
        results.append(call(type, x, sources, counts))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each_type
def test_nan_reaches_the_parent(type):
    x = torch.randn(3, 32).index_fill(0, torch.tensor(2), torch.nan)
    assert call(type, x, torch.arange(3, dtype=torch.int32))[0].isnan().all()


@pytest.mark.parametrize(
    ("width", "sources", "message"),
    [
        (32, [0, 1, 2], "sources must be rows of x"),
        (32, [0, -2, 1], "sources must be rows of x"),
        (32, [0, 1], "sources must be rows of three"),
        (16, [0, 1, 1], "x must have rows of width 32"),
    ],
)
def test_bad_arrays(width, sources, message):
    with pytest.raises(ValueError, match=message):
        call("gcn", torch.zeros(2, width), torch.tensor(sources, dtype=torch.int32))
