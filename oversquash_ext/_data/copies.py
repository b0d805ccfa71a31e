"""Finds the graphs of a set that are copies of each other, however their nodes are numbered.

Copies always share a group. Colour refinement parts nearly all other graphs, and refinement of
pairs of nodes the regular ones. What is left, such as two strongly regular graphs of one kind,
counts as copies: to keep such graphs together leaks nothing.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Hashes = NDArray[np.uint64]
Numbers = NDArray[np.int64]
MAX_ROUNDS = 100
MAX_NODES_FOR_PAIRS = 256  # The work is cubic.
_BLOCK = 2**16  # Entries that are hashed at a time.


class _Graphs(NamedTuple):
    graph_of: Numbers
    colours: Hashes
    ends: Numbers
    edge_colours: Hashes

    def only(self, is_kept: NDArray[np.bool_]) -> "_Graphs":
        nodes = is_kept[self.graph_of]
        edges = nodes[self.ends[0]]
        ends = (nodes.cumsum() - 1)[self.ends[:, edges]]
        return _Graphs(self.graph_of[nodes], self.colours[nodes], ends, self.edge_colours[edges])


def copy_groups(
    edge_index: Tensor,
    sizes: Tensor,
    node_features: Tensor | list[Tensor] | None = None,
    edge_features: Tensor | list[Tensor] | None = None,
) -> Tensor:
    """Each graph's group: the number of the first graph of which it is a copy, or its own.

    Nodes are numbered through the set, graph after graph. Edges are directed, and may come in any
    order. Features have a row for each node or edge, and must be equal exactly.
    """
    counts, ends = sizes.cpu().long().numpy(), edge_index.cpu().long().numpy()
    graph_of = np.repeat(np.arange(len(counts)), counts)
    colours = _hash_rows(node_features, len(graph_of))
    graphs = _Graphs(graph_of, colours, ends, _hash_rows(edge_features, ends.shape[1]))
    keys, refined = _refine(graphs, len(counts))

    # Graphs of one key are copies if their nodes all differ in colour, or if all are listed alike.
    first, listings = _first_equal(keys), _hash_listings(graphs, counts)
    distinct = np.unique(_mix(refined.colours + refined.graph_of.astype(np.uint64)), True)[1]
    has_ties = np.bincount(refined.graph_of[distinct], minlength=len(counts)) < counts
    is_open = np.isin(first, first[has_ties & (listings != listings[first])])
    for size in np.unique(counts[is_open & (counts <= MAX_NODES_FOR_PAIRS)]).tolist():
        is_chosen = is_open & (counts == size)
        keys[is_chosen] += _refine_pairs(refined.only(is_chosen), size)
    return torch.from_numpy(_first_equal(keys))


def fingerprint(edge_index: Tensor, node_features: Tensor, edge_features: Tensor) -> int:
    """A number that copies share, for one graph of a set too large to hold in memory.

    It sees three hops round each node, so it suits graphs whose nodes have telling labels.
    """
    colours, ends = _hash_rows(node_features, len(node_features)), edge_index.long().numpy()
    edge_colours = _hash_rows(edge_features, len(edge_features))
    for _ in range(3):
        colours = _recolour(colours, ends, edge_colours)
    return int(colours.view(np.int64).sum())


def _mix(values: Hashes) -> Hashes:
    """SplitMix64's step. A sum of mixed values hashes them in no order."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values


def _sums(values: Hashes, index: Numbers, count: int) -> Hashes:
    np.add.at(sums := np.zeros(count, np.uint64), index, _mix(values))
    return sums


def _first_equal(keys: Hashes) -> Numbers:
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def _hash_rows(features: Tensor | list[Tensor] | None, rows: int) -> Hashes:
    hashes = np.zeros(rows, np.uint64)
    for tensor in [features] if isinstance(features, Tensor) else features or []:
        table = tensor.detach().reshape(rows, tensor.numel() // max(rows, 1))
        salts = _mix(np.arange(table.size(1), dtype=np.uint64))
        step = _BLOCK // max(len(salts), 1) + 1
        for start in range(0, rows, step):
            block = table[start : start + step].cpu()
            if block.is_floating_point():  # Zero and NaN each have several patterns of bits.
                block = (block.double() + 0.0).masked_fill(block.isnan(), torch.nan)
                block = block.view(torch.int64)
            hashes[start : start + step] += _mix(block.long().numpy().view(np.uint64) ^ salts).sum(
                1
            )
        hashes = _mix(hashes)
    return hashes


def _recolour(colours: Hashes, ends: Numbers, edge_colours: Hashes) -> Hashes:
    source, target = ends
    heard = _sums(_mix(colours)[source] + edge_colours, target, len(colours))
    told = _sums(colours[target] + edge_colours, source, len(colours))
    return _mix(_mix(colours + heard) + told)


def _refine(graphs: _Graphs, count: int) -> tuple[Hashes, _Graphs]:
    """A key for each graph, and the last colours of those graphs that share theirs."""
    keys = np.zeros(count, np.uint64)
    for _ in range(MAX_ROUNDS):
        graph_of, old, ends, edge_colours = graphs
        new = _recolour(old, ends, edge_colours)
        keys += _sums(new, graph_of, count)
        first = _first_equal(keys)
        is_shared = np.bincount(first)[first] > 1
        graphs = graphs._replace(colours=new).only(is_shared)
        if len(np.unique(graphs.colours)) == len(np.unique(old[is_shared[graph_of]])):
            break
    return keys, graphs


def _hash_listings(graphs: _Graphs, counts: Numbers) -> Hashes:
    """Hashes each graph with the numbers of its nodes."""
    graph_of, colours, (source, target), edge_colours = graphs
    places = np.arange(len(graph_of)) - (counts.cumsum() - counts)[graph_of]
    nodes = _mix(colours + places.astype(np.uint64))
    edges = _mix(nodes[source] + edge_colours) + nodes[target]
    return _sums(nodes, graph_of, len(counts)) + _sums(edges, graph_of[source], len(counts))


def _refine_pairs(graphs: _Graphs, size: int) -> Hashes:
    """Keys for graphs of one size, by the folklore Weisfeiler-Leman test on pairs of nodes."""
    order, count = graphs.ends[0].argsort(), len(graphs.colours) // size
    (source, target), edge_colours = graphs.ends[:, order], graphs.edge_colours[order]
    step, keys = (_BLOCK // size**2 + 1) * size, []
    for start in range(0, count * size, step):
        colours = graphs.colours[start : start + step].reshape(-1, size)
        own = slice(*source.searchsorted([start, start + step]))
        cells = (source[own] - start) * size + target[own] % size
        pairs = _sums(edge_colours[own], cells, colours.size * size).reshape(-1, size, size)
        pairs[:, range(size), range(size)] += colours
        for _ in range(size.bit_length()):  # Each round doubles the distance that a pair sees.
            pairs = _mix(pairs)
            # Two hashes of 20 bits, so that the sums of their products are exact in float64.
            left, right = (((pairs >> np.uint64(bit)) % 2**20).astype(float) for bit in (0, 32))
            pairs += (torch.from_numpy(left) @ torch.from_numpy(right)).numpy().astype(np.uint64)
        keys.append(_mix(pairs).sum((1, 2)))
    return np.concatenate(keys)
