"""Sound calls of every registered op."""

import functools

import torch

import oversquash_ext as ox
from oversquash_ext.graph._pairs import all_pairs
from oversquash_ext.graph._slots import tiled_slots
from oversquash_ext.ops._gated_sum import gated_sum
from oversquash_ext.ops._tiled_linear import tiled_linear
from oversquash_ext.ops._typed_linear import typed_linear

from attention_support import SCORES, attention, make_inputs
from support import (
    Recorder,
    by_name,
    random_edges,
    shuffled_batch,
    with_gradients,
)

OPS = sorted(
    name.partition("::")[2]
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("oversquash_ext::")
)


def use_every_op(device):
    """On graphs with a heavy row at each end, and with a graph of several chunks."""
    edges = random_edges(12, 12, 600).clamp(max=3).to(device)
    edges[:, :40] = random_edges(12, 12, 40)
    batch = shuffled_batch([2, 0, 67, 3]).to(device)
    sparse, full = ox.Adjacency(edges, 12), ox.Complete(batch, 4)
    others = ox.Complete(batch, 4, self_pairs=False)
    sizes = torch.tensor([2, 0, 598], device=device)
    heavy = [ox.Complete.from_sizes(sizes, self_pairs=choice) for choice in (True, False)]
    all_pairs(full._graphs, True, 10_000, "this test")

    def step(function, *inputs):
        with_gradients(function, [x.to(device, torch.float32) for x in inputs])

    x, weight, many = torch.randn(12, 4), torch.randn(600), torch.randn(600, 4)
    for reduce in ("mean", "max"):
        step(lambda x, weight, r=reduce: ox.ops.aggregate(x, sparse, r, weight), x, weight)
    step(lambda x: ox.ops.scatter(x, edges[1], 0, dim_size=12, reduce="mean"), many)
    for graph in heavy:
        ox.ops.aggregate(many.to(device), graph)
    for graph, nodes in ((sparse, 12), (full, 72), (others, 72)):
        step(functools.partial(ox.ops.film_sum, graph=graph), *torch.randn(3, nodes, 4))
        for score in SCORES if graph is not others else ["gat"]:
            inputs = make_inputs(score, nodes, nodes, 1, 8) + [weight[:, None]] * (graph is sparse)

            def attend(a, b, c, bias=None, score=score, graph=graph):
                return attention(
                    score, a, b, c, graph, edge_bias=bias, dropout=(score == "dot") / 4
                )

            step(attend, *inputs)
    gated_sum(*torch.randn(3, 72, 4, device=device), others)
    sparse._with_loops()
    ox.Adjacency._unchecked(edges, 12, 12)
    slots = tiled_slots(edges[0] % 3, sparse._edges_by(0), 3)
    step(lambda x, w: tiled_linear(x, w, slots.tiles, slots.by_node), x, torch.randn(3, 4, 2))
    ptr, nodes = torch.tensor([0, 2, 2, 5]), torch.tensor([1, 4, 0, 4, 9], device=device)
    step(lambda x, weight: typed_linear(x, weight, ptr, nodes), x, torch.randn(3, 4, 2))


@functools.cache
def sound_calls(device):
    with Recorder() as recorder:
        use_every_op(device)
    calls = {name: [] for name in OPS}
    for op, arguments in recorder.calls:
        plain = [x.detach() if torch.is_tensor(x) else x for x in arguments]
        calls[op.overloadpacket.__name__].append(by_name(op, plain))
    return calls
