"""A small case for each kernel, beside its reference."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext import ops, reference, torch_scatter
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._loops import in_plain_torch
from oversquash_ext.ops._attend_kernels import SORT_FROM

_NODES, _EDGES = 700, 3000
_HEADS, _CHANNELS = 2, 12
# Makes the op under test (or, given True, its reference) for a device.
Maker = Callable[[torch.device, bool], Callable[..., Tensor]]


class KernelCase(NamedTuple):
    name: str
    makers: list[Maker]
    shapes: list[tuple[int, ...]]
    roundings: int = 1  # to the inputs' dtype, on the way to a result


def cases(generator: torch.Generator) -> Iterator[KernelCase]:
    # Cubing makes some rows heavy enough to be split.
    sparse = Adjacency((torch.rand(2, _EDGES, generator=generator) ** 3 * _NODES).long(), _NODES)
    batch = (torch.rand(_NODES, generator=generator) ** 3 * 9).long()
    full, others, x = Complete(batch), Complete(batch, self_pairs=False), (_NODES, 24)
    yield KernelCase("scatter", _each_reduction(_scatter, batch), [x])
    kinds = "max", "softmax", "logsumexp", "std"
    yield KernelCase("torch_scatter", [partial(_by_group, batch, kind) for kind in kinds], [x])
    yield KernelCase(
        "aggregate, weighted edges", _each_reduction(_aggregate, sparse), [x, (_EDGES,)]
    )
    yield KernelCase("aggregate, all pairs", _each_reduction(_aggregate, full), [x])
    yield KernelCase("aggregate, no self pairs", _each_reduction(_aggregate, others), [x])

    tiled = Complete.from_sizes([1, 18, 270], self_pairs=False)
    for score in ("gat", "gatv2", "dot"):
        yield _attention_case(score, "edges", sparse)
        yield _attention_case(score, "tiles", tiled)
    heads, vectors = (_NODES, _HEADS, _CHANNELS), [(sparse.num_edges, 1), (1, _HEADS * _CHANNELS)]
    maker = partial(_attention_with_vectors, sparse)
    yield KernelCase("dot_attention, edge features", [maker], [*[heads] * 3, *vectors], roundings=4)
    shapes = [*[(tiled.num_nodes, _HEADS, _CHANNELS)] * 3, (tiled.num_nodes, 3), (_HEADS, 6)]
    yield KernelCase("radial_attention", [partial(_radial_attention, tiled)], shapes)
    two_sets = _between([3, 0, 270, 5], [270, 4, 20, 0])
    yield _attention_case("dot", "two sets", two_sets)
    for method, graph in (("edges", sparse), ("pairs", tiled), ("two sets", two_sets)):
        makers: list[Maker] = [partial(_film_sum, graph, name) for name in ("relu", "gelu")]
        shapes = [(graph.num_sources, 8), *[(graph.num_targets, 8)] * 2]
        yield KernelCase(f"film_sum, {method}", makers, shapes)
    makers = [partial(_messages, sparse, reduce) for reduce in ("mean", "softmax", "none")]
    yield KernelCase("edge features", makers, [*[(_NODES, 8)] * 3, (_EDGES, 3), (3, 8)])
    large = Complete.from_sizes([max(SORT_FROM.values()) + 20, 5])
    yield _attention_case("gat", "sorted", large)
    yield _attention_case("dot", "large graphs", large)  # In 16 bits, by flash.
    large = _between([max(SORT_FROM.values()) + 100, 9], [max(SORT_FROM.values()), 5])
    yield _attention_case("gat", "two sets, sorted", large)
    yield KernelCase("sorting and self loops", [partial(_normalised, sparse.edge_index)], [x])


def _between(*sizes: list[int]) -> Complete:
    sources, targets = (torch.repeat_interleave(torch.tensor(own)) for own in sizes)
    return Complete.between(sources, targets)


def _each_reduction(make: Callable[..., Callable[..., Tensor]], over: object) -> list[Maker]:
    return [partial(make, over, reduce) for reduce in ("sum", "mean", "max", "min")]


def _scatter(
    index: Tensor, reduce: str, device: torch.device, plain: bool
) -> Callable[..., Tensor]:
    if plain:
        return lambda x: reference.scatter_rows(x, index, 9, reduce)
    return lambda x: ops.scatter(x, index.to(device), 0, dim_size=9, reduce=reduce)


def _by_group(index: Tensor, kind: str, device: torch.device, plain: bool) -> Callable[..., Tensor]:
    if not plain:
        ours = getattr(torch_scatter, "scatter" if kind == "max" else f"scatter_{kind}")
        options: Any = {"max": {"reduce": "max"}, "logsumexp": {"eps": 0.0}}.get(kind, {})
        return partial(ours, index=index.to(device), dim=0, **options)
    order = index.argsort(stable=True)

    def group_by_group(x: Tensor) -> Tensor:
        groups = x[order].split(index.bincount().tolist())
        if kind == "softmax":
            return torch.cat([own.softmax(0) for own in groups])[order.argsort()]
        if kind == "std":  # torch_scatter adds 1e-6 to the divisor.
            return torch.stack([own.std(0, correction=1 - 1e-6) for own in groups])
        return torch.stack([own.max(0)[0] if kind == "max" else own.logsumexp(0) for own in groups])

    return group_by_group


def _aggregate(
    graph: Adjacency | Complete, reduce: str, device: torch.device, plain: bool
) -> Callable[..., Tensor]:
    function = reference.aggregate if plain else ops.aggregate
    return lambda x, *weight: function(x, graph.to(device), reduce, *weight)


def _normalised(edge_index: Tensor, device: torch.device, plain: bool) -> Callable[..., Tensor]:
    """GCN's hop, over a graph that is built on the device."""

    def hop(x: Tensor) -> Tensor:
        dtype = reference.accumulator(x.dtype)
        if plain:
            edges, csr, weight, _ = in_plain_torch(edge_index.int(), _NODES, dtype)
            return reference.aggregate(x, Adjacency._of(edges, csr), "sum", weight)
        graph, weight, _ = Adjacency(edge_index.to(device), _NODES)._with_loops(dtype)
        return ops.aggregate(x, graph, "sum", weight)

    return hop


