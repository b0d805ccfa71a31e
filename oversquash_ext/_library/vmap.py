"""How `torch.func.vmap` passes through the registered ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# For each argument, the dimension that is mapped over, or None.
Dims = Sequence[int | None]


def vmap_rule(call: Callable[..., Any], by_channel: Sequence[int]) -> Callable[..., Any]:
    """One call on wider rows if only the arguments at `by_channel` are mapped, or else a loop."""

    def rule(info: Any, dims: Dims, *args: Any) -> tuple[Any, Any]:
        if all(dim is None or place in by_channel for place, dim in enumerate(dims)):
            return _as_channels(call, info.batch_size, dims, args, by_channel)
        return _one_by_one(call, info.batch_size, dims, args)

    return rule


def _as_channels(
    call: Callable[..., Any], size: int, dims: Dims, args: Sequence[Any], places: Sequence[int]
) -> tuple[Any, Any]:
    widened, width = list(args), 0
    for place in places:
        if (rows := args[place]) is not None:
            dim = dims[place]
            rows = rows.unsqueeze(1).expand(-1, size, -1) if dim is None else rows.movedim(dim, 1)
            widened[place], width = rows.flatten(1), rows.size(2)
    outs = call(*widened)
    # An output that is no matrix stands in for an absent one.
    return (
        _each(lambda out: out.unflatten(1, (size, width)) if out.dim() == 2 else out, outs),
        _each(lambda out: 1 if out.dim() == 2 else None, outs),
    )


def _one_by_one(
    call: Callable[..., Any], size: int, dims: Dims, args: Sequence[Any]
) -> tuple[Any, Any]:
    def samples(arg: Tensor, dim: int) -> Sequence[Tensor]:
        # An empty batch runs one sample of zeros, for the shapes of the results.
        return arg.unbind(dim) if size else [arg.sum(dim, dtype=arg.dtype)]

    columns = [
        [arg] * max(size, 1) if dim is None else samples(arg, dim)
        for arg, dim in zip(args, dims, strict=True)
    ]

    def stacked(*parts: Tensor) -> Tensor:
        if any(part.shape != parts[0].shape for part in parts):
            raise ValueError(
                "vmap cannot map over graphs or indices whose results differ in size. Join the "
                "graphs into one batch instead, or for `scatter` give dim_size."
            )
        return torch.stack(parts)[:size]

    outs = _each(stacked, *(call(*sample) for sample in zip(*columns, strict=True)))
    return outs, _each(lambda _: 0, outs)


def _each(function: Callable[..., Any], *results: Any) -> Any:
    """Maps over the outputs of an op, which returns a tensor or a tuple of them."""
    if isinstance(results[0], Tensor):
        return function(*results)
    return tuple(map(function, *results))
