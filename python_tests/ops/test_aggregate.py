"""`aggregate` and its reference against a float64 loop over explicit edges."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oversquash_ext as ox
from oversquash_ext import reference

from support import (
    FLOAT_TYPES,
    REDUCTIONS,
    aggregate_by_loop,
    assert_equal,
    assert_matches_float64,
    complete_edges,
    random_edges,
    shuffled_batch,
)

# Around every tile size: 1, 4, 16, 64 and 128 channels on the CPU; 32 lanes of 16 bytes on CUDA.
WIDTHS = [1, 2, 3, 4, 7, 8, 16, 17, 32, 33, 64, 100, 128, 136, 264]
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "sliced columns": lambda x: torch.cat([x[:, :1], x], 1)[:, 1:],
    "every other row": lambda x: x.repeat_interleave(2, 0)[::2],
}
cases = {
    "width": st.sampled_from(WIDTHS),
    "dtype": st.sampled_from(FLOAT_TYPES),
    "layout": st.sampled_from(list(LAYOUTS)),
    "tied": st.booleans(),
    "seed": st.integers(0, 999),
}


def draw(shape, dtype, tied):
    return (torch.randint(-2, 3, shape) if tied else torch.randn(shape)).to(dtype)


def check_edges(aggregate, device, edge_index, sizes, reduce, inputs, layout="contiguous"):
    graph = ox.Adjacency(edge_index.to(device), sizes)
    assert_matches_float64(
        lambda x, *weight: aggregate(LAYOUTS[layout](x), graph, reduce, *weight),
        lambda x, *weight: aggregate_by_loop(x, edge_index, sizes[1], reduce, *weight),
        inputs,
        device,
    )


def check_all_pairs(aggregate, device, batch, self_pairs, reduce, x, layout="contiguous"):
    graph = ox.Complete(batch.to(device), self_pairs=self_pairs)
    assert_matches_float64(
        lambda x: aggregate(LAYOUTS[layout](x), graph, reduce),
        lambda x: aggregate_by_loop(x, complete_edges(batch, self_pairs), len(batch), reduce),
        [x],
        device,
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
@given(
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    count=st.sampled_from([0, 1, 7, 40, 300]),
    weighted=st.booleans(),
    **cases,
)
def test_over_edges(backend, reduce, sizes, count, weighted, width, dtype, layout, tied, seed):
    torch.manual_seed(seed)
    inputs = [draw((sizes[0], width), dtype, tied), draw((count,), dtype, tied)][: 1 + weighted]
    edge_index = random_edges(*sizes, count)
    check_edges(ox.ops.aggregate, backend, edge_index, sizes, reduce, inputs, layout)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@given(
    sizes=st.lists(st.integers(0, 12), min_size=1, max_size=5), self_pairs=st.booleans(), **cases
)
def test_over_all_pairs(backend, reduce, sizes, self_pairs, width, dtype, layout, tied, seed):
    torch.manual_seed(seed)
    x = draw((sum(sizes), width), dtype, tied)
    check_all_pairs(ox.ops.aggregate, backend, shuffled_batch(sizes), self_pairs, reduce, x, layout)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("width", [1, 12, 136])
def test_rows_on_both_sides_of_a_split(backend, reduce, width):
    target = shuffled_batch([255, 0, 256, 257, 3, 0, 512, 1, 1100, 513, 511])
    edge_index = torch.stack([torch.randint(7, target.shape), target])
    inputs = [torch.randn(7, width), torch.randn(len(target))]
    check_edges(ox.ops.aggregate, backend, edge_index, (7, 12), reduce, inputs)


@pytest.mark.parametrize("width", [1, 12, 136])
def test_long_rows_among_short_ones(backend, width):
    """On a GPU, a block takes these together, after its short rows."""
    degrees = torch.randint(3, (300,))
    degrees[[0, 1, 31, 32, 33, 150, 255, 256, 299]] = torch.tensor(
        [33, 32, 257, 65, 40, 511] + [300] * 3
    )
    target = shuffled_batch(degrees.tolist())
    edge_index = torch.stack([torch.randint(7, target.shape), target])
    inputs = [torch.randn(7, width), torch.randn(len(target))]
    check_edges(ox.ops.aggregate, backend, edge_index, (7, 300), "mean", inputs)


def test_more_splits_than_a_gpu_has_counters_for(backend):
    """So wide a row leaves two counters for each stripe of its channels, and the splits grow."""
    x = torch.randint(5, (3, 32 * 1366 + 1)).float()
    edge_index = torch.stack([torch.arange(1030) % 3, torch.zeros(1030, dtype=torch.int64)])
    out = ox.ops.aggregate(x.to(backend), ox.Adjacency(edge_index, (3, 1)).to(backend))
    assert_equal(out, edge_index[0].bincount().float()[None] @ x)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_graphs_on_both_sides_of_a_split(backend, reduce, self_pairs):
    batch = shuffled_batch([1, 256, 0, 530, 2])
    x = draw((len(batch), 4), torch.float32, tied=reduce == "min")
    check_all_pairs(ox.ops.aggregate, backend, batch, self_pairs, reduce, x)


def test_a_hub_among_many_rows_without_edges(backend):
    edge_index = torch.tensor([[0] * 601, [1500] * 600 + [2999]], device=backend)
    weight = torch.ones(601, device=backend, requires_grad=True)
    out = ox.ops.aggregate(weight.new_ones(1), ox.Adjacency(edge_index, (1, 3000)), "sum", weight)
    assert_equal(out, edge_index[1].bincount())
    out.backward(torch.arange(3000.0, device=backend))
    assert_equal(weight.grad, edge_index[1])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@given(tied=st.booleans(), self_pairs=st.booleans(), dtype=cases["dtype"], seed=cases["seed"])
def test_reference(device, reduce, tied, self_pairs, dtype, seed):
    torch.manual_seed(seed)
    x, weight = draw((20, 3), dtype, tied), draw((40,), dtype, tied)
    check_edges(
        reference.aggregate, device, random_edges(20, 15, 40), (20, 15), reduce, [x, weight]
    )
    batch = shuffled_batch([1, 0, 2, 3, 14])
    check_all_pairs(reference.aggregate, device, batch, self_pairs, reduce, x)


@pytest.mark.parametrize("shape", [(5,), (5, 2, 3), (5, 0), (5, 2, 0)])
def test_any_trailing_shape(backend, shape):
    inputs = [torch.randn(shape), torch.randn(9)]
    check_edges(ox.ops.aggregate, backend, random_edges(5, 4, 9), (5, 4), "sum", inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 4, 256])
def test_16_bit_values_convert_and_round_as_in_torch(backend, dtype, width):
    every_value = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = every_value[:: 1 if width == 256 else 16].reshape(-1, width).to(backend)
    nodes = torch.arange(len(x), device=backend)
    graph = ox.Adjacency(torch.stack([nodes, nodes]), len(x))
    for factor in (1.0, 0.75, 1.001):
        weight = torch.full((len(x),), factor, device=backend)
        assert_equal(ox.ops.aggregate(x, graph, "sum", weight), (x.float() * factor).to(dtype))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.ones(4, 2)}, ValueError, "x has 4 rows, but the graph has 3"),
        ({"x": torch.ones(3, 2).long()}, TypeError, "not torch.int64"),
        ({"x": torch.tensor(1.0)}, ValueError, "scalar"),
        ({"x": torch.ones(3, 2).to_sparse()}, TypeError, "dense"),
        ({"graph": torch.tensor([[0], [1]])}, TypeError, r"Adjacency\(edge_index, num_nodes\)"),
        ({"reduce": "median"}, ValueError, "not 'median'"),
        ({"edge_weight": torch.ones(2)}, ValueError, r"shape \[1\]"),
        ({"edge_weight": torch.ones(1) * 1j}, TypeError, "real"),
        (
            {"edge_weight": torch.ones(9), "graph": ox.Complete.from_sizes([3])},
            ValueError,
            "Complete",
        ),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    good = {"x": torch.ones(3, 2), "graph": ox.Adjacency(torch.tensor([[0], [1]]), 3)}
    with pytest.raises(error, match=message):
        ox.ops.aggregate(**{**good, **arguments})
