"""Makes stock PyG models fully adjacent in one line, and races them against explicit edges."""

import copy
import importlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._common import Record
from oversquash_ext._common.measure import peak_bytes, relative_error, take_turns
from oversquash_ext._common.output import progress, table
from oversquash_ext._convert.api import fully_adjacent

_GRAPHS, _WIDTH = 4, 32
_MODELS = {"GCN": {"num_layers": 3}, "GAT": {"num_layers": 3, "heads": 4}}
# In float64, GAT on explicit edges takes about 1.2 kB for each pair.
_MAX_PAIRS = 2_000_000
_TOLERANCE = 1e-9
_TURNS, _TURN_SECONDS = 3, 0.15


def run(sizes: Sequence[int], device: torch.device) -> Record:
    torch.manual_seed(0)
    races: list[Record] = []
    for name, keywords in _MODELS.items():
        model = getattr(importlib.import_module("torch_geometric.nn"), name)
        stock, rows = model(_WIDTH, _WIDTH, **keywords).to(device), []
        for size in sizes:
            progress(f"{name} on {_GRAPHS} graphs of {size:,} nodes")
            rows.append(_compare(stock, size, device))
        spelled = ", ".join(f"{keyword}={value}" for keyword, value in keywords.items())
        races.append({"model": f"{name}({_WIDTH}, {_WIDTH}, {spelled})", "rows": rows})
    agree = all(row["agrees"] is not False for race in races for row in race["rows"])
    return {"graphs": _GRAPHS, "races": races, "ok": agree}


def _compare(stock: Any, size: int, device: torch.device) -> Record:
    nodes = torch.arange(_GRAPHS * size, device=device).view(_GRAPHS, size)
    ring = torch.stack([nodes.flatten(), nodes.roll(1, 1).flatten()])
    edge_index, batch = torch.cat([ring, ring.flip(0)], 1), nodes.flatten() // size
    x = torch.randn(_GRAPHS * size, _WIDTH, device=device)
    pairs = _GRAPHS * size * size

    def training_step(model: torch.nn.Module) -> Callable[[], list[Tensor]]:
        parameters = list(model.parameters())
        features = x.to(parameters[0].dtype)

        def step() -> list[Tensor]:
            out = model(features, edge_index, batch=batch)
            return [out, *torch.autograd.grad(out.square().mean(), parameters)]

        return step

    def costs(**models: torch.nn.Module) -> Record:
        steps = {name: training_step(model) for name, model in models.items()}
        peaks = {name: peak_bytes(step, device) for name, step in steps.items()}
        times = take_turns(steps, device, _TURNS, _TURN_SECONDS)
        return {
            name: {"peak_bytes": peaks[name], "seconds": statistics.median(times[name])}
            for name in steps
        }

    ours = fully_adjacent(copy.deepcopy(stock))
    row: Record = {"nodes_per_graph": size, "pairs": pairs}
    if pairs > _MAX_PAIRS:
        return {**row, **costs(ours=ours), "explicit": None, "error": None, "agrees": None}

    all_pairs = torch.cat([torch.cartesian_prod(own, own) for own in nodes]).T.contiguous()
    explicit = copy.deepcopy(stock)
    explicit.convs[-1].register_forward_pre_hook(lambda _, args: (args[0], all_pairs))
    row |= costs(ours=ours, explicit=explicit)

    def results(model: torch.nn.Module) -> list[Tensor]:
        # Gradients as one vector: some are zero but for rounding, and have no scale of their own.
        out, *gradients = training_step(model.double())()
        return [out, torch.cat([gradient.flatten() for gradient in gradients])]

    error = relative_error(results(ours), results(explicit))
    return {**row, "error": error, "agrees": error is not None and error < _TOLERANCE}


def _describe_race(race: Record) -> list[str]:
    def cells(cost: Record | None) -> list[str]:
        if cost is None:
            return ["-", "-"]
        return [f"{cost['seconds'] * 1e3:,.1f}", f"{cost['peak_bytes'] / 1e6:,.1f}"]

    rows = [["nodes", "pairs", "ours ms", "ours MB", "explicit ms", "explicit MB", "difference"]]
    for row in race["rows"]:
        difference = "-" if row["error"] is None else f"{row['error']:.0e}"
        sizes = [f"{row['nodes_per_graph']:,}", f"{row['pairs']:,}"]
        rows.append([*sizes, *cells(row["ours"]), *cells(row["explicit"]), difference])
    line = f"oversquash_ext.fully_adjacent(torch_geometric.nn.{race['model']})"
    return ["", line, "", table(rows)]


def describe(report: Record) -> list[str]:
    return [
        f"Forward and backward of whole models on {report['graphs']} ring graphs "
        f"({report['device']}, float32),",
        "beside the same models with ready-made complete edges in their last layer:",
        *(line for race in report["races"] for line in _describe_race(race)),
        "",
        "nodes: in each graph. MB: peak tensor memory, not counting the inputs.",
        "difference: the largest in outputs and gradients, relative, in float64.",
        f"Explicit edges are not run above {_MAX_PAIRS:,} pairs.",
        "Wherever both ran, they agree." if report["ok"] else "The results DISAGREE.",
    ]
