from typing import Self

import torch
from torch import Tensor

from oversquash_ext.graph import Complete
from oversquash_ext.graph._checks import check_dense, check_same_device
from oversquash_ext.graph._complete import check_mask
from oversquash_ext.nn._adapters import formula_for
from oversquash_ext.nn._layer import as_graph, reset


class FullyAdjacent(torch.nn.Module):
    """One layer, run as if every node neighboured every node of its graph.

    It shares the layer's parameters under the layer's own names, so the two exchange checkpoints.
    The layer itself is not changed, and hooks registered on it do not run.

    Args:
        conv: a supported PyG layer or one from `oversquash_ext.nn`.
        self_pairs: whether each node is its own neighbour. A `Complete` brings its own setting.
        single_graph: take [N, d] input without a `batch` to be one graph.
    """

    conv: torch.nn.Module

    def __init__(
        self, conv: torch.nn.Module, *, self_pairs: bool = True, single_graph: bool = False
    ) -> None:
        super().__init__()
        self._formula = formula_for(conv)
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
        self, x: Tensor, batch: Tensor | Complete | None = None, *, mask: Tensor | None = None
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
        return self._run(x, complete_graph(x, batch, self.self_pairs))

    def _run(self, x: Tensor, graph: Complete) -> Tensor:
        return self._formula(self.conv, x, graph)

    def _run_padded(self, x: Tensor, mask: Tensor | None) -> Tensor:
        graphs, slots = x.shape[:2]
        rows = x.flatten(0, 1)
        batch = torch.arange(graphs, device=x.device).unsqueeze(1).expand(graphs, slots).flatten()
        if mask is None:
            out = self._run(rows, Complete(batch, graphs, self_pairs=self.self_pairs))
        else:
            check_mask(mask)
            check_same_device(mask, "mask", x.device, "x")
            if mask.shape != x.shape[:2]:
                raise ValueError(f"mask must have shape {[graphs, slots]}, not {list(mask.shape)}")
            real = mask.flatten().nonzero().squeeze(1)
            if torch.compiler.is_compiling():
                _promise_batch_norm_enough_rows(self, real.size(0))
            graph = Complete(batch[real], graphs, self_pairs=self.self_pairs)
            packed = self._run(rows.index_select(0, real), graph)
            out = packed.new_zeros(rows.size(0), packed.size(1)).index_put_((real,), packed)
        return out.unflatten(0, (graphs, slots))


def _promise_batch_norm_enough_rows(layer: torch.nn.Module, rows: int) -> None:
    """BatchNorm branches on the row count, which the compiler cannot know. This checks it later."""
    for part in layer.modules():
        if isinstance(part, torch.nn.BatchNorm1d):
            torch._check(rows >= 1 + part.training)


def complete_graph(x: Tensor, batch: Tensor | Complete | None, self_pairs: bool) -> Complete:
    """All pairs among the rows of `x`, which are one graph if there is no `batch`."""
    if batch is None:
        zeros = torch.zeros(x.size(0), dtype=torch.int32, device=x.device)
        graph = Complete(zeros, 1, self_pairs=self_pairs)
    else:
        graph = batch if isinstance(batch, Complete) else Complete(batch, self_pairs=self_pairs)
    as_graph(x, graph)
    return graph
