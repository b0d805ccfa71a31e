from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from oversquash_ext._convert.arguments import Call
from oversquash_ext._convert.padding import Padding
from oversquash_ext._convert.pair_values import EDGE_ARGUMENTS, PairValues
from oversquash_ext._convert.runner import Runner
from oversquash_ext._layers.layer import (
    as_graph,
    complete_graph,
    promise_batch_norm_enough_rows,
    reset,
)
from oversquash_ext.graph import Complete, EdgesAndPairs
from oversquash_ext.graph._checks import check_dense
from oversquash_ext.graph._pairs import DEFAULT_MAX_PAIRS


class FullyAdjacent(torch.nn.Module):
    """One layer, run as if every node neighboured every node of its graph.

    It shares the layer's parameters under the layer's own names, so the two exchange checkpoints.
    The layer itself is not changed, and hooks registered on it do not run.

    Args:
        conv: a PyG layer, one from `oversquash_ext.nn`, or any module that takes `(x, edge_index)`.
        self_pairs: whether each node is its own neighbour. A `Complete` brings its own setting.
        single_graph: take [N, d] input without a `batch` to be one graph.
        edge_weight, edge_attr, edge_type, max_pairs: as in `fully_adjacent`.
    """

    conv: torch.nn.Module

    def __init__(
        self,
        conv: torch.nn.Module,
        *,
        self_pairs: bool = True,
        single_graph: bool = False,
        edge_weight: float | None = None,
        edge_attr: float | Sequence[float] | Tensor | None = None,
        edge_type: int | None = None,
        max_pairs: int = DEFAULT_MAX_PAIRS,
    ) -> None:
        super().__init__()
        if not isinstance(conv, torch.nn.Module):
            raise TypeError(f"conv must be a torch.nn.Module, not {type(conv).__name__}")
        values = PairValues.checked(edge_weight, edge_attr, edge_type, max_pairs)
        self._runner = Runner(conv, values, f"The fully-adjacent {type(conv).__name__}")
        _check_arguments(conv, self._runner)
        self._runner.warn_if_explicit(
            self._runner.forecast(conv, self_pairs=self_pairs, keep_edges=False)[0]
        )
        self.self_pairs = self_pairs
        self.single_graph = single_graph
        self.training = conv.training
        # Adopting the layer's tables, not the layer as a child, keeps a prefix off every key.
        for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            self.__dict__[table] = conv.__dict__[table]
        self.__dict__["conv"] = conv

    def train(self, mode: bool = True) -> Self:
        self.conv.train(mode)
        return super().train(mode)

    def reset_parameters(self) -> None:
        reset(self.conv)

    def extra_repr(self) -> str:
        return f"{type(self.conv).__name__}, self_pairs={self.self_pairs}"

    def forward(
        self,
        x: Tensor,
        batch: Tensor | Complete | EdgesAndPairs | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Takes [N, d] with `batch`, or padded [B, N, d] with an optional bool `mask` [B, N].

        The result has the same layout. Padding is never read, and gets zero output and gradient.
        """
        check_dense(x, "x")
        if x.dim() == 3:
            if batch is not None:
                raise ValueError("padded [B, N, d] input takes `mask=`, by keyword, and no batch")
            return self._run_padded(x, mask)
        if x.dim() != 2:
            raise ValueError(f"x must have shape [N, d] or [B, N, d], not {list(x.shape)}")
        if mask is not None:
            raise ValueError("a mask needs padded [B, N, d] input; with [N, d], pass `batch`")
        if batch is None and not self.single_graph:
            raise ValueError(
                "FullyAdjacent needs `batch`, the graph of each node, to keep graphs apart. If x "
                "is always one graph, say so with FullyAdjacent(conv, single_graph=True)."
            )
        graph = (
            batch if isinstance(batch, EdgesAndPairs) else complete_graph(x, batch, self.self_pairs)
        )
        as_graph(x if x.is_floating_point() else x.float(), graph)  # Some layers take integers.
        return self._run(x, graph)

    def _run(self, x: Tensor, graph: Complete | EdgesAndPairs) -> Any:
        conv: Any = self.conv
        if "_hook" in conv.__dict__ and hasattr(conv, "initialize_parameters"):
            conv.initialize_parameters(conv, (x,))  # A lazy PyG layer's hook, which is bypassed.
        arguments = {self._runner.nodes: x}
        pairs = graph.pairs if isinstance(graph, EdgesAndPairs) else graph
        if isinstance(graph, EdgesAndPairs) and graph.pair_type is None:
            graph = EdgesAndPairs(graph.edges, pairs, pair_type=self._runner.values.edge_type)
        if "batch" in self._runner.signature.names:
            arguments["batch"] = pairs.batch
        return self._runner.run(conv, Call(arguments, 1), graph)

    def _run_padded(self, x: Tensor, mask: Tensor | None) -> Tensor:
        padding = Padding(x, mask)
        rows = padding.pack(x)
        if mask is not None:
            promise_batch_norm_enough_rows(self, rows.size(0))
        return padding.unpack(self._run(rows, padding.complete(self.self_pairs)))


def _check_arguments(conv: torch.nn.Module, runner: Runner) -> None:
    supplied = (runner.nodes, runner.edges, "batch", *EDGE_ARGUMENTS)
    if missing := [name for name in runner.signature.required if name not in supplied]:
        raise TypeError(
            f"{type(conv).__name__} also needs {', '.join(missing)}, which FullyAdjacent does not "
            "take. Call the layer in a model, and use fully_adjacent(model)."
        )
    for name in runner.values.chosen():
        if name not in runner.signature.names:
            raise ValueError(f"{name} was set, but {type(conv).__name__} takes none")
