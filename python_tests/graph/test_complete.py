import pytest
import torch

import oversquash_ext as ox

from support import assert_equal


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_counts_graphs_and_owns_its_batch(device, dtype):
    batch = torch.tensor([2, 0, 2], dtype=dtype, device=device)
    graph = ox.Complete(batch)
    assert ox.Complete(batch, 5).num_graphs == 5
    batch.zero_()
    assert (graph.num_nodes, graph.num_graphs, graph.self_pairs) == (3, 3, True)
    assert_equal(graph.batch, [2, 0, 2])


@pytest.mark.parametrize("kind", [list, tuple, torch.tensor, torch.IntTensor])
def test_from_sizes(kind):
    graph = ox.Complete.from_sizes(kind([0, 2, 1, 0]), self_pairs=False)
    assert (graph.num_graphs, graph.self_pairs) == (4, False)
    assert_equal(graph.batch, [1, 1, 2])


def test_no_graphs():
    for graph in (ox.Complete.from_sizes([]), ox.Complete(torch.zeros(0, dtype=torch.int64))):
        assert (graph.num_nodes, graph.num_graphs) == (0, 0)


def test_from_mask_numbers_nodes_as_masking_does(device):
    mask = torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 1]], dtype=torch.bool, device=device)
    x = torch.arange(9.0, device=device).view(3, 3)
    assert_equal(ox.ops.aggregate(x[mask], ox.Complete.from_mask(mask)), [3, 3, 14, 14])


def test_moves_between_devices(device):
    graph = ox.Complete.from_sizes([2, 1], self_pairs=False).to(device)
    assert_equal(ox.ops.aggregate(torch.tensor([1.0, 2, 3], device=device), graph), [2, 1, 0])
    assert graph.to("meta").device.type == "meta"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda: ox.Complete(torch.tensor([0, 2]), 2),
            IndexError,
            "batch holds 2.*num_graphs is 2",
        ),
        (lambda: ox.Complete(torch.tensor([0, -1])), IndexError, "batch holds -1"),
        (lambda: ox.Complete(torch.tensor([2**40])), IndexError, "supported range"),
        (lambda: ox.Complete(torch.zeros(2, 5).long()), ValueError, "looks like an edge_index"),
        (lambda: ox.Complete(torch.zeros(2)), TypeError, "int32 or int64"),
        (lambda: ox.Complete(None), TypeError, "batch must be a tensor"),
        (lambda: ox.Complete(torch.tensor([0]), True), TypeError, "num_graphs must be an integer"),
        (lambda: ox.Complete.from_sizes([2, -1]), IndexError, "sizes holds -1"),
        (lambda: ox.Complete.from_sizes([1.5]), TypeError, "must be an integer"),
        (lambda: ox.Complete.from_sizes([2**30] * 4), ValueError, "sum of sizes"),
        (lambda: ox.Complete.from_mask(torch.ones(3).bool()), ValueError, r"\[B, N\]"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
