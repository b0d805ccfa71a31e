"""Sizes above the limits in docs/api.md are refused before anything large is allocated."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import oversquash_ext as ox

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")

MOST = 2**31 - 2
EDGE = torch.zeros(2, 1, dtype=torch.int64)


@pytest.fixture
def little_memory(set_threads):
    """Inside it, an allocation above 256 MB fails at once."""
    set_threads(1)  # New threads would each reserve address space.

    @contextlib.contextmanager
    def limited():
        before = resource.getrlimit(resource.RLIMIT_AS)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)

    return limited


def zeros(*shape, dtype=torch.int64):
    """Takes no memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


def floats(*shape):
    return zeros(*shape, dtype=torch.float32)


def one_graph(nodes):
    return ox.Complete.from_sizes([nodes])


def differentiate_twice(op, *shape):
    x = torch.ones(shape, requires_grad=True)
    (grad,) = torch.autograd.grad(op(x, x, x, one_graph(len(x))).sum(), x, create_graph=True)
    grad.sum().backward()


TOO_LARGE = {
    "nodes": lambda: ox.Adjacency(EDGE, MOST + 1),
    "nodes beyond 64 bits": lambda: ox.Adjacency(EDGE, 2**70),
    "sources": lambda: ox.Adjacency(EDGE, (MOST + 1, MOST)),
    "targets": lambda: ox.Adjacency(EDGE, (MOST, MOST + 1)),
    "edges": lambda: ox.Adjacency(zeros(2, MOST + 1), 1),
    "typed edges": lambda: ox.Adjacency(zeros(2, MOST + 1), 1, edge_type=zeros(MOST + 1)),
    "types": lambda: ox.Adjacency(EDGE, 1, edge_type=EDGE[0], num_types=MOST + 1),
    "a type": lambda: ox.Adjacency(EDGE, 1, edge_type=EDGE[0] + MOST),
    "batch": lambda: ox.Complete(zeros(MOST + 1)),
    "graphs": lambda: ox.Complete(EDGE[0], MOST + 1),
    "a graph's number": lambda: ox.Complete(EDGE[0] + MOST),
    "a size": lambda: one_graph(MOST + 1),
    "a size beyond 64 bits": lambda: one_graph(2**70),
    "the sum of sizes": lambda: ox.Complete.from_sizes([2**30, 2**30]),
    "the number of sizes": lambda: ox.Complete.from_sizes(zeros(MOST + 1)),
    "mask": lambda: ox.Complete.from_mask(torch.tensor(True).expand(2**16, 2**15)),
    "pairs into targets": lambda: one_graph(50_000).into(torch.arange(50_000)),
    "sampled pairs": lambda: one_graph(100_000).sample(0.5, seed=0),
    "scattered rows": lambda: ox.ops.scatter(floats(MOST + 1), zeros(MOST + 1)),
    "dim_size": lambda: ox.ops.scatter(floats(1), EDGE[0], dim_size=MOST + 1),
    "a segment's number": lambda: ox.ops.scatter(floats(1), EDGE[0] + MOST),
    "scattered elements": lambda: ox.ops.scatter(
        floats(2**16, 2**15), torch.arange(2**15).expand(2**16, -1), 0
    ),
    "elements of a scatter's result": lambda: ox.ops.scatter(
        floats(1, 4), torch.arange(4)[None], 0, dim_size=2**29
    ),
    "width": lambda: ox.ops.aggregate(floats(1, MOST + 1), one_graph(1)),
    "width over edges": lambda: ox.ops.aggregate(floats(1, 2**16, 2**15), ox.Adjacency(EDGE, 1)),
    "scattered width": lambda: ox.ops.scatter(floats(1, MOST + 1), EDGE[0], 0),
    "width of heads": lambda: ox.ops.dot_attention(*[floats(1, 2**16, 2**15)] * 3, one_graph(1)),
    "width of messages": lambda: ox.ops.film_sum(*[floats(1, MOST + 1)] * 3, one_graph(1)),
    "second derivatives of film_sum": lambda: differentiate_twice(ox.ops.film_sum, 4097, 8),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_refused_with_the_limit_named(little_memory, name):
    limit = "134,217,728" if name.startswith("second") else "2,?147,?483,?646"
    with pytest.raises((IndexError, ValueError), match=limit), little_memory():
        TOO_LARGE[name]()


@pytest.mark.parametrize(
    "build",
    [
        lambda: ox.Adjacency(EDGE, MOST),
        lambda: ox.Adjacency(zeros(2, MOST), 1),
        lambda: ox.Complete(EDGE[0], MOST),
        lambda: one_graph(MOST),
    ],
    ids=["nodes", "edges", "graphs", "a size"],
)
def test_the_limit_itself_gets_as_far_as_allocating(little_memory, build):
    with pytest.raises(RuntimeError, match="allocate"), little_memory():
        build()
