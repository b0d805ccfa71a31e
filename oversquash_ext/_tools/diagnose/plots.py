import itertools
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from oversquash_ext._common import Record
from oversquash_ext._common.output import new_figure, printable
from oversquash_ext._tools.diagnose.source import Source
from oversquash_ext._topology.curvature import curvatures
from oversquash_ext._topology.graph import Graph
from oversquash_ext._topology.matrix import among, edges_once, neighbours
from oversquash_ext._topology.partition import Floats, Integers
from oversquash_ext.diagnostics import leaf_share

_WHOLE_NODES, _EXCERPT_NODES = 150, 60
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_COLOURS = LinearSegmentedColormap.from_list("curvature", ["#d7191c", "#c8c8c8", "#2c7bb6"])


class Excerpt(NamedTuple):
    """A piece of a graph that is small enough to draw. Its nodes are numbered from 0."""

    title: str
    edges: Integers
    curvature: Floats
    labels: dict[int, str]


def figures(report: Record, curvature: Floats | None, worst: Excerpt | None) -> dict[str, Figure]:
    found = {"overview": _overview(report, curvature)}
    return found if worst is None else found | {"bottlenecks": _bottlenecks(worst)}


def _overview(report: Record, curvature: Floats | None) -> Figure:
    layers = report["layers"]
    figure, grid = (
        (new_figure(11, 3.5), (1, 3)) if curvature is None else (new_figure(9, 6), (2, 2))
    )
    figure.suptitle(f"{_label(report['name'], 60)}; the line marks {layers} layers", **_AS_TEXT)
    field, beyond, share, *others = figure.subplots(*grid).flat
    for axes, key, title in [
        (field, "receptive_field", "Nodes within reach of a node"),
        (beyond, "under_reaching", "Share of pairs out of reach"),
        (share, "source_share", "Weight of a source on its arrival"),
    ]:
        curve = report[key]
        axes.errorbar(range(len(curve["value"])), curve["value"], curve["error"], marker="o")
        axes.axvline(layers, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="hops", yscale="linear" if axes is beyond else "log")
        axes.locator_params(axis="x", integer=True)
    beyond.set_ylim(0, 1.03)
    depths = range(len(report["source_share"]["value"]))
    share.plot(depths, list(map(leaf_share, depths)), ":", color="grey", label="binary tree")
    share.legend()
    if curvature is not None:
        counts, bounds = np.histogram(curvature, np.linspace(-2.05, 1.55, 37))
        middles, [axes] = (bounds[1:] + bounds[:-1]) / 2, others
        axes.bar(middles, counts, 0.09, color=_COLOURS(Normalize(-1, 1)(middles)))
        edges = "Sampled edges" if report["curvature"]["min_error"] else "Edges"
        axes.set(title=f"{edges} by curvature", xlabel="Balanced Forman curvature; bottlenecks < 0")
    return figure


def excerpt(source: Source, graph: Graph, ends: Integers) -> Excerpt:
    """The component of the most negative edge or, if that is large, the edge's surroundings."""
    nodes = graph.components.nodes_in(graph.components.group_of[ends[0]])
    title = _label(source.name, 30)
    if len(graph.graphs) > 1:
        title += f", graph {graph.graphs.group_of[ends[0]] + 1}"
    if len(nodes) > _WHOLE_NODES:
        nodes = _surroundings(graph, ends)
        title += f": {len(nodes)} nodes round the most negative edge"
    edges = edges_once(among(graph.matrix, nodes))
    labels = {nodes.tolist().index(end): _label(source.node_name(end), 30) for end in ends.tolist()}
    return Excerpt(title, edges, curvatures(graph.matrix, nodes[edges]), labels)


def _label(name: str, length: int) -> str:
    return printable(name if len(name) <= length else f"{name[: length - 1]}…")


def _bottlenecks(worst: Excerpt) -> Figure:
    title, edges, values, labels = worst
    layout = nx.kamada_kawai_layout(nx.Graph(edges.T.tolist()))
    places = np.array([layout[node] for node in range(len(layout))])
    figure, order = new_figure(7, 5.5), values.argsort()[::-1]
    axes, extent = figure.subplots(), max(-values.min(), 0.5)
    lines = LineCollection(
        list(places[edges.T[order]]),
        array=values[order],
        cmap=_COLOURS,
        norm=Normalize(-extent, extent),
        linewidths=1.2 + 3 * (-values[order] / extent).clip(0),
    )
    axes.add_collection(lines)
    axes.scatter(places[:, 0], places[:, 1], s=14, color="black", zorder=3)
    for node, label in labels.items():
        axes.text(places[node, 0], places[node, 1], f" {label}", va="bottom", **_AS_TEXT)
    axes.set_title(title, **_AS_TEXT)
    axes.set_axis_off()
    figure.colorbar(lines, label="curvature: red edges are bottlenecks", shrink=0.7, extend="max")
    return figure


def _surroundings(graph: Graph, ends: Integers) -> Integers:
    """Grows outwards, a neighbour of each node in turn, so that neither end takes all the room."""
    chosen = dict.fromkeys(ends.tolist())
    rim = list(chosen)
    while len(chosen) < _EXCERPT_NODES:
        turns = itertools.zip_longest(*(neighbours(graph.matrix, node).tolist() for node in rim))
        rim = [node for node in itertools.chain(*turns) if node is not None and node not in chosen]
        chosen |= dict.fromkeys(rim)
    return np.array(list(chosen)[:_EXCERPT_NODES])
