"""Slow, plain answers that share no code with the package, and helpers to compare against them."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from oversquash_ext import _native, ops

ROOT = Path(__file__).resolve().parent.parent
SIMULATED = "reverse" in _native.binary.build_info()["instruction_sets"]
REDUCTIONS = ["sum", "mean", "max", "min"]
FLOAT_TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def real_data(name):
    folder = os.environ.get("OVERSQUASH_DATA")
    if not folder:
        pytest.skip("OVERSQUASH_DATA is not set")
    return Path(folder) / name


def run_python(*arguments, **variables):
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


def fewer_examples(divisor):
    """For a costly property test: a share of the profile's examples, and no shrinking."""
    count = max(hypothesis.settings().max_examples // divisor, 1)
    return hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate])


def each_op(graphs):
    """Every public op on each graph, as functions that keep the shape of an x [N, H, C]."""

    def scatter(x, graph):
        index = graph.batch if hasattr(graph, "batch") else graph.edge_index[1, : len(x)]
        return ops.scatter(x, index, 0, dim_size=len(x), reduce="mean")

    def messages(x, graph):
        term = ops.MessageTerm(x.flatten(1), x.flatten(1), activation="relu")
        return ops.aggregate_messages(term, graph, "softmax").view_as(x)

    functions = [
        scatter,
        lambda x, graph: ops.aggregate(x, graph),
        lambda x, graph: ops.aggregate(x, graph, "max"),
        lambda x, graph: ops.film_sum(*[x.flatten(1)] * 3, graph).view_as(x),
        lambda x, graph: ops.gat_attention(x, x[..., 0], x[..., 1], graph),
        lambda x, graph: ops.gatv2_attention(x, x, x[0], graph),
        lambda x, graph: ops.dot_attention(x, x, x, graph),
    ]
    listed = [functools.partial(messages, graph=g) for g in graphs if not hasattr(g, "batch")]
    return [functools.partial(op, graph=graph) for graph in graphs for op in functions] + listed


def complete_edges(batch, self_pairs=True):
    pairs = batch[:, None] == batch[None, :]
    if not self_pairs:
        pairs.fill_diagonal_(False)
    return pairs.nonzero().T


def edges_between(source_batch, target_batch):
    """Sorted by target, then by source."""
    return (target_batch[:, None] == source_batch).nonzero().T.flip(0)


def random_edges(sources, targets, count):
    return torch.stack([torch.randint(sources, (count,)), torch.randint(targets, (count,))])


def shuffled_batch(sizes):
    batch = torch.repeat_interleave(torch.tensor(sizes, dtype=torch.int64))
    return batch[torch.randperm(len(batch))]


def aggregate_by_loop(x, edge_index, num_targets, reduce, weight=None):
    """One target at a time. torch.amax shares the gradient equally among ties."""
    messages = x[edge_index[0]]
    if weight is not None:
        messages = messages * weight.view(-1, *[1] * (x.dim() - 1))
    reducer = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce]
    rows = messages[edge_index[1].argsort()].split(
        edge_index[1].bincount(minlength=num_targets).tolist()
    )
    if not rows:
        return messages
    return torch.stack([reducer(row, 0) if len(row) else row.sum(0) for row in rows])


