"""Graphs travel as tensors do: in a `Data`, through pickle, and from a loader's workers."""

import copy
import io
import pickle

import pytest
import torch
from torch_geometric.data import Batch, Data

import oversquash_ext as ox

from gpu_support import needs_gpu, needs_stand_in
from support import assert_equal

EDGES, BATCH = torch.tensor([[2, 0, 1, 0], [0, 1, 1, 1]]), torch.tensor([0, 0, 1])
X = torch.tensor([[1.0], [10], [100]])
# Each kind of graph, and the sum over each node's sources.
KINDS = {
    "edges": (lambda: ox.Adjacency(EDGES, 3, edge_type=EDGES[0]), [[100], [12], [0]]),
    "pairs": (lambda: ox.Complete(BATCH), [[11], [11], [100]]),
    "both": (
        lambda: ox.EdgesAndPairs(ox.Adjacency(EDGES, 3), ox.Complete(BATCH)),
        [[111], [23], [100]],
    ),
}
each_kind = pytest.mark.parametrize(("make", "sums"), KINDS.values(), ids=KINDS)


def summed(graph):
    x = X.to(graph.device)
    return ox.nn.GINConv(lambda h: h, eps=-1).to(graph.device)(x, graph)


@each_kind
@pytest.mark.parametrize("non_blocking", [False, True])
def test_it_moves_with_its_data(device, make, sums, non_blocking):
    data = Data(x=X, graph=make())
    assert data.clone().to("meta", non_blocking=non_blocking).graph.device.type == "meta"
    moved = data.to(device, non_blocking=non_blocking).graph
    assert moved.device.type == device.type
    assert_equal(summed(moved), sums)
    assert_equal(summed(data.cpu().graph), sums)
    assert data.graph.device.type == "cpu"


@needs_gpu
@each_kind
def test_it_is_pinned_and_sent_to_cuda_with_its_data(make, sums):
    data = Data(x=X, graph=make())
    assert not data.graph.is_pinned()
    assert data.pin_memory().graph.is_pinned()
    assert data.cuda(non_blocking=True).graph.device.type == "cuda"
    assert_equal(summed(data.graph), sums)


@each_kind
def test_it_is_copied_saved_and_loaded(device, make, sums):
    graph, file = make().to(device), io.BytesIO()
    torch.save(graph, file)
    for place in (None, "cpu", device):
        loaded = torch.load(io.BytesIO(file.getvalue()), place, weights_only=False)
        assert_equal(summed(loaded), sums)
    for twin in (copy.copy(graph), copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert twin.device == graph.device
        assert_equal(summed(twin), sums)


def collate(graphs):
    data = Batch.from_data_list(graphs)
    data.edge_index = ox.Adjacency(data.edge_index, data.num_nodes)
    data.pairs = ox.Complete(data.batch, data.num_graphs)
    return data


def test_a_loaders_workers_build_it(device):
    graphs = [Data(x=X * scale, edge_index=EDGES) for scale in range(1, 5)]
    options = {"num_workers": 2, "collate_fn": collate, "pin_memory": device.type == "cuda"}
    batches = list(torch.utils.data.DataLoader(graphs, 2, **options))
    assert len(batches) == 2
    for data, (first, second) in zip(batches, [(1, 2), (3, 4)], strict=True):
        assert device.type == "cpu" or data.edge_index.is_pinned()
        data = data.to(device, non_blocking=True)
        expected = [100 * first, 12 * first, 0, 100 * second, 12 * second, 0]
        assert_equal(ox.ops.aggregate(data.x, data.edge_index)[:, 0], expected)
        assert_equal(ox.ops.aggregate(data.x, data.pairs)[2:4, 0], [111 * first, 111 * second])


@needs_stand_in
@each_kind
def test_a_pinned_graph_reaches_cuda_and_other_streams_without_the_host_waiting(make, sums):
    import stand_in

    pinned, writer, reader = make().pin_memory(), torch.cuda.Stream(), torch.cuda.Stream()
    x, layer = X.cuda(), ox.nn.GINConv(lambda h: h).cuda()
    with stand_in.logged() as own, torch.cuda.stream(writer):
        graph = pinned.to("cuda", non_blocking=True)
        layer(x, graph)
    assert own.wait == own.stream == []

    with stand_in.logged() as first, torch.cuda.stream(reader):
        layer(x, graph)
    waits = f"{reader.cuda_stream} waits for {writer.cuda_stream}"
    assert (first.wait, first.stream[0]) == ([], waits)
    assert first.stream.count(f"{reader.cuda_stream} holds") == len(graph._arrays())

    with stand_in.logged() as second, torch.cuda.stream(reader):
        layer(x, graph)
    assert second.stream == []


@needs_stand_in
def test_each_public_use_on_another_cuda_stream_waits_first():
    import stand_in

    sparse, full, x = KINDS["edges"][0]().cuda(), KINDS["pairs"][0]().cuda(), X.cuda()
    relational, heads = ox.nn.RGCNLayer(1, 1, 3).cuda(), x.view(3, 1, 1)
    uses = [
        lambda: sparse.edge_index,
        lambda: sparse.edge_type,
        lambda: sparse.cpu(),
        lambda: pickle.dumps(sparse),
        lambda: full.batch,
        lambda: full.sample(0.5, seed=0),
        lambda: full.into(BATCH.cuda()),
        lambda: ox.ops.dot_attention(heads, heads, heads, full),
        lambda: ox.ops.film_sum(x, x, x, sparse),
        lambda: relational(x, sparse),
        lambda: relational(x, sparse),
    ]
    for use in uses:
        with stand_in.logged() as log, torch.cuda.stream(torch.cuda.Stream()):
            use()
        assert "waits for" in log.stream[0]
    # What a layer derives from a graph is unfinished too, so each stream derives its own.
    assert len(sparse._cache) == 2
