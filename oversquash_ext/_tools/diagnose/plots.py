import itertools

import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from oversquash_ext._common.output import new_figure
from oversquash_ext._tools.diagnose.source import Source
from oversquash_ext._tools.diagnose.survey import Survey
from oversquash_ext._topology.curvature import curvatures
from oversquash_ext._topology.matrix import among, edges_once, neighbours
from oversquash_ext._topology.partition import Integers
from oversquash_ext._topology.graph import Graph
from oversquash_ext.diagnostics import leaf_share

_WHOLE_NODES, _EXCERPT_NODES = 150, 60
_COLOURS = LinearSegmentedColormap.from_list("curvature", ["#d7191c", "#c8c8c8", "#2c7bb6"])


def overview(source: Source, found: Survey, layers: int) -> Figure:
    figure = new_figure(9, 6)
    figure.suptitle(f"{source.name}; the line marks {layers} layers", parse_math=False)
    field, beyond, share, curvature = figure.subplots(2, 2).flat
    for axes, key, title in [
        (field, "receptive_field", "Nodes within reach of a node"),
        (beyond, "under_reaching", "Share of pairs out of reach"),
        (share, "source_share", "Weight of a source on its arrival"),
    ]:
        curve = found.figures[key]
        axes.errorbar(range(len(curve["value"])), curve["value"], curve["error"], marker="o")
        axes.axvline(layers, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="hops", yscale="linear" if axes is beyond else "log")
        axes.locator_params(axis="x", integer=True)
    beyond.set_ylim(0, 1.03)
    depths = range(len(found.figures["source_share"]["value"]))
    share.plot(depths, list(map(leaf_share, depths)), ":", color="grey", label="binary tree")
    share.legend()
    counts, bounds = np.histogram(found.curvature, np.linspace(-2.05, 1.55, 37))
    middles = (bounds[1:] + bounds[:-1]) / 2
    curvature.bar(middles, counts, 0.09, color=_COLOURS(Normalize(-1, 1)(middles)))
    curvature.set(title="Edges by curvature", xlabel="Balanced Forman curvature; bottlenecks < 0")
    return figure


def bottlenecks(source: Source, found: Survey) -> Figure:
    """The component of the most negative edge or, if that is large, the edge's surroundings."""
    graph, ends = Graph(source.edge_index, source.num_nodes, source.batch), found.worst_edge
    nodes = graph.components.nodes_in(graph.components.group_of[ends[0]])
    title = source.name
    if len(graph.graphs) > 1:
        title += f", graph {graph.graphs.group_of[ends[0]] + 1}"
    if len(nodes) > _WHOLE_NODES:
        nodes = _surroundings(graph, ends)
        title += f": {len(nodes)} nodes round the most negative edge"
    edges = edges_once(among(graph.matrix, nodes))
    values = curvatures(graph.matrix, nodes[edges])
    layout = nx.kamada_kawai_layout(nx.Graph(edges.T.tolist()))
    places = np.array([layout[node] for node in range(len(nodes))])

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
    for node, (x, y) in zip(nodes.tolist(), places, strict=True):
        if node in ends:
            axes.text(x, y, f" {source.node_name(node)[:30]}", va="bottom", parse_math=False)
    axes.set_title(title, parse_math=False)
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
