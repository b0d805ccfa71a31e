"""Makes a stock PyG model fully adjacent in one line, and races it against explicit edges."""

import argparse
import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oversquash_ext.cli._command import CommandError, Report, parse_device, progress, table
from oversquash_ext.cli._measure import median_seconds, peak_bytes, relative_error
from oversquash_ext.pyg import fully_adjacent

_GRAPHS, _WIDTH = 4, 32
_SIZES = [16, 64, 256, 1024, 4096, 65536]
_MAX_NODES = 500_000
# Explicit edges take about 0.4 kB for each pair at this width.
_MAX_PAIRS = 5_000_000
_TOLERANCE = 1e-9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=_SIZES, metavar="N", help="nodes in each graph"
    )


def run(options: argparse.Namespace) -> Report:
    if importlib.util.find_spec("torch_geometric") is None:
        raise CommandError("the demo changes a PyG model. Install PyG: pip install torch-geometric")
    if not all(1 <= size <= _MAX_NODES for size in options.sizes):
        raise CommandError(f"--sizes must lie between 1 and {_MAX_NODES:,}")
    device = parse_device(options.device)
    torch.manual_seed(0)
    stock = importlib.import_module("torch_geometric.nn").GCN(_WIDTH, _WIDTH, num_layers=3)
    rows = []
    for size in options.sizes:
        progress(f"{_GRAPHS} graphs of {size:,} nodes")
        rows.append(_compare(stock.to(device), size, device))
    return {
        "model": f"{type(stock).__name__}({_WIDTH}, {_WIDTH}, num_layers=3)",
        "device": str(device),
        "graphs": _GRAPHS,
        "rows": rows,
        "ok": all(row["agrees"] is not False for row in rows),
    }


def _compare(stock: Any, size: int, device: torch.device) -> Report:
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

    def cost(model: torch.nn.Module) -> Report:
        step = training_step(model)
        return {"peak_bytes": peak_bytes(step, device), "seconds": median_seconds(step, device)}

    ours = fully_adjacent(copy.deepcopy(stock))
    row = {"nodes_per_graph": size, "pairs": pairs, "ours": cost(ours)}
    if pairs > _MAX_PAIRS:
        return {**row, "explicit": None, "error": None, "agrees": None}

    all_pairs = torch.cat([torch.cartesian_prod(own, own) for own in nodes]).T.contiguous()
    explicit = copy.deepcopy(stock)
    explicit.convs[-1].register_forward_pre_hook(lambda _, args: (args[0], all_pairs))
    row["explicit"] = cost(explicit)
    error = relative_error(training_step(ours.double())(), training_step(explicit.double())())
    return {**row, "error": error, "agrees": error is not None and error < _TOLERANCE}


def describe(report: Report) -> str:
    def cells(cost: Report | None) -> list[str]:
        if cost is None:
            return ["-", "-"]
        return [f"{cost['seconds'] * 1e3:,.1f}", f"{cost['peak_bytes'] / 1e6:,.1f}"]

    rows = [["nodes", "pairs", "ours ms", "ours MB", "explicit ms", "explicit MB", "difference"]]
    for row in report["rows"]:
        difference = "-" if row["error"] is None else f"{row['error']:.0e}"
        sizes = [f"{row['nodes_per_graph']:,}", f"{row['pairs']:,}"]
        rows.append([*sizes, *cells(row["ours"]), *cells(row["explicit"]), difference])
    return "\n".join(
        [
            f"    model = torch_geometric.nn.{report['model']}",
            "    oversquash_ext.fully_adjacent(model)",
            "",
            f"Forward and backward of the whole model on {report['graphs']} ring graphs "
            f"({report['device']}, float32),",
            "beside the same model with ready-made complete edges in its last layer:",
            "",
            table(rows),
            "",
            "nodes: in each graph. MB: peak tensor memory, not counting the inputs.",
            "difference: the largest in outputs and gradients, relative, in float64.",
            f"Explicit edges are not run above {_MAX_PAIRS:,} pairs.",
            "Wherever both ran, they agree." if report["ok"] else "The results DISAGREE.",
        ]
    )
