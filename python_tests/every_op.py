"""Every differentiable op beside its plain answer, and sound calls of every registered op."""

import functools

import torch
from forces_support import CUTOFF, explicit_bias

import oversquash_ext as ox
from oversquash_ext._convert.padded.evidence import checked_blocks, real_nodes
from oversquash_ext._layers.gat_scores import value_and_scores
from oversquash_ext.graph._crossing import checked_batch
from oversquash_ext.graph._masks import as_bool_mask
from oversquash_ext.graph._pairs import all_pairs
from oversquash_ext.graph._slots import edges_of_type, exact_slots, tiled_slots
from oversquash_ext.ops._attend import attend_with_lse
from oversquash_ext.ops._gated_sum import gated_sum
from oversquash_ext.ops._tiled_linear import tiled_linear
from oversquash_ext.ops._typed_linear import typed_linear

from attention_support import (
    SCORES,
    attention,
    attention_by_loop,
    attention_with_vectors,
    make_inputs,
)
from message_support import Problem
from support import (
    REDUCTIONS,
    Recorder,
    aggregate_by_loop,
    by_name,
    complete_edges,
    edges_between,
    random_edges,
    shuffled_batch,
    with_gradients,
)

OPS = sorted(
    name.partition("::")[2]
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("oversquash_ext::") and not name.endswith("::torch_scatter")  # a composite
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
    all_pairs(full._targets, True, 10_000, "this test")

    def step(function, *inputs):
        with_gradients(function, [x.to(device, torch.float32) for x in inputs])

    x, weight, many = torch.randn(12, 4), torch.randn(600), torch.randn(600, 4)
    for reduce in ("mean", "max"):
        step(lambda x, weight, r=reduce: ox.ops.aggregate(x, sparse, r, weight), x, weight)
    step(lambda x: ox.ops.scatter(x, edges[1], 0, dim_size=12, reduce="mean"), many)
    step(lambda x: ox.torch_scatter.scatter_max(x, edges[1], 0, dim_size=12)[0], many)
    step(lambda x: ox.torch_scatter.segment_csr(x, torch.tensor([0, 9, 600], device=device)), many)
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
    heads = make_inputs("dot", 12, 12, 1, 8)
    step(lambda *heads: attend_with_lse("dot", *heads, sparse)[1], *heads)

    def with_vectors(a, b, c, edge_map, edge_attr=edges[0]):
        return ox.ops.dot_attention(a, b, c, sparse, edge_attr=edge_attr, edge_map=edge_map)

    step(with_vectors, *heads, torch.randn(12, 8))
    step(with_vectors, *heads, torch.randn(4, 8), many)
    step(lambda a, b, c, given: with_vectors(a, b, c, None, given), *heads, torch.randn(600, 1, 8))
    for ending in ("softmax", "heads"):
        terms = ("source target mapped", "relu"), ("source table", "sigmoid")
        problem = Problem(edges, (12, 12), 4, ending, *terms, heads=2)
        step(problem.ours, *problem.floats)

    def forces(heads, pos, radial):
        out = ox.ops.radial_attention(*heads, others, pos, radial, 2.0, dropout=0.25)
        return torch.autograd.grad(out, pos, out, create_graph=True)[0]

    step(forces, torch.randn(3, 72, 1, 8), torch.randn(72, 3), torch.randn(1, 4))
    between = ox.Complete.between(batch, shuffled_batch([9, 2, 30]).to(device))
    for score in ("gat", "dot"):
        step(functools.partial(attention, score, graph=between), *make_inputs(score, 72, 41, 1, 8))
    step(functools.partial(ox.ops.film_sum, graph=between), many[:72], *torch.randn(2, 41, 4))

    def forces_between(query, key, source_pos, target_pos, radial):
        pos = source_pos, target_pos
        out = ox.ops.radial_attention(query, key, key, between, pos, radial, 2.0)
        return torch.autograd.grad(out, target_pos, out, create_graph=True)[0]

    shapes = (41, 1, 8), (72, 1, 8), (72, 3), (41, 3), (1, 4)
    step(forces_between, *map(torch.randn, shapes))
    gated_sum(*torch.randn(3, 72, 4, device=device), others)
    sparse._with_loops()
    checked_batch(batch, torch.arange(72, device=device).expand(2, -1))
    matrix, halves = torch.eye(4, device=device), torch.tensor([0, 0, 1, 1], device=device)
    as_bool_mask(halves)
    real_nodes(matrix.cumsum(0), None, halves, False, False, "this test")
    checked_blocks(matrix, halves)
    edges_of_type(sparse._edge_index, sparse._edge_index[0] % 3, 1)
    exact_slots(edges[0] % 3, edges[1], 3)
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


NODES, EDGES = 6, 11
ROWS, HEADS, UNPADDED = (NODES, 3), (NODES, 2, 3), (NODES, 1, 8)
# Each op is (ours, plain, shapes). `ours` takes a graph and then floats, `plain` its edges instead.


def _aggregate(reduce, *weight):
    return (
        lambda graph, x, *weight: ox.ops.aggregate(x, graph, reduce, *weight),
        lambda edges, x, *weight: aggregate_by_loop(x, edges, NODES, reduce, *weight),
        [ROWS, *weight],
    )


def _scatter(reduce):
    def plain(edges, x):
        return aggregate_by_loop(x, torch.stack([torch.arange(EDGES), edges[1]]), NODES, reduce)

    def ours(graph, x):
        return ox.ops.scatter(x, graph.edge_index[1], 0, dim_size=NODES, reduce=reduce)

    return ours, plain, [(EDGES, 3)]


def _attention(score, *shapes):
    return (
        lambda graph, a, b, c, bias=None: attention(score, a, b, c, graph, edge_bias=bias),
        lambda edges, a, b, c, bias=0: attention_by_loop(score, a, b, c, edges, bias=bias),
        shapes,
    )


def _with_vectors(score, *shapes):
    def ours(graph, a, b, c, edge_attr, edge_map=None):
        return attention(score, a, b, c, graph, edge_attr=edge_attr, edge_map=edge_map)

    return ours, lambda edges, *floats: attention_with_vectors(score, edges, *floats), shapes


def _summing(message):
    def plain(edges, *floats):
        return floats[0].new_zeros(ROWS).index_add(0, edges[1], message(*edges, *floats))

    return plain


def _gated_messages(graph, x, y, edge, edge_map, weight):
    value = ox.ops.MessageTerm(x, None, edge, edge_map, "softplus")
    gate = ox.ops.MessageTerm(None, y, activation="sigmoid")
    return ox.ops.aggregate_messages(value, graph, gate=gate, edge_weight=weight)


def _gated_message(j, i, x, y, edge, edge_map, weight):
    return weight * y[i].sigmoid() * (x[j] + edge @ edge_map).exp().log1p()


def _softmax_by_loop(edges, x):
    rows = [x[edges[0, edges[1] == target]] for target in range(NODES)]
    return torch.stack([(own * own.softmax(0)).sum(0) for own in rows])


def _edge_products(graph, x, y):
    return ox.ops.edge_messages(ox.ops.MessageTerm(x), graph, gate=ox.ops.MessageTerm(None, y))


def _typed(graph, x, weight):
    nodes = torch.tensor([1, 4, 0], device=graph.device)
    return typed_linear(x, weight, torch.tensor([0, 2, 3]), nodes)


def _tiled(graph, x, weight):
    slots = tiled_slots(graph.edge_index[1] % 2, graph._edges_by(0), 2)
    return tiled_linear(x, weight, slots.tiles, slots.by_node)[slots.of_edges]


def _scored(graph, h, vectors):
    value, scores = value_and_scores(h, vectors)
    return ox.ops.gat_attention(value.view(HEADS), scores, -scores / 2, graph)


def _plainly_scored(edges, h, vectors):
    scores = (h.view(HEADS) * vectors).sum(2)
    return attention_by_loop("gat", h.view(HEADS), scores, -scores / 2, edges)


def _radial(graph, query, key, value, pos, radial):
    pos = pos.split([len(key), NODES]) if graph.is_bipartite else pos
    return ox.ops.radial_attention(query, key, value, graph, pos, radial, CUTOFF)


def _plainly_radial(edges, query, key, value, pos, radial):
    wide = torch.promote_types(pos.dtype, torch.float32)
    bias = explicit_bias(pos.to(wide), radial.to(wide))[:, -NODES:][:, edges[1], edges[0]].T
    return attention_by_loop("dot", query, key, value, edges, bias=bias)


_ON_ANY_GRAPH = {
    **{reduce: _aggregate(reduce) for reduce in REDUCTIONS},
    "gat": _attention("gat", UNPADDED, UNPADDED[:2], UNPADDED[:2]),
    "gatv2": _attention("gatv2", HEADS, HEADS, HEADS[1:]),
    "dot": _attention("dot", UNPADDED, UNPADDED, UNPADDED),
    "film": (
        lambda graph, *floats: ox.ops.film_sum(*floats, graph, "silu"),
        _summing(lambda j, i, x, gate, shift: (z := gate[i] * x[j] + shift[i]) * z.sigmoid()),
        [ROWS] * 3,
    ),
    "gateless": (
        lambda graph, x, shift: ox.ops.film_sum(x, None, shift, graph),
        _summing(lambda j, i, x, shift: (x[j] + shift[i]).relu()),
        [ROWS] * 2,
    ),
}
_ON_EDGES = {
    **{f"weighted {reduce}": _aggregate(reduce, (EDGES,)) for reduce in ("mean", "max")},
    **{f"scatter {reduce}": _scatter(reduce) for reduce in ("sum", "min")},
    "bias": _attention("dot", HEADS, HEADS, HEADS, (EDGES, 2)),
    "mapped": _with_vectors("gatv2", HEADS, HEADS, HEADS[1:], (EDGES, 2), (2, 6)),
    "vectors": _with_vectors("dot", UNPADDED, UNPADDED, UNPADDED, (EDGES, 1, 8)),
    "scores": (_scored, _plainly_scored, [(NODES, 6), (1, 2, 3)]),
    "messages": (
        _gated_messages,
        _summing(_gated_message),
        [ROWS, ROWS, (EDGES, 2), (2, 3), (EDGES, 1)],
    ),
    "softmax": (
        lambda graph, x: ox.ops.aggregate_messages(ox.ops.MessageTerm(x), graph, "softmax"),
        _softmax_by_loop,
        [ROWS],
    ),
    "products": (_edge_products, lambda edges, x, y: x[edges[0]] * y[edges[1]], [ROWS] * 2),
    "typed": (
        _typed,
        lambda edges, x, weight: (x[[1, 4, 0], None] @ weight[[0, 0, 1]])[:, 0],
        [ROWS, (2, 3, 4)],
    ),
    "tiled": (
        _tiled,
        lambda edges, x, weight: (x[edges[0], None] @ weight[edges[1] % 2])[:, 0],
        [ROWS, (2, 3, 4)],
    ),
}
_ON_PAIRS = {
    "radial": (
        _radial,
        _plainly_radial,
        [*[UNPADDED] * 3, ROWS, (1, 4)],
    ),
    "gated": (
        lambda graph, *floats: gated_sum(*floats, graph).to(floats[0].dtype),
        _summing(lambda j, i, own, far, value: (own[i] + far[j]).sigmoid() * value[j]),
        [ROWS] * 3,
    ),
}
# Between two sets: the rows of each input that has not one for each target.
SOURCES = 7
_BETWEEN = {
    "max": {0: SOURCES},
    "gat": {0: SOURCES, 1: SOURCES},
    "film": {0: SOURCES},
    "gated": {1: SOURCES, 2: SOURCES},
    "radial": {1: SOURCES, 2: SOURCES, 3: SOURCES + NODES},
}
CASES = [
    *(f"{name}-between" for name in _BETWEEN),
    *(f"{name}-{over}" for name in _ON_ANY_GRAPH for over in ("edges", "pairs", "others")),
    *(f"{name}-{over}" for name in _ON_PAIRS for over in ("pairs", "others")),
    *(f"{name}-edges" for name in _ON_EDGES),
]


class Case:
    """One op on one small graph. `ours` and `plain` are functions of the float tensors."""

    def __init__(self, name, device):
        self.name, over = name.split("-")
        ours, plain, self.shapes = (_ON_ANY_GRAPH | _ON_EDGES | _ON_PAIRS)[self.name]
        if over == "edges":
            edges = random_edges(NODES, NODES, EDGES)
            graph = ox.Adjacency(edges, NODES)
        elif over == "between":
            batches = shuffled_batch([3, 0, 1, 1, 2]), shuffled_batch([2, 1, 0, 3])
            edges, graph = edges_between(*batches), ox.Complete.between(*batches)
            rows = _BETWEEN[self.name]
            self.shapes = [(rows.get(i, own[0]), *own[1:]) for i, own in enumerate(self.shapes)]
        else:
            batch = shuffled_batch([1, 0, 2, 3])
            edges = complete_edges(batch, over == "pairs")
            graph = ox.Complete(batch, self_pairs=over == "pairs")
        self.ours, self.device = functools.partial(ours, graph.to(device)), device
        self.plain = lambda *floats: plain(edges, *(x.cpu() for x in floats)).to(floats[0].device)

    def inputs(self, *leading, dtype=torch.float64):
        return tuple(torch.randn(*leading, *shape).to(self.device, dtype) for shape in self.shapes)
