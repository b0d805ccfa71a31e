"""What a layer that `fully_adjacent` has changed does when the model calls it."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import assume
from oversquash_ext._convert.arguments import Call, is_edge_index
from oversquash_ext._convert.context import Boundary, ModelCall
from oversquash_ext._convert.padding import Padding
from oversquash_ext._convert.plans import adapter_of
from oversquash_ext._convert.runner import Runner
from oversquash_ext._layers.layer import as_complete, is_reversed
from oversquash_ext.graph import Adjacency, Complete, EdgesAndPairs
from oversquash_ext.graph._checks import check_dense, check_same_device


class AdjacentLayer:
    title = "FullyAdjacent"

    def __init__(
        self, name: str, runner: Runner, scope: Boundary, *, self_pairs: bool, keep_edges: bool
    ) -> None:
        self.name = name
        self.runner = runner
        self.scope = scope
        self.self_pairs = self_pairs
        self.keep_edges = keep_edges

    def run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = self.scope.call_for(self.name)
        call = self.runner.signature.bind(args, kwargs)
        if adapter_of(layer).is_dense:
            return self._run_padded(layer, call, outer)
        given = self.scope.graphs.given_graph(call.arguments.get(self.runner.edges))
        if given is not None and given._types is not None:  # The runner must see its types.
            call = Call({**call.arguments, self.runner.edges: given}, call.positional)
        edges = self._real_edges(layer, call)
        pairs = self._pairs(layer, call, outer.batch)
        pairs._join_stream()
        if not self.keep_edges:
            return self.runner.run(layer, call, pairs)
        if edges is None:
            edges = self._adjacency(call, pairs.num_nodes, reverse=False)
        graph = EdgesAndPairs(edges, pairs, pair_type=self.runner.values.edge_type)
        return self.runner.run(layer, call, graph)

    def _real_edges(self, layer: Any, call: Call) -> Adjacency | None:
        """If this or a later layer needs them, starts their check before the wait for `batch`."""
        x, edges = (call.arguments.get(name) for name in (self.runner.nodes, self.runner.edges))
        if not (isinstance(x, Tensor) and x.is_cuda and x.dim() == 2 and is_edge_index(edges)):
            return None
        if self.keep_edges:
            return self._adjacency(call, x.size(0), reverse=False)
        if self.scope.graphs.is_accelerated and not self.scope.guessed:
            self._adjacency(call, x.size(0), is_reversed(layer))
        return None

    def _pairs(self, layer: Any, call: Call, batch: Tensor | Complete | None) -> Complete:
        x, size = call.arguments.get(self.runner.nodes), call.arguments.get("size")
        if x is None and batch is not None:  # Some layers need no node features.
            return as_complete(batch, self.self_pairs)
        if not isinstance(x, Tensor) or (isinstance(size, (tuple, list)) and size[0] != size[1]):
            raise TypeError(
                f"The fully-adjacent layer '{self.name}' needs one tensor of node features, for "
                "sources and targets alike: bipartite input has no fully-adjacent form."
            )
        check_dense(x, "x")
        nodes = x if x.dim() < 3 else x.movedim(getattr(layer, "node_dim", 0), 0)
        pairs = self.scope.graphs.pairs(nodes, batch, self.self_pairs)
        check_same_device(x, "x", pairs.device, "batch")
        if torch.compiler.is_compiling():
            assume(nodes.size(0) == pairs.num_nodes)
        elif nodes.size(0) != pairs.num_nodes:
            raise ValueError(
                f"'{self.name}' got {nodes.size(0)} nodes, but the model's batch has "
                f"{pairs.num_nodes}. If the model pools or samples nodes on the way, call "
                "oversquash_ext.nn.FullyAdjacent(conv)(x, batch) there with the current batch."
            )
        return pairs

    def _adjacency(self, call: Call, nodes: int, reverse: bool) -> Adjacency:
        edges: Any = call.arguments.get(self.runner.edges)
        if not (is_edge_index(edges) or isinstance(edges, Adjacency)):
            raise TypeError(
                f"With keep_edges=True, '{self.name}' needs an integer edge_index of shape [2, E], "
                "and no sparse matrix."
            )
        edge_type = call.arguments.get("edge_type")
        return self.scope.graphs.adjacency(edges, edge_type, (nodes, nodes), reverse)

    def _run_padded(self, layer: Any, call: Call, outer: ModelCall) -> Tensor:
        x, adj, mask = (call.arguments.get(name) for name in ("x", "adj", "mask"))
        check_dense(x, "x")
        assert x is not None
        if x.dim() not in (2, 3):
            raise ValueError(f"x must have shape [N, d] or [B, N, d], not {list(x.shape)}")
        if x.dim() == 2:
            x = x.expand(adj.size(0) if adj is not None and adj.dim() == 3 else 1, -1, -1)
        if mask is None and isinstance(outer.mask, Tensor) and outer.mask.shape == x.shape[:2]:
            mask = outer.mask
        padding = Padding(x, None if mask is None else mask.reshape(x.shape[:2]) != 0)
        pairs = padding.complete(self.self_pairs)
        batch = outer.batch.batch if isinstance(outer.batch, Complete) else outer.batch
        if batch is not None and x.size(0) == 1 and batch.shape == x.shape[1:2]:
            # One matrix holds all the graphs as blocks.
            pairs = Complete(padding.pack(batch.unsqueeze(0)), self_pairs=self.self_pairs)
        elif batch is not None and mask is None and not torch.compiler.is_compiling():
            self._check_not_padded(x, batch)
        arguments = {**call.arguments, "x": padding.pack(x), "padding": padding}
        out = padding.unpack(self.runner.run(layer, Call(arguments, 0), pairs))
        if call.arguments.get("mask") is None:
            return out
        # Under autocast, PyG's product with the mask brings back the input's precision.
        return out.to(torch.promote_types(out.dtype, x.dtype))

    def _check_not_padded(self, x: Tensor, batch: Tensor) -> None:
        sizes = batch.bincount()
        if len(sizes) == x.size(0) > 0 and sizes.min() < sizes.max() == x.size(1):
            raise ValueError(
                f"'{self.name}' got padded graphs without a mask, so the padding would count as "
                "nodes. Hand the layer the mask that to_dense_batch returns."
            )
