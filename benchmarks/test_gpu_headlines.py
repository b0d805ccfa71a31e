"""The races that gpu_check.py runs, forward and backward. "Large" workloads exceed the L2 cache."""

from functools import partial

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext.ops import _flash
from oversquash_ext.ops._attend_kernels import SORT_FROM

import cusparse
import workloads
from attention_entrants import as_pyg_does, inputs_for, ours, sdpa_peers
from layer_steps import FUSED_WITH_FEATURES, WITH_FEATURES, compiled, layer_steps
from layers import LAYERS
from models import MODELS, training_steps, untouched
from racing import Target, forward_and_backward
from workloads import HEADS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_score = pytest.mark.parametrize("score", ["gat", "gatv2", "dot"])


@pytest.fixture(autouse=True)
def _on_a_gpu(request, device):
    is_large = "large" in request.node.name
    if device == "cpu" and (is_large or not request.config.getoption("rehearse")):
        pytest.skip("a race for a GPU")


@pytest.mark.parametrize("name", ["molecules", "peptides"])
@each_dtype
@pytest.mark.parametrize("layer", ["GCNConv", "GATConv"])
def test_fully_adjacent_beside_the_sparse_layer(race, device, layer, dtype, name):
    """Ours starts from `batch` on every call."""
    data = workloads.load(name, device)
    conv, x = LAYERS[layer](data.width).to(device, DTYPES[dtype]), data.features().to(DTYPES[dtype])
    wrapped = ox.nn.FullyAdjacent(conv)
    race(
        f"FA {layer}, {dtype}",
        name,
        forward_and_backward(lambda x: wrapped(x, data.batch), [x], conv.parameters()),
        {
            "PyG, sparse": forward_and_backward(
                lambda x: conv(x, data.edge_index), [x], conv.parameters()
            )
        },
        cuda=Target(named={"peptides": 1}),
        same_result=False,
    )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((n, t) for n in ("mesh", "large mesh") for t in DTYPES), ("hubs", "float32")],
)
@each_score
def test_edge_attention(race, device, score, name, dtype):
    data = workloads.load(name, device)
    inputs = [x.to(DTYPES[dtype]) for x in inputs_for(score, data)]
    race(
        f"{score}_attention, edges, {dtype}",
        name,
        ours(score, ox.Adjacency(data.edge_index, data.nodes), inputs),
        {"PyG": forward_and_backward(as_pyg_does(score, data), inputs)},
        cuda=Target(named={"mesh": 7}),
    )