def with_gradients(function, inputs, upstream=None):
    """The output and its gradient for each input, then the upstream gradient that was used."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    upstream = torch.randn(out.shape).to(out) if upstream is None else upstream.to(out)
    return [out, *torch.autograd.grad(out, leaves, upstream)], upstream


def assert_matches_float64(ours, plain, inputs, device, upstream=None, *, floor=16, widen=True):
    """Holds `ours` to `plain` in float64, in its output and its gradients. Returns those.

    It allows one rounding to the inputs' dtype, four times the error of `plain` itself in float32,
    and `floor` roundings of a sum, since `plain` may happen to be exact. A `plain` that is not to
    `widen` 16-bit inputs gets them as they are, and rounds where the kernel has to.
    """
    dtype = inputs[0].dtype
    eps, summing = (torch.finfo(x).eps for x in (dtype, torch.promote_types(dtype, torch.float32)))
    got, upstream = with_gradients(ours, [x.to(device) for x in inputs], upstream)

    @functools.cache
    def plainly(dtype):
        results, _ = with_gradients(plain, [x.to(dtype) for x in inputs], upstream)
        return [result.detach().double().cpu() for result in results]

    for place, (result, exact) in enumerate(zip(got, plainly(torch.float64), strict=True)):
        assert (result.dtype, result.shape) == (dtype, exact.shape)
        if exact.numel() == 0:
            continue
        actual, allowed = (
            result.detach().double().cpu(),
            floor * summing * max(exact.abs().max(), 2),
        )
        # Beyond the dtype's range a result must be infinite.
        exact = exact.where(exact.to(dtype).isfinite(), exact * torch.inf)
        if not torch.allclose(actual, exact, rtol=eps, atol=float(allowed)):
            peer = plainly(torch.float32 if widen or dtype.itemsize > 2 else dtype)[place]
            error = (peer - exact).nan_to_num(0, 0, 0).abs().max()
            allowed += 4 * error * summing / torch.finfo(torch.float32).eps  # Float64 errs less.
            torch.testing.assert_close(actual, exact, rtol=eps, atol=float(allowed))
    return got


def assert_same_with_gradients(ours, theirs, floats, *rest):
    expected, upstream = with_gradients(lambda *leaves: theirs(*leaves, *rest), floats)
    actual, _ = with_gradients(lambda *leaves: ours(*leaves, *rest), floats, upstream)
    torch.testing.assert_close(actual, expected)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "oversquash_ext":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def by_name(op, arguments):
    return {own.name: value for own, value in zip(op._schema.arguments, arguments, strict=True)}


def assert_equal(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype, device=actual.device)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_training_step(ours, theirs, run_ours, run_theirs, x):
    """Two modules with equal keys agree in output, and in every gradient and buffer."""
    ours.zero_grad()
    theirs.zero_grad()
    results, upstream = [], None
    for module, run in ((ours, run_ours), (theirs, run_theirs)):
        leaf = x.detach().requires_grad_()
        out = run(leaf)
        upstream = torch.randn_like(out) if upstream is None else upstream
        out.backward(upstream)
        grads = {name: parameter.grad for name, parameter in module.named_parameters()}
        results.append((out, leaf.grad, grads, dict(module.named_buffers())))
    torch.testing.assert_close(*results)


def randomized(module):
    """Biases start at zero, which would hide their mishandling."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return module.double()


# Each layer with each of its options. Every one takes five channels.
LAYERS = [
    ("GCNConv", {}),
    ("GCNConv", {"improved": True, "bias": False}),
    ("GCNConv", {"add_self_loops": False}),
    ("GCNConv", {"normalize": False, "bias": False}),
    ("GCNConv", {"aggr": "max"}),
    ("GCNConv", {"aggr": "mean", "add_self_loops": False}),
    ("GINConv", {}),
    ("GINConv", {"eps": 0.3, "train_eps": True, "aggr": "max"}),
    ("SAGEConv", {}),
    ("SAGEConv", {"aggr": "sum", "normalize": True, "project": True}),
    ("SAGEConv", {"aggr": "min", "root_weight": False, "bias": False}),
    ("GraphConv", {}),
    ("GraphConv", {"aggr": "max", "bias": False, "flow": "target_to_source"}),
    ("GatedGraphConv", {}),
    ("GatedGraphConv", {"aggr": "mean", "bias": False}),
    ("GatedGraphConv", {"aggr": "max"}),
    ("GATConv", {}),
    ("GATConv", {"heads": 3, "residual": True, "negative_slope": 0.5, "edge_dim": 2}),
    ("GATConv", {"heads": 2, "concat": False, "add_self_loops": False, "bias": False}),
    ("GATv2Conv", {}),
    ("GATv2Conv", {"heads": 3, "residual": True, "negative_slope": 0.5, "share_weights": True}),
    ("GATv2Conv", {"heads": 2, "concat": False, "add_self_loops": False, "bias": False}),
    ("TransformerConv", {}),
    ("TransformerConv", {"heads": 3, "beta": True, "concat": False}),
    ("TransformerConv", {"heads": 2, "root_weight": False, "bias": False}),
]


def make_layer(package, name, options):
    if name == "GINConv":
        nn = torch.nn
        arguments = [nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 6))]
    else:
        arguments = [6, 2] if name == "GatedGraphConv" else [5, 6]
    return getattr(package, name)(*arguments, **options)
