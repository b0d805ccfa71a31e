"""A graph's arrays as the binary takes them: (ptr, index, edge), with None for an absent one."""

from torch import Tensor

from oversquash_ext.graph._csr import CsrCsc, Segments

Csr = tuple[Tensor | None, Tensor, Tensor | None]


def by_target(csr: CsrCsc) -> Csr:
    return csr.target_ptr, csr.sources, csr.edge_by_target


def by_source(csr: CsrCsc) -> Csr:
    return csr.source_ptr, csr.targets, csr.edge_by_source


def by_graph_and_node(graphs: Segments) -> tuple[Csr, Csr]:
    """The nodes of each graph, and the graph of each node."""
    return (graphs.ptr, graphs.perm, None), (None, graphs.segment_of, None)