def products_of(data, x):
    """For each peer, the products with the matrix and with its transpose, both made beforehand."""
    arrays = data.csr_arrays(), data.csr_arrays(transposed=True)
    if x.is_cuda:
        algorithms = ["ALG2", "ALG3"] if x.dtype == torch.float32 else ["ALG2"]
        return {
            f"cuSPARSE {algorithm}": [cusparse.PlannedProduct(*own, x, algorithm) for own in arrays]
            for algorithm in algorithms
        }
    matrices = [
        torch.sparse_csr_tensor(ptr, index, torch.ones(len(index)), (data.nodes, data.nodes))
        for ptr, index in arrays
    ]
    return {"sparse.mm": [lambda x, m=matrix: (m @ x.float()).to(x.dtype) for matrix in matrices]}


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, product, transposed):
        ctx.transposed = transposed
        return product(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.transposed(grad.contiguous()), None, None


@pytest.mark.parametrize("name", ["molecules", "mesh", "hubs", "large mesh", "large hubs"])
@each_dtype
def test_aggregate(race, device, dtype, name):
    data = workloads.load(name, device)
    x, graph = data.features().to(DTYPES[dtype]), ox.Adjacency(data.edge_index, data.nodes)
    peers = {
        peer: forward_and_backward(lambda x, both=both: Product.apply(x, *both), [x])
        for peer, both in products_of(data, x).items()
    }
    step = forward_and_backward(lambda x: ox.ops.aggregate(x, graph), [x])
    race(f"aggregate, {dtype}", name, step, peers, cuda=Target(each=1))


@pytest.mark.parametrize(
    ("name", "width"), [("molecules", 128), ("peptides", 256), ("cora", 256), ("large graphs", 512)]
)
def test_dot_attention_over_all_pairs(race, device, name, width):
    data = workloads.load(name, device, width)
    inputs, graph = [x.bfloat16() for x in inputs_for("dot", data)], ox.Complete(data.batch)
    peers = sdpa_peers(data, inputs)
    if device == "cuda" and _flash._has_flash_attention(graph.device):
        from torch.nn.attention.varlen import varlen_attn

        ptr, largest = graph._graphs.ptr, int(data.batch.bincount().max())
        peers["varlen_attn"] = forward_and_backward(
            lambda *inputs: varlen_attn(*inputs, ptr, ptr, largest, largest), inputs
        )
    step = ours("dot", graph, inputs)
    race("dot_attention, all pairs, bf16", name, step, peers, cuda=Target(each=0.9))


@pytest.mark.parametrize("is_built", [False, True], ids=["edge_index", "Adjacency"])
@pytest.mark.parametrize("model", MODELS)
def test_an_accelerated_step(race, device, model, is_built):
    name = "molecules-128"
    step, theirs = training_steps(model, name, device, ox.accelerate, untouched, is_built=is_built)
    work = f"a step of {model}, from an {'Adjacency' if is_built else 'edge_index'}"
    race(work, name, step, {"PyG": theirs}, cuda=Target(each=1.5))


@pytest.mark.parametrize("name", ["mesh", "peptides"])
@pytest.mark.parametrize("layer", FUSED_WITH_FEATURES)
def test_a_layer_with_edge_features(race, device, layer, name):
    step, theirs = layer_steps(WITH_FEATURES[layer], name, device, ox.accelerate, untouched)
    work = f"accelerate {layer}, edge features"
    race(work, name, step, {"PyG": theirs}, same_result=False, weigh=name == "mesh", turns=3)


@pytest.mark.parametrize("layer", ["GINEConv", "GATConv"])
def test_keep_edges_beside_the_sparse_layer(race, device, layer):
    changes = partial(ox.fully_adjacent, keep_edges=True), untouched
    step, theirs = layer_steps(
        WITH_FEATURES[layer], "peptides", device, *changes, same_result=False
    )
    work = f"FA {layer}, keep_edges, edge features"
    race(work, "peptides", step, {"PyG, sparse": theirs}, same_result=False)


def second_derivatives(function, inputs):
    """A step on a loss of the first derivatives, as in training on forces."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step():
        forces = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(force.square().sum() for force in forces), leaves)

    return step


@pytest.mark.parametrize("nodes", [600, 1500])
def test_second_derivatives_of_dot_attention(race, device, nodes):
    inputs = torch.randn(3, nodes, HEADS, 16, device=device)
    batch = torch.zeros(nodes, dtype=torch.int64, device=device)

    def dense(*inputs):
        query, key, value = (x.transpose(0, 1) for x in inputs)
        return (((query / query.size(2) ** 0.5) @ key.mT).softmax(2) @ value).transpose(0, 1)

    race(
        "dot_attention, all pairs, second derivatives",
        f"{nodes:,} nodes",
        second_derivatives(
            lambda *inputs: ox.ops.dot_attention(*inputs, ox.Complete(batch)), inputs
        ),
        {"dense torch": second_derivatives(dense, inputs)},
        cpu=Target(each=0.7),
    )


@pytest.mark.parametrize("name", ["molecules", "hubs", "large mesh"])
def test_scatter_sum(race, device, name):
    data = workloads.load(name, device)
    index = data.edge_index[1]
    src = [data.features(len(index), data.width)]

    def theirs(src):
        return src.new_zeros(data.nodes, data.width).index_add_(0, index, src)

    step = forward_and_backward(lambda x: ox.ops.scatter_sum(x, index, 0, dim_size=data.nodes), src)
    race("scatter_sum", name, step, {"index_add_": forward_and_backward(theirs, src)})


@pytest.mark.parametrize("name", ["molecules", "hubs", "large hubs"])
def test_building_an_adjacency(race, device, name):
    data = workloads.load(name, device)
    peers = {"torch.sort": lambda: [row.sort(stable=True) for row in data.edge_index]}
    race(
        "Adjacency()",
        name,
        lambda: ox.Adjacency(data.edge_index, data.nodes),
        peers,
        same_result=False,
    )


def with_choice(choose, step):
    def run():
        choose()
        return step()

    return run


def equal_graphs(size, device):
    nodes = 131_072 if device == "cuda" else 4096
    return ox.Complete.from_sizes([size] * (nodes // size)).to(device), nodes


@pytest.mark.parametrize("size", [32, 128, 512])
def test_where_sorting_beats_tiles(race, monkeypatch, device, size):
    """Shows where SORT_FROM belongs."""
    graph, nodes = equal_graphs(size, device)
    step = ours(
        "gat", graph, [torch.randn(nodes, HEADS, *w, device=device) for w in ([16], [], [])]
    )
    sorting, tiles = (
        with_choice(lambda least=least: monkeypatch.setitem(SORT_FROM, device, least), step)
        for least in (0, size + 1)
    )
    race("gat_attention by sorting", f"graphs of {size}", sorting, {"our tiles": tiles})


@pytest.mark.parametrize("size", [16, 32, 128])
def test_where_flash_attention_beats_our_kernel(race, monkeypatch, device, size):
    """Shows where FLASH_FROM belongs."""
    graph, nodes = equal_graphs(size, device)
    step = ours("dot", graph, torch.randn(3, nodes, HEADS, 32, device=device).bfloat16())
    flash, own = (
        with_choice(lambda least=least: monkeypatch.setattr(_flash, "FLASH_FROM", least), step)
        for least in (1, size + 1)
    )
    race("dot_attention by flash attention", f"graphs of {size}", flash, {"our tiles": own})


@each_score
def test_edge_attention_beside_compiled_pyg(race, device, score):
    """These come last, since compiling takes longest."""
    data = workloads.load("mesh", device)
    inputs = inputs_for(score, data)
    torch.compiler.reset()
    race(
        f"{score}_attention, edges, compiled peer",
        "mesh",
        ours(score, ox.Adjacency(data.edge_index, data.nodes), inputs),
        {"compiled PyG": forward_and_backward(torch.compile(as_pyg_does(score, data)), inputs)},
        cuda=Target(each=2),
    )


@pytest.mark.parametrize("layer", FUSED_WITH_FEATURES)
def test_edge_features_beside_compiled_pyg(race, device, layer):
    step, theirs = layer_steps(WITH_FEATURES[layer], "mesh", device, ox.accelerate, compiled)
    work = f"accelerate {layer}, edge features, compiled peer"
    race(work, "mesh", step, {"compiled PyG": theirs}, same_result=False, turns=3)
