"""`benchmark`, which races two copies of a model."""

import gc
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from oversquash_ext import _native
from oversquash_ext._common.measure import TURN_SECONDS, TURNS, take_turns
from oversquash_ext._convert.api import accelerate, restore
from oversquash_ext._convert.copying import random_streams_kept
from oversquash_ext._convert.dry_run import tensors_in
from oversquash_ext._convert.find_layers import check_model
from oversquash_ext._convert.patch import runner_of
from oversquash_ext._tools.benchmark import agreement
from oversquash_ext._tools.benchmark.apart import copy_of, left_as_it_is, never_called
from oversquash_ext._tools.benchmark.entrant import (
    Entrant,
    Inputs,
    contexts_in,
    fully_adjacent_parts,
    with_listed_edges,
)
from oversquash_ext._tools.benchmark.result import Benchmark, timing
from oversquash_ext.graph._checks import as_count
from oversquash_ext.ops._checks import check_finite

Change = Callable[[nn.Module], nn.Module | None]


def benchmark(
    model: nn.Module,
    /,
    *args: Any,
    change: Change | None = None,
    backward: bool = True,
    turns: int = TURNS,
    turn_seconds: float = TURN_SECONDS,
    **kwargs: Any,
) -> Benchmark:
    """Times a model on your input, before and after a change.

    Both sides are copies, in the mode that the model is in. So its weights, gradients and
    statistics stay as they are, as do the input and the random streams of torch, NumPy and Python.
    Its hooks do run. After a warm-up the two take turns, so that a slow spell of the machine hits
    both, and each call gets a fresh copy of the input outside its time. On CUDA, each call is
    waited for, and torch's peak-memory statistics are reset.

    Args:
        model: any module. If it has been through `accelerate` or `fully_adjacent` and no `change`
            is given, it is raced against its restored copy. Lazy weights are made in the copies.
        *args: the model's input, such as `x` [N, F] and `edge_index` [2, E], or a PyG `Batch`.
            Where an accelerated `model` is handed an `Adjacency`, its restored copy gets the edges.
        change: a function that changes a model in place, or returns another: `fully_adjacent`,
            `torch.compile` or your own. By default `accelerate`.
        backward: also time the backward pass, from a dense gradient for each tensor in the output,
            be that a tuple, a dict or a `Data`. Otherwise the model runs under `torch.no_grad`.
        turns: the number of turns that each side takes.
        turn_seconds: the least length of a turn, which has at least one call.
        **kwargs: the model's other input. `batch`, `batch_dict` and `mask` go only to a side that
            takes them.

    Returns:
        A `Benchmark`, with the medians, their spread and ratio, the peaks of memory, and whether
        the results agree. Results that differ are compared again without dropout and in float64.

    Examples:
        >>> from torch_geometric.nn import GCN
        >>> model = GCN(16, 16, num_layers=3)
        >>> x, edge_index = torch.randn(500, 16), torch.randint(500, (2, 4000))
        >>> ox.benchmark(model, x, edge_index, turn_seconds=0.01)
        Forward and backward in training mode (cpu, ...)
                median ms  middle half, ms  calls  peak MB
        before ...
         after ...
        The changed model is ... times ...
        Results agree (relative difference ...).
        >>> batch = torch.zeros(500, dtype=torch.int64)
        >>> result = ox.benchmark(
        ...     model, x, edge_index, batch=batch, change=ox.fully_adjacent, turn_seconds=0.01
        ... )
        >>> result.after["peak_bytes"] < result.before["peak_bytes"]
        True
    """
    check_model(model)
    _refuse_a_changed_part(model)
    if change is not None and (isinstance(change, nn.Module) or not callable(change)):
        raise TypeError(
            "change must be a function of a model, such as oversquash_ext.fully_adjacent, not "
            f"{type(change).__name__}"
        )
    check_finite(turn_seconds, "turn_seconds")
    if as_count(turns, "turns") < 1 or turn_seconds < 0:
        raise ValueError(
            f"turns must be 1 or more and turn_seconds 0 or more, not {turns} and {turn_seconds}"
        )
    inputs = args, kwargs
    device = _device_of(model, inputs)
    cards = {device.index} if device.type == "cuda" else set()

    with torch.inference_mode(False), random_streams_kept(cards), left_as_it_is(model):
        source = _with_weights(model, inputs, backward)
        pair_of = partial(_pair, change=change, backward=backward)
        before, after = pair = pair_of(source, inputs)
        found = agreement.Agreement(None, None)
        if fully_adjacent_parts(before.model) == fully_adjacent_parts(after.model):
            found = agreement.check(pair, source, inputs, pair_of, cards)
        del source

        steps = {"before": before.step, "after": after.step}
        prepare = {"before": before.prepare, "after": after.prepare}
        take_turns(steps, device, 2, 0, prepare)  # First calls plan, and may compile.
        times = take_turns(steps, device, turns, turn_seconds, prepare)
        gc.collect()  # Or the profiler may see the trials' copies being freed.
        old, new = (
            timing(times[name], own.peak_bytes(device))
            for name, own in zip(steps, pair, strict=True)
        )

    set_up = {
        "backward": backward,
        "training": model.training,
        "device": torch.cuda.get_device_name(device) if cards else str(device),
        "threads": torch.get_num_threads(),
        "instruction_set": _native.binary.instruction_set(),
        "torch": str(torch.__version__),
    }
    return Benchmark(old["median_seconds"] / new["median_seconds"], old, new, *found, set_up)


def _refuse_a_changed_part(model: nn.Module) -> None:
    contexts = contexts_in(model)
    if any(own.context not in contexts for own in filter(None, map(runner_of, model.modules()))):
        raise ValueError(
            f"This {type(model).__name__} was changed as part of a larger model. Time that model, "
            "or restore it first."
        )


def _device_of(model: nn.Module, inputs: Inputs) -> torch.device:
    tensors = itertools.chain(model.parameters(), model.buffers(), tensors_in(inputs))
    devices = {own.device for own in tensors if own.device.type != "cpu"}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise ValueError(
            "benchmark times work on one real device, but the model and its input are on "
            f"{', '.join(sorted(map(str, devices)))}. Move them to one."
        )
    return devices.pop() if devices else torch.device("cpu")


def _with_weights(model: nn.Module, inputs: Inputs, backward: bool) -> nn.Module:
    """Returns a copy whose lazy weights have been made, so that both sides get the same."""
    trial = copy_of(model)
    is_lazy = any(map(nn.parameter.is_lazy, [*trial.parameters(), *trial.buffers()]))
    with never_called(model):
        Entrant(trial, inputs, backward).step()
    return trial if is_lazy else copy_of(model)


def _pair(
    source: nn.Module, inputs: Inputs, change: Change | None, backward: bool
) -> agreement.Pair:
    before, after, plain_inputs = copy_of(source), copy_of(source), inputs
    if change is None and (contexts := contexts_in(source)):
        restore(before)
        if any(context.unpacks_graphs for context in contexts):
            plain_inputs = with_listed_edges(inputs)
    elif (changed := (change or accelerate)(after)) is not None:
        if not isinstance(changed, nn.Module):
            raise TypeError(f"change must return a model or None, not {type(changed).__name__}")
        after = changed
    return Entrant(before, plain_inputs, backward), Entrant(after, inputs, backward)
