"""NetworkX graphs as tensors, and definitions written out node by node."""

import itertools

import networkx as nx
import torch
from hypothesis import strategies as st


def tensors(graph):
    """`edge_index` as messages flow, and `num_nodes`. The nodes must be 0, 1, ..."""
    edges = torch.tensor(list(graph.edges), dtype=torch.int64).view(-1, 2).T
    return edges if graph.is_directed() else torch.cat([edges, edges.flip(0)], 1), len(graph)


def batched(graphs):
    batch = torch.repeat_interleave(torch.tensor(list(map(len, graphs))))
    return *tensors(nx.disjoint_union_all(graphs)), batch


def as_networkx(edge_index, num_nodes):
    graph = nx.empty_graph(num_nodes)
    graph.add_edges_from(edge_index.T.tolist())
    return graph


def grid(rows, columns):
    return nx.convert_node_labels_to_integers(nx.grid_2d_graph(rows, columns))


def all_pairs(num_nodes):
    return torch.tensor(list(itertools.product(range(num_nodes), repeat=2))).view(-1, 2).T


# Sparse to dense, so that they include isolated nodes, several components, and cliques.
small_graphs = st.builds(
    nx.gnp_random_graph,
    st.integers(1, 12),
    st.sampled_from([0.1, 0.25, 0.5, 0.8]),
    st.integers(0, 99),
)
small_batches = st.lists(small_graphs, min_size=1, max_size=4)
small_digraphs = st.builds(
    nx.gnp_random_graph,
    st.integers(1, 12),
    st.sampled_from([0.08, 0.15, 0.3]),
    st.integers(0, 99),
    directed=st.just(True),
)


def hop_counts(graph):
    return [hops for _, found in nx.shortest_path_length(graph) for hops in found.values()]


def plain_curvature(graph, i, j):
    """Definition 1 of Topping et al."""
    of_i, of_j = set(graph[i]), set(graph[j])
    low, high = sorted([len(of_i), len(of_j)])
    if low == 1:
        return 0.0
    only_i, only_j = of_i - of_j - {j}, of_j - of_i - {i}
    cycles = [len(set(graph[k]) & only_j) for k in only_i]
    cycles += [len(set(graph[w]) & only_i) for w in only_j]
    triangles, corners = len(of_i & of_j), sum(count > 0 for count in cycles)
    squares = corners / (max(cycles) * high) if corners else 0
    return 2 / low + 2 / high - 2 + 2 * triangles / high + triangles / low + squares


def plain_gap(graph):
    return sorted(nx.normalized_laplacian_spectrum(graph))[1]
