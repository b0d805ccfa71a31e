"""Writes the tables in docs/accelerate.md from the adapters. Run it after changing one."""

import warnings
from collections import defaultdict

import torch
import torch_geometric.nn as pyg
from torch import nn

import oversquash_ext as ox
from oversquash_ext._convert.on_edges import plans_on_edges
from oversquash_ext._convert.on_pairs import FullyAdjacentForward
from oversquash_ext._convert.pair_values import PairValues
from oversquash_ext._convert.plans import Plan

from pyg_support import (
    ALL_CLASSES,
    FAST,
    Holder,
    edge_conv,
    edge_inputs,
    make_default,
    mlp,
    node_inputs,
    problem,
)
from support import ROOT

PAGE = ROOT / "docs" / "accelerate.md"
MARK = "<!-- python_tests/layer_table.py writes the rest of this page. -->"
NEED_OTHER_LIBRARIES = ("CuGraph", "DynamicEdge", "FusedGAT", "GravNet", "Spline", "XConv")
NEED_OTHER_LIBRARIES += ("PANConv",)
BLOCKS = ("AntiSymmetricConv", "DirGNNConv", "GPSConv", "HeteroConv")
DENSE = ("DenseGCNConv", "DenseGINConv", "DenseGraphConv", "DenseSAGEConv", "DenseGATConv")

# Options that change the method, by class. An empty text stands for the defaults.
OPTIONS = {
    "APPNP": {"": FAST["APPNP"], "training with dropout": lambda: pyg.APPNP(2, 0.1, 0.5)},
    "FiLMConv": {"": FAST["FiLMConv"], "with max, or a rare activation": FAST["FiLMConv max"]},
    "GATConv": {
        "": FAST["GATConv"],
        "training with dropout": lambda: pyg.GATConv(5, 6, dropout=0.5),
    },
    "EdgeConv": {
        "Linear and ReLU with max": FAST["EdgeConv"],
        "Linear and an activation with sum or mean": lambda: edge_conv(nn.ELU(), aggr="sum"),
        "deeper": FAST["EdgeConv deep"],
        "training a BatchNorm": lambda: pyg.EdgeConv(mlp(10, 7, 6)),
    },
    "PNAConv": {"": FAST["PNAConv"], "`pre_layers` > 1": FAST["PNAConv deep"]},
}


def _plan(layer):
    values = PairValues(layer, None, None, None, 0)
    return FullyAdjacentForward(layer, values, "", self_pairs=True).static_plans(layer)[1]


def _cells(name, layer):
    plan, sparse = _plan(layer), plans_on_edges(layer)[1]
    how = (
        plan[1:3] if isinstance(plan, Plan) else ("its own code, in tiles", "n² d time, n d memory")
    )
    accelerated = "its own code" if name not in DENSE else "left alone"
    return *how, "fast form" if isinstance(sparse, Plan) else accelerated


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def _cost_of_own_code(conv):
    _plan(conv)
    x, edge_index, batch = problem()
    if isinstance(conv, pyg.DNAConv):
        x = torch.stack([x, x], 1)
    model = ox.fully_adjacent(Holder(conv.double()), steps="all")
    others = node_inputs(conv, len(x)) | edge_inputs(conv, edge_index.size(1))
    with warnings.catch_warnings(action="ignore"):
        model(batch if isinstance(conv, pyg.WLConv) else x, edge_index, others, batch=batch)
    return ox.explain(model).rpartition("cost ")[2]


def page():
    fast = [name for name in FAST if " " not in name]
    by_method = defaultdict(list)
    for name in fast:
        for option, make in OPTIONS.get(name, {"": FAST[name]}).items():
            by_method[_cells(name, make())].append(
                f"`{name}` ({option})" if option else f"`{name}`"
            )
    for name in DENSE:
        arguments = [nn.Identity()] if name == "DenseGINConv" else [5, 6]
        by_method[_cells(name, getattr(pyg, name)(*arguments))].append(f"`{name}`")
    rows = [f"| {', '.join(names)} | {' | '.join(cells)} |" for cells, names in by_method.items()]
    by_cost, by_refusal = defaultdict(list), defaultdict(list)
    for name in sorted(set(ALL_CLASSES) - {*fast, *BLOCKS}):
        if not name.startswith(NEED_OTHER_LIBRARIES):
            try:
                by_cost[_cost_of_own_code(make_default(name))].append(name)
            except TypeError as error:
                by_refusal[str(error).partition(": ")[2].rstrip(".")].append(name)
    by_cost.update({f"refused: {reason}": names for reason, names in by_refusal.items()})
    lowered = [f"| {_listed(names)} | {cost} |" for cost, names in sorted(by_cost.items())]
    parts = [
        PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK,
        "These have a fast form under FA; their subclasses do not. Costs are for one graph of n "
        "nodes and width d,\nwith K hops, and leave out the linear maps.",
        "\n".join(["| layers | FA method | FA cost | `accelerate` |", "|---" * 4 + "|", *rows]),
        "The others run [their own code](your-own-layer.md). With their default options:",
        "\n".join(["| layers | FA cost |", "|---|---|", *lowered]),
        f"{_listed(BLOCKS)} are served through the layers within them.\nLayers that need a library "
        "beside PyG run their own code if they take an `edge_index`, and are refused otherwise.",
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
