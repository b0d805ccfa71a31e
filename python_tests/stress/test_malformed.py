"""Every registered op, handed arrays that no graph would hold.

An access out of bounds shows where these run under the sanitizers: see ../simulator.
"""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from oversquash_ext.graph import _sorting

from every_op import OPS, sound_calls
from support import (
    SIMULATED,
    fewer_examples,
)

# These index with torch's own ops, whose failed checks end a GPU's context.
IN_PLAIN_TORCH = [
    "all_pairs",
    "attend_second_order",
    "typed_linear",
    "typed_outer",
    "typed_scatter",
]
ONLY_COMPARE = ["checked_batch", "edges_of_type", "unique_keys", "checked_blocks", "real_nodes"]
REFUSALS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)
OUT_OF_RANGE = [-1, 2**31 - 1, -(2**31), 10_000]


class Op:
    """A registered op, and the arguments of some sound calls."""

    def __init__(self, name, device):
        self.name, self.calls = name, sound_calls(device)[name]
        assert self.calls, f"use_every_op must call {name}"

    def __call__(self, arguments):
        return tree_leaves(getattr(torch.ops.oversquash_ext, self.name)(*arguments.values()))

    def __repr__(self):
        return self.name


@pytest.fixture(params=OPS)
def op(request, backend, gat_method, monkeypatch):
    name = request.param
    if name in IN_PLAIN_TORCH and backend.type == "cuda":
        pytest.skip("torch's own checks end a GPU's context")
    gat_method("sort")
    if SIMULATED:
        monkeypatch.setattr(_sorting, "has_cuda_kernels", lambda index: True)
    return Op(name, backend)


def index_arrays(arguments):
    return [
        name
        for name, x in arguments.items()
        if torch.is_tensor(x) and not x.is_floating_point() and x.numel() and name != "seed"
    ]


def with_entry(array, place, value):
    changed = array.clone(memory_format=torch.contiguous_format)
    changed.view(-1)[place] = value
    return changed


def assert_identical(actual, expected, message=None):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=message)


def test_on_the_cpu_an_entry_out_of_range_is_refused_unless_it_is_never_read(op, backend):
    if SIMULATED or backend.type == "cuda":
        pytest.skip("CUDA kernels clamp, and do not raise")
    if op.name in ONLY_COMPARE:
        pytest.skip("its entries are labels, and no indices")
    refused = 0
    for arguments in op.calls:
        expected = op(arguments)
        for name in index_arrays(arguments):
            array = arguments[name]
            for place, value in zip([0, array.numel() // 2, -1], OUT_OF_RANGE, strict=False):
                try:
                    actual = op({**arguments, name: with_entry(array, place, value)})
                except REFUSALS:
                    refused += 1
                else:
                    assert_identical(actual, expected, f"{name}[{place}] = {value} went unnoticed")
    assert refused > 0


def some_entries(array, value):
    return with_entry(array, torch.randint(array.numel(), (3,)), value)


def up_to(array, bound):
    return torch.randint_like(array, max(int(bound), 1))


# Many of these stay in range, so they pass the CPU's checks and reach its kernels.
WRONG_VALUES = {
    **{f"some {value}": functools.partial(some_entries, value=value) for value in OUT_OF_RANGE},
    "one past the end": lambda array: some_entries(array, array.max() + 1),
    "zeros": torch.zeros_like,
    "the greatest throughout": lambda array: torch.full_like(array, array.max()),
    "reversed": lambda array: array.flip(-1),
    "random": lambda array: up_to(array, array.max() + 1),
    "other offsets": lambda array: with_entry(
        with_entry(up_to(array, array.max() + 1).sort().values, 0, 0), -1, array.max()
    ),
    "all in the last row": lambda array: with_entry(torch.zeros_like(array), -1, array.max()),
    "saw": lambda array: up_to(array, 2) * array.max(),
}
WRONG_SHAPES = {
    "shorter": lambda x: x[:-1].clone(),
    "longer": lambda x: torch.cat([x, x[-1:]]),
    "empty": lambda x: x[:0].clone(),
    "narrower": lambda x: x[..., :-1].clone(),
    "one more dimension": lambda x: x[None],
    "one dimension less": lambda x: x.sum(0, dtype=x.dtype),
    "expanded": lambda x: x[:1].clone().expand_as(x),
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "narrower type": lambda x: x.half() if x.is_floating_point() else x.short(),
    "wider type": lambda x: x.double() if x.is_floating_point() else x.long(),
    "none": lambda x: None,
}


def damaged(data, arguments):
    """Up to two arrays get wrong values. At times one argument also gets a wrong shape or size."""
    changed = dict(arguments)
    names = st.lists(st.sampled_from(index_arrays(arguments)), min_size=1, max_size=2, unique=True)
    for name in data.draw(names):
        changed[name] = WRONG_VALUES[data.draw(st.sampled_from(list(WRONG_VALUES)))](changed[name])
    if data.draw(st.sampled_from([False, False, True])):
        names = [name for name, x in arguments.items() if torch.is_tensor(x) or type(x) is int]
        name = data.draw(st.sampled_from(names))
        if torch.is_tensor(changed[name]):
            damage = WRONG_SHAPES[data.draw(st.sampled_from(list(WRONG_SHAPES)))]
            changed[name] = damage(changed[name])
        else:
            changed[name] = data.draw(st.sampled_from([-1, 0, 1, 12, 13]))
    return changed


def refusal(op, arguments):
    try:
        op(arguments)
    except REFUSALS as error:
        return str(error)
    return ""


@fewer_examples(2)
@given(data=st.data(), seed=st.integers(0, 2**20))
def test_no_damage_crashes_or_changes_an_input(op, data, seed):
    torch.manual_seed(seed)
    arguments = damaged(data, op.calls[data.draw(st.integers(0, len(op.calls) - 1))])
    inputs = [x for x in arguments.values() if torch.is_tensor(x)]
    before = [x.clone() for x in inputs]
    assert "CUDA error" not in refusal(op, arguments)
    assert_identical(inputs, before)  # On a GPU this also waits for any fault.
