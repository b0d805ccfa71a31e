"""The registered ops and the binary name the argument that is wrong."""

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext import _native

from support import Recorder, by_name, random_edges

OPS = torch.ops.oversquash_ext
NO_TIES = (None, None, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.ones(3, 2, 16)}, "another width"),
        ({"key": torch.ones(2, 2, 8)}, "one row for each node"),
        ({"value": torch.ones(3, 2, 4)}, "multiple of 8"),
        ({"weight": None}, "weight must be a tensor"),
        ({"bias": torch.ones(3, 2)}, "bias has the wrong shape"),
        ({"settings_score": "cosine"}, "unknown score"),
        ({"settings_dropout": 0.5}, "seed must be two words"),
        ({"settings_loops": 4}, "loops exceeds"),
        ({"graph_edge_by_target": torch.zeros(1, dtype=torch.int32)}, "as long as index"),
    ],
)
def test_the_attention_op_checks_each_argument(change, message):
    x, graph = torch.ones(3, 2, 8), ox.Adjacency(random_edges(3, 3, 4), 3)
    with Recorder() as recorder:
        ox.ops.gatv2_attention(x, x, x[0], graph)
    ((op, arguments),) = recorder.calls
    with pytest.raises((TypeError, ValueError), match=message):
        op(**by_name(op, arguments) | change)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_offsets_that_step_down_are_refused():
    csr = (ints(0, 2, 1, 2), ints(0, 0), None, None, ints(0, 0), None)
    with pytest.raises(ValueError, match="offsets must climb"):
        OPS.aggregate(torch.ones(2, 1), None, "sum", False, *csr, *NO_TIES)


def storage_freed():
    x = torch.ones(3, 4)
    x.untyped_storage().resize_(0)
    return x


# Lambdas, because pytest would read a tensor without storage to print it.
@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("out", lambda: torch.ones(1, 4), "one row for each node"),
        ("out", lambda: torch.ones(2, 3), "another width"),
        ("out", lambda: torch.ones(2, 4).half(), "another dtype"),
        ("out", lambda: torch.ones(1, 4).expand(2, 4), "overlapping"),
        ("x", lambda: torch.ones(3), "number of dimensions"),
        ("x", lambda: torch.ones(4, 3).T, "contiguous"),
        ("x", lambda: torch.ones(3, 4).int(), "floating point"),
        ("x", lambda: torch.ones(3, 4).bool(), "unsupported dtype"),
        ("x", lambda: torch.ones(0, 4), "edges but no nodes"),
        ("x", lambda: torch.ones(3, 4, device="meta"), "CPU or a CUDA device"),
        ("x", lambda: torch.ones(1, 4).expand(2**31, 4), "exceeds"),
        (
            "x",
            lambda: torch.frombuffer(bytearray(49), dtype=torch.float32, offset=1).view(3, 4),
            "aligned",
        ),
        ("x", storage_freed, "no storage"),
        ("x", lambda: 1234, "must be a tensor"),
        ("weight", lambda: torch.ones(1), "one value for each edge"),
        ("weight", lambda: torch.ones(2).double(), "float32 otherwise"),
        ("csr", lambda: (ints(), ints(0, 1), ints(0, 1)), "must not be empty"),
        ("csr", lambda: (ints(0, 1, 2).float(), ints(0, 1), ints(0, 1)), "must be int32"),
        ("csr", lambda: (ints(0, 1, 2), ints(0, 1), ints(0)), "as long as index"),
        ("csr", lambda: (ints(0, 1, 2), ints(0, 1), None), "numbers its edges"),
        ("csr", lambda: (ints(0, 1, 2), None, None), "ptr, index, edge"),
        ("reduce", lambda: "median", "unknown reduction"),
        ("reduce", lambda: "tied", "tie_x must be a tensor"),
    ],
)
def test_the_binary_checks_each_argument(name, make, message):
    arguments = {
        "out": torch.ones(2, 4),
        "x": torch.ones(3, 4),
        "weight": torch.ones(2),
        "csr": (ints(0, 1, 2), ints(0, 1), ints(0, 1)),
        "reduce": "sum",
    }
    _native.binary.aggregate(*arguments.values(), False, None, NO_TIES)
    with pytest.raises((TypeError, ValueError), match=message):
        _native.binary.aggregate(*{**arguments, name: make()}.values(), False, None, NO_TIES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ints(0, 0), ints(0), None, ints(1), None), "out of range"),
        ((ints(0), ints(0), None, ints(0), None), "out of range"),
        ((ints(0, 0), ints(), None, ints(0), None), "as long as keys"),
        ((ints(0, 0), ints(0), None, ints(0), ints(0)), "as long as keys"),
    ],
)
def test_the_counting_sort_checks_each_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        _native.binary.counting_sort(*arguments)
