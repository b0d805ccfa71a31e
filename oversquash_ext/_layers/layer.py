"""What the layers share.

Each layer's formula is a function of a module, not a method, and reads only attributes that PyG's
layer of the same name has too. So one formula serves both.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import assume
from oversquash_ext._layers.neighbours import Graph, pairs_of
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._checks import check_dense
from oversquash_ext.graph._host import HostAdjacency
from oversquash_ext.ops._checks import check_features, parse_reduce

# Node features, or those of (sources, targets).
Features = Tensor | tuple[Tensor, Tensor | None]


def refuse_script(*_: Any) -> NoReturn:
    """Serves as `__prepare_scriptable__`, which `torch.jit.script` calls first."""
    raise ValueError(
        "TorchScript cannot hold a model that uses oversquash_ext's layers, or that it has "
        "changed. Use torch.export or torch.compile."
    )


class GraphLayer(torch.nn.Module):
    """Base of our layers."""

    __prepare_scriptable__ = refuse_script

    def __init__(self, aggr: str) -> None:
        super().__init__()
        parse_reduce(aggr, "aggr")
        self.aggr = aggr


def is_reversed(layer: Any) -> bool:
    return getattr(layer, "flow", None) == "target_to_source"


def widths(in_channels: int | tuple[int, int]) -> tuple[int, int]:
    """Returns the widths of the sources and of the targets."""
    return (in_channels, in_channels) if isinstance(in_channels, int) else in_channels


def check_matrix(x: Tensor) -> None:
    check_dense(x, "x")
    if x.dim() != 2:
        raise ValueError(
            f"x must have shape [N, d], not {list(x.shape)}. For padded [B, N, d] input, wrap the "
            "layer in oversquash_ext.nn.FullyAdjacent."
        )


def as_graph(x: Tensor, graph: Graph | Tensor) -> Graph:
    """Checks the input of a layer whose sources and targets are the same nodes."""
    check_matrix(x)
    if isinstance(graph, (Complete, EdgesAndPairs)):
        pairs_of(graph)._require_one_set("This layer")
    return as_bipartite(x, graph, None)[2]


def both_ends(
    layer: Any, x: Features, graph: Graph | Tensor, edge_type: Tensor | None = None
) -> tuple[Tensor, Tensor, Graph]:
    source, target, graph = as_bipartite(x, graph, None, edge_type)
    if target is None:
        raise ValueError(f"{type(layer).__name__} needs the targets' features, which are None")
    return source, target, graph


def as_bipartite(
    x: Features,
    graph: Graph | Tensor,
    size: tuple[int | None, int | None] | None,
    edge_type: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Graph]:
    """Returns the sources' features, the targets', and the graph."""
    if type(graph) is HostAdjacency and type(x) is Tensor and x.is_cpu:
        return x, x, graph  # The runner that built this graph has checked x, and took its size.
    source, target = x if isinstance(x, (tuple, list)) else (x, x)
    check_matrix(source)
    if target is not None:
        check_matrix(target)
    if isinstance(graph, Tensor):
        targets = (source if target is None else target).size(0)
        counts = zip(size or (None, None), (source.size(0), targets), strict=True)
        sources, targets = (found if given is None else given for given, found in counts)
        graph = Adjacency(graph, (sources, targets), edge_type=edge_type)
    elif not isinstance(graph, (Adjacency, Complete, EdgesAndPairs)):
        raise TypeError(
            f"edge_index must be a tensor, an Adjacency or a Complete, not {type(graph).__name__}"
        )
    graph._join_stream()
    nodes = graph.pairs if isinstance(graph, EdgesAndPairs) else graph
    check_features(source, nodes)
    if target is not None:
        targets = nodes.num_targets
        if torch.compiler.is_compiling():
            assume(target.size(0) == targets)
        elif target.size(0) != targets:
            raise ValueError(f"x has {target.size(0)} rows, but the graph has {targets} targets")
    return source, target, graph


def keep_in_backward(out: Tensor, unused: Sequence[Tensor]) -> Tensor:
    """Gives `unused` a gradient of zero. DistributedDataParallel waits for every parameter's."""
    wanted = [t[None][:0] for t in unused if t.requires_grad and t.layout == torch.strided]
    if not wanted or not torch.is_grad_enabled():
        return out
    return out + torch.stack([nothing.sum().to(out.dtype) for nothing in wanted]).sum()


def promise_batch_norm_enough_rows(layer: torch.nn.Module, rows: int) -> None:
    """Tells the compiler that each BatchNorm gets the rows it needs, and checks that later."""
    if torch.compiler.is_compiling():
        for part in layer.modules():
            if isinstance(part, torch.nn.BatchNorm1d):
                assume(rows >= 1 + part.training)


def reset(module: Any) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    elif isinstance(module, torch.nn.Module):
        for child in module.children():
            reset(child)


def complete_graph(
    nodes: int, device: torch.device, batch: Tensor | Complete | None, self_pairs: bool
) -> Complete:
    """Returns all pairs among the nodes, which are one graph if there is no `batch`."""
    if batch is None:
        return Complete._of_equal_sizes(1, nodes, device, self_pairs)
    return batch if isinstance(batch, Complete) else Complete(batch, self_pairs=self_pairs)
