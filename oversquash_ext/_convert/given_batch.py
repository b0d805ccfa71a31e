"""`graphs`, which gives the batch to the changed layers that run within a block."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tensors import backward_pass_id
from oversquash_ext.graph import Complete


class Block:
    """One running `with graphs(...)`. `arguments` are as a model's call would have them."""

    backward_id = -1

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        if not torch.compiler.is_compiling():
            self.backward_id = backward_pass_id()

    def given(self, name: str) -> Any:
        """Returns the batch or the mask, be it in a Data."""
        found = self.arguments.get(name)
        return getattr(self.arguments.get("graphs"), name, None) if found is None else found


_block: ContextVar[Block | None] = ContextVar("graphs", default=None)
_traceable = threading.local()  # torch.compile cannot read a ContextVar.


def current_block() -> Block | None:
    """Returns the innermost block, unless checkpointing replays what ran in another."""
    if torch.compiler.is_compiling():
        return getattr(_traceable, "block", None)
    block = _block.get()
    return block if block is None or block.backward_id == backward_pass_id() else None


@contextmanager
def graphs(batch: Any = None, *, mask: Tensor | None = None) -> Iterator[None]:
    """Gives the batch to every fully-adjacent layer that runs inside, by whatever method.

    It holds for this thread or asyncio task alone, and blocks may nest. A batch that a model or a
    layer is handed within the block comes first.

    Args:
        batch: [N], the graph of each node, a `Complete` or a PyG `Batch`. For two sets of nodes, a
            pair of batches; for several node types, a `batch_dict`.
        mask: [B, N], the real nodes of padded input, for dense layers.

    Examples:
        >>> layer = ox.nn.FullyAdjacent(ox.nn.GINConv(torch.nn.Identity()))  # xᵢ + Σⱼ xⱼ
        >>> with ox.graphs(torch.tensor([0, 0, 1])):
        ...     layer(torch.ones(3, 1)).tolist()
        [[3.0], [3.0], [2.0]]
    """
    arguments = {} if mask is None and batch is None else _as_arguments(batch, mask)
    if not arguments:
        raise TypeError("graphs needs a batch or a mask, but got None. A lone Data has no batch.")
    block, outer = Block(arguments), getattr(_traceable, "block", None)
    token = None if torch.compiler.is_compiling() else _block.set(block)
    _traceable.block = block
    try:
        yield
    finally:
        if token is not None:
            _block.reset(token)
        _traceable.block = outer if token is None else _block.get()


def _as_arguments(batch: Any, mask: Tensor | None) -> dict[str, Any]:
    found: dict[str, Any] = {} if mask is None else {"mask": mask}
    if hasattr(batch, "node_stores"):
        stores = batch.node_stores
        if mask is None and not any("batch" in own or "mask" in own for own in stores):
            raise ValueError(
                f"This {type(batch).__name__} has no batch. If the input is always one graph, say "
                "so with fully_adjacent(model, single_graph=True)."
            )
        return found | {"graphs": batch}
    if batch is None:
        return found
    if not isinstance(batch, Complete):
        several = list(batch.values()) if isinstance(batch, Mapping) else batch
        for own in several if isinstance(several, (tuple, list)) else [batch]:
            Complete._check_batch(own)
    return found | {"batch": batch}
