"""Tells a layer that activation checkpointing runs again what it ran on the first time."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oversquash_ext._compat.tensors import tree_leaves


class Replay(NamedTuple):
    name: str
    address: int  # of its edges
    checksum: Tensor | None  # of its nodes' features
    pairs: Any
    steps: tuple[bool, ...]

    def is_like(self, other: "Replay") -> bool:
        if self.steps != other.steps:
            return False
        return self.pairs is None or self.pairs.is_like(other.pairs)


def address_of(edges: Any) -> int:
    """Tells edges apart. Reentrant checkpointing replays a layer on detached aliases."""
    is_dense = isinstance(edges, Tensor) and edges.layout == torch.strided
    return edges.data_ptr() if is_dense else id(edges)


def checksum_of(nodes: Any) -> Tensor:
    """Tells apart the calls that share their edges."""
    sums = []
    for own in tree_leaves(nodes):
        if isinstance(own, Tensor) and own.layout == torch.strided:
            values = own.detach().double().nan_to_num(0, 0, 0).flatten().square()
            # Uneven weights, since the features may be normalised.
            sums.append(values @ (2 + torch.arange(len(values), device=own.device).double().sin()))
    return torch.stack([own.to(sums[0].device) for own in sums]).sum() if sums else torch.zeros(())


def find_replay(
    replays: Iterable[Replay], name: str, edges: Any, nodes: Any, *, is_same_pass: bool
) -> Replay:
    """Unless they are known to be of the same pass, only those with the same input can serve."""
    calls = [own for own in replays if own.name == name]
    if not is_same_pass or (not _are_alike(calls) and calls[0].checksum is not None):
        checksum = checksum_of(nodes)
        calls = [own for own in calls if own.checksum is not None and _near(own.checksum, checksum)]
        exact = [own for own in calls if _near(own.checksum, checksum, 0)]
        calls = calls if _are_alike(calls) or not exact else exact
    if not _are_alike(calls):
        calls = [own for own in calls if own.address == address_of(edges)]
    if calls and _are_alike(calls):
        return calls[0]
    raise RuntimeError(
        f"Checkpointing runs the fully-adjacent layer '{name}' again, and nothing shows which of "
        "its calls that repeats. That happens in a block that the model's output does not depend "
        "on, and where calls with one input differ in their batch or steps. There, use "
        "oversquash_ext.nn.FullyAdjacent(conv)(x, batch)."
    )


def _are_alike(calls: list[Replay]) -> bool:
    return all(own.is_like(calls[0]) for own in calls[1:])


def _near(one: Any, other: Tensor, share: float = 1e-5) -> bool:
    """A GPU's atomic sums do not repeat to the last bit."""
    return abs(float(one) - float(other)) <= share * float(other)
