"""`attention_weights`, and what it gives."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._convert.find_layers import check_model
from oversquash_ext._convert.inspection.watch import Watch, watching
from oversquash_ext._convert.module import FullyAdjacent
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.patch import runner_of
from oversquash_ext.graph._checks import check_dense

Targets = Tensor | Sequence[int] | int
_WHAT_IS_NEEDED = (
    "A layer must run inside the `with` block, in its thread. It must be a GAT, GATv2 or "
    "Transformer layer, or its own code must take a softmax over the edges: PyG's, or an exp "
    "divided by its sum into each node."
)


class AttentionWeights(Mapping[str, tuple[Tensor, Tensor]]):
    """`(edge_index, alpha)` by the name of each layer that has given weights."""

    def __init__(self, watches: dict[str, Watch]) -> None:
        self._watches = watches

    def runs(self, name: str) -> list[tuple[Tensor, Tensor]]:
        """Returns `(edge_index, alpha)` for each softmax that the layer took, in their order."""
        if name not in self._watches:
            raise KeyError(f"'{name}' is not among the layers looked at: {list(self._watches)}")
        if name not in self:
            raise KeyError(f"'{name}' gave no attention weights. {_WHAT_IS_NEEDED}")
        return list(self._watches[name].runs)

    def __getitem__(self, name: str) -> tuple[Tensor, Tensor]:
        first, *later = self.runs(name)
        if later:
            raise ValueError(
                f"'{name}' attended {1 + len(later)} times. weights.runs('{name}') lists them all."
            )
        return first

    def __contains__(self, name: Any) -> bool:
        return name in self._watches and bool(self._watches[name].runs)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._watches if name in self)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return f"AttentionWeights({list(self)})"


@contextmanager
def attention_weights(
    model: torch.nn.Module, targets: Targets | Mapping[str, Targets]
) -> Iterator[AttentionWeights]:
    """Collects the attention weights of chosen targets from the fully-adjacent layers that run.

    Within the block, call the model by any method. Only this thread's calls count, and the model's
    results stay as they are. Layers have their names from `model.named_modules()`. One without
    attention is left out, and it is an error if none has any.

    With `keep_edges=True`, a real edge has a row of its own, just before that of its pair. With
    `edge_weight="mean"`, a pair's 1/n is part of its weight, so each target's weights still sum to
    1.

    Args:
        model: a model that `fully_adjacent` has changed, or that holds or is a `FullyAdjacent`.
        targets: node numbers, or a bool [N]. Padded nodes are numbered as the rows of `x[mask]`. A
            dict gives them by the name of each layer to look at, as the node types of a
            heterogeneous model need.

    Yields:
        `weights`, where `weights[name]` is that layer's `(edge_index, alpha)`, of shapes [2, P] and
        [P, heads], for the P edges and pairs into the targets, sorted by target and then by source.
        `alpha` is taken before dropout, in 32 bits or more, and has no gradient. For a layer that
        attended several times, `weights[name]` raises, and `weights.runs(name)` lists them.

    Examples:
        >>> layer = ox.nn.FullyAdjacent(ox.nn.GATConv(8, 8))
        >>> with ox.attention_weights(layer, targets=[2]) as weights:
        ...     out = layer(torch.ones(4, 8), batch=torch.tensor([0, 0, 1, 1]))
        >>> [part.tolist() for part in weights[""]]  # the name of the model itself
        [[[2, 3], [2, 2]], [[0.5], [0.5]]]
    """
    runners = _fully_adjacent_runners(model)
    by_name = targets if isinstance(targets, Mapping) else dict.fromkeys(runners, targets)
    if not by_name or not by_name.keys() <= runners.keys():
        raise ValueError(
            f"targets names {list(by_name)}, but the fully-adjacent layers are {list(runners)}"
        )
    watches = {name: Watch(*runners[name], _checked(own)) for name, own in by_name.items()}
    weights = AttentionWeights(watches)
    with watching(list(watches.values())):
        yield weights
    if not weights:
        raise ValueError(
            f"No fully-adjacent attention layer ran among {list(watches)}. {_WHAT_IS_NEEDED}"
        )


def _fully_adjacent_runners(model: torch.nn.Module) -> dict[str, tuple[Any, torch.nn.Module]]:
    """Returns each one with the layer that it runs."""
    check_model(model)
    runners: dict[str, tuple[Any, torch.nn.Module]] = {}
    for name, module in model.named_modules():
        if isinstance(module, FullyAdjacent):
            runners[name] = module._runner, module.conv
        elif isinstance(runner := runner_of(module), FullyAdjacentForward):
            runners[name] = runner, module
    if not runners:
        raise ValueError(
            f"{type(model).__name__} has no fully-adjacent attention layer. Make one with "
            "fully_adjacent(model), or ask a layer on real edges to return_attention_weights."
        )
    return runners


def _checked(given: Targets) -> Tensor:
    targets = torch.atleast_1d(torch.as_tensor(given))
    check_dense(targets, "targets")
    if targets.dim() != 1:
        raise ValueError(
            f"targets must have one dimension, not shape {list(targets.shape)}. The nodes of a "
            "padded batch are numbered as the rows of x[mask]."
        )
    if len(targets) > 0 and targets.dtype not in (torch.bool, torch.int32, torch.int64):
        raise TypeError(f"targets must be bool, int32 or int64, not {targets.dtype}")
    return targets.clone()
