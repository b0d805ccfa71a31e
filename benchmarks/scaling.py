"""Plots time and memory against the size of one graph: python benchmarks/scaling.py FILE.png"""

import statistics
import sys

import torch
from matplotlib.figure import Figure

import oversquash_ext as ox
from oversquash_ext._common.measure import peak_bytes, take_turns

from layers import LAYERS
from racing import forward_and_backward

WIDTH = 64
SIZES = [30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000]
# The most nodes for each layer. Beyond them, quadratic cost makes a run take minutes.
OURS = {"GCNConv": 1_000_000, "GATConv": 1_000_000, "TransformerConv": 30_000}
MOST_FOR_PYG = 1000


def measure(layer, nodes, is_ours):
    """Milliseconds and peak megabytes of a step, with its features and edges."""
    conv, x = LAYERS[layer](WIDTH), torch.randn(nodes, WIDTH)
    if is_ours:
        module, graph = ox.nn.FullyAdjacent(conv), torch.zeros(nodes, dtype=torch.int64)
    else:
        module, graph = conv, torch.cartesian_prod(*[torch.arange(nodes)] * 2).T.contiguous()
    step = forward_and_backward(lambda x: module(x, graph), [x], conv.parameters())
    peak = peak_bytes(step, x.device) + 2 * x.nbytes + graph.nbytes
    times = take_turns({layer: step}, x.device, turns=3, seconds=0.15)[layer]
    return 1e3 * statistics.median(times), peak / 1e6


def main(path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True)
    for colour, (layer, most) in enumerate(OURS.items()):
        for label, limit, style in (("ours", most, "o-"), ("PyG, n² edges", MOST_FOR_PYG, "x--")):
            sizes = [nodes for nodes in SIZES if nodes <= limit]
            points = [measure(layer, nodes, label == "ours") for nodes in sizes]
            for nodes, (milliseconds, megabytes) in zip(sizes, points, strict=True):
                print(f"{layer}\t{label}\t{nodes}\t{milliseconds:.2f} ms\t{megabytes:.2f} MB")
            for panel, values in zip(panels, zip(*points, strict=True), strict=True):
                panel.loglog(sizes, values, style, color=f"C{colour}", label=f"{layer}: {label}")
    for panel, name in zip(panels, ("forward and backward, ms", "peak MB of tensors"), strict=True):
        panel.set(xlabel="nodes in the graph", ylabel=name)
        panel.grid(alpha=0.3)
    panels[1].legend(fontsize="small", loc="lower right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    torch.manual_seed(0)
    main(sys.argv[1])