def _film_sum(
    graph: Adjacency | Complete, activation: str, device: torch.device, plain: bool
) -> Callable[..., Tensor]:
    if not plain:
        return partial(ops.film_sum, graph=graph.to(device), activation=activation)
    listed = graph._csr if isinstance(graph, Adjacency) else graph._ends
    self_pairs = isinstance(graph, Adjacency) or graph.self_pairs
    return lambda x, gate, shift: reference.film_sum(
        x, gate, shift, activation, 0, self_pairs, listed
    )


def _messages(
    graph: Adjacency, reduce: str, device: torch.device, plain: bool
) -> Callable[..., Tensor]:
    def run(
        source: Tensor, target: Tensor, score: Tensor, edge: Tensor, edge_map: Tensor
    ) -> Tensor:
        value = ops.MessageTerm(source, target, edge, edge_map, "softplus")
        gate = ops.MessageTerm(score, activation="sigmoid")
        if plain:
            form = reference.MessageForm("softplus", 0, "sigmoid", 0, False, reduce, 0, 0)
            return reference.messages(*value[:4], *gate[:4], None, form, graph._csr)
        if reduce == "none":
            return ops.edge_messages(value, graph.to(device), gate=gate)
        return ops.aggregate_messages(value, graph.to(device), reduce, gate=gate)

    return run


def _radial_attention(graph: Complete, device: torch.device, plain: bool) -> Callable[..., Tensor]:
    def attend(query: Tensor, key: Tensor, value: Tensor, pos: Tensor, radial: Tensor) -> Tensor:
        if not plain:
            return ops.radial_attention(query, key, value, graph.to(device), pos, radial, 3.0)
        settings = reference.Settings("dot", "others", _CHANNELS**-0.5, 0, 0, 0)
        options = reference.spline_of(radial), None, settings, radial.size(1) / 3.0, graph._ends
        return reference.radial_attention(query, key, value, pos, *options)

    return attend


def _attention_case(score: str, method: str, graph: Adjacency | Complete) -> KernelCase:
    sources, targets = (
        (rows, _HEADS, _CHANNELS) for rows in (graph.num_sources, graph.num_targets)
    )
    shapes: dict[str, list[tuple[int, ...]]] = {
        "gat": [sources, sources[:2], targets[:2]],
        "gatv2": [sources, targets, sources[1:]],
        "dot": [targets, sources, sources],
    }
    # Backward reads the rounded output, and GATv2 adds two rounded gradients.
    maker = partial(_attention, score, graph)
    return KernelCase(f"{score}_attention, {method}", [maker], shapes[score], roundings=4)


def _attention_with_vectors(
    graph: Adjacency, device: torch.device, plain: bool
) -> Callable[..., Tensor]:
    def attend(query: Tensor, key: Tensor, value: Tensor, rows: Tensor, matrix: Tensor) -> Tensor:
        if not plain:
            return ops.dot_attention(
                query, key, value, graph.to(device), edge_attr=rows, edge_map=matrix
            )
        settings = reference.Settings("dot", "edges", _CHANNELS**-0.5, 0, 0, 0)
        dtype = reference.accumulator(value.dtype)
        vectors = rows.to(dtype), matrix.to(dtype).unflatten(1, value.shape[1:])
        return reference.attention(
            query, key, value, None, None, None, settings, graph._csr, *vectors
        )

    return attend


def _attention(
    score: str, graph: Adjacency | Complete, device: torch.device, plain: bool
) -> Callable[..., Tensor]:
    if not plain:
        return partial(getattr(ops, f"{score}_attention"), graph=graph.to(device))
    over = "edges" if isinstance(graph, Adjacency) else "pairs" if graph.self_pairs else "others"
    listed = graph._csr if isinstance(graph, Adjacency) else graph._ends
    settings = reference.Settings(score, over, _CHANNELS**-0.5 if score == "dot" else 1, 0.2, 0, 0)

    def attend(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        inputs = {"gat": (c, b, a, None), "gatv2": (b, a, a, c), "dot": (a, b, c, None)}[score]
        return reference.attention(*inputs, None, None, settings, listed)

    return attend
