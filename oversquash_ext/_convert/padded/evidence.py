"""Reads from a model's own matrix which of its rows are nodes of one graph, or refuses."""

import torch
from torch import Tensor

from oversquash_ext import _library
from oversquash_ext._convert.padded.padding import aligned
from oversquash_ext.graph._crossing import CrossingCheck


def _edges(adj: Tensor) -> Tensor:
    """Returns [dimensions, E]. NaN is no edge, since it comes of dividing by a degree of 0."""
    if adj.layout == torch.strided:
        return ((adj != 0) & (adj == adj)).nonzero().T
    listed = adj.to_sparse_coo().coalesce()
    return listed.indices()[:, listed.values() != 0]


def _components(edges: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Says of each matrix whether it is connected, and whether it has no edge at all."""
    from scipy.sparse import coo_array, csgraph  # It takes long to import.

    edges, length, count = edges.cpu(), shape[-1], shape[:-2].numel()
    matrix = edges.new_zeros(edges.size(1))
    for index, size in zip(edges, shape[:-2], strict=False):
        matrix = matrix * size + index
    ends = tuple((edges[-2:] + matrix * length).numpy())
    graph = coo_array((torch.ones(edges.size(1)).bool().numpy(), ends), (count * length,) * 2)
    component = torch.from_numpy(csgraph.connected_components(graph, directed=False)[1])
    component = component.view(count, length)
    return (component == component[:, :1]).all(1), matrix.bincount(minlength=count) == 0


def _has_edges_in_padding(edges: Tensor, shape: torch.Size, mask: Tensor) -> bool:
    """Self loops do not count: models add them to every slot."""
    extra = max(mask.dim() + 1 - len(shape), 0)
    mask = mask.reshape(*[1] * (len(shape) - 1 + extra - mask.dim()), *mask.shape)
    mask = mask.flatten(0, extra - 1).all(0) if extra else mask
    for dim, size in enumerate(shape[:-2]):
        mask = mask.all(dim, keepdim=True) if size == 1 else mask
    mask, (*leading, row, column) = mask.expand(shape[:-1]), edges
    return bool((~(mask[(*leading, row)] & mask[(*leading, column)]) & (row != column)).any())


def _real_nodes(
    adj: Tensor,
    mask: Tensor | None,
    batch: Tensor | None,
    is_one_graph: bool,
    is_pooled: bool,
    label: str,
) -> Tensor:
    """The model's `mask` and `batch` may describe these nodes, or those before a pooling."""
    everything = _real_nodes_fake(adj, mask).fill_(True)
    if everything.numel() == 0:
        return everything
    length, is_guess = adj.size(-1), mask is None
    if mask is None and (sizes := _sizes(adj, batch)) is not None:
        if (sizes == length).all():
            return everything
        if sizes.max() > length:
            is_pooled = True
        else:
            mask = aligned(torch.arange(length, device=adj.device) < sizes, adj.shape[:-1])
    if mask is None and (is_one_graph or _has_path_in_order(adj)):
        return everything
    edges = _edges(adj)
    if mask is not None and _has_edges_in_padding(edges, adj.shape, mask):
        is_pooled = True
    elif mask is not None and (edges.size(1) > 0 or not is_guess):  # Edges show where nodes lie.
        return everything & mask
    is_connected, is_empty = _components(edges, adj.shape)
    # The clusters of a graph without edges have none either.
    if (is_one_graph and (is_pooled or mask is None)) or (
        is_connected | (is_empty & is_pooled)
    ).all():
        return everything
    raise ValueError(
        f"{label} got a matrix that is not connected, so it may hold padded graphs without a mask, "
        "or several graphs as blocks. Call the model with mask= for padding, as to_dense_batch "
        "returns it, or with batch= for blocks. If each matrix is one graph without padding, say "
        "so with fully_adjacent(model, single_graph=True)."
    )


def _sizes(adj: Tensor, batch: Tensor | None) -> Tensor | None:
    """Returns the nodes of each graph as [B, 1], if the batch has a graph for each matrix."""
    graphs = adj.size(0) if adj.dim() > 2 else 1
    if (
        batch is None
        or batch.numel() == 0
        or [int(own) for own in batch.aminmax()] != [0, graphs - 1]
    ):
        return None
    return batch.bincount().unsqueeze(1)


def _has_path_in_order(adj: Tensor) -> bool:
    """Shows in linear time that a full matrix is connected."""
    return adj.layout == torch.strided and bool((adj.diagonal(1, -2, -1).float().abs() > 0).all())


def _real_nodes_fake(adj: Tensor, mask: Tensor | None, *_: object) -> Tensor:
    shape = adj.shape[:-1] if mask is None else torch.broadcast_shapes(adj.shape[:-1], mask.shape)
    return torch.empty(shape, dtype=torch.bool, device=adj.device)


def _checked_blocks(adj: Tensor, batch: Tensor) -> Tensor:
    CrossingCheck(batch, _edges(adj)[-2:]).finish()
    return batch.clone()


def check_not_inverted(adj: Tensor, mask: Tensor, label: str) -> None:
    """Raises for a mask that is true on the padding, as those of torch's attention are."""
    for are_all_edges_read in (False, True):  # The entries beside the diagonal mostly settle it.
        if are_all_edges_read:
            is_edge, rows, columns = adj != 0, mask.unsqueeze(-1), mask.unsqueeze(-2)
            is_edge.diagonal(0, -2, -1).fill_(False)
        else:
            is_edge, rows, columns = adj.diagonal(1, -2, -1) != 0, mask[..., :-1], mask[..., 1:]
        if (is_edge & (rows | columns)).any() or not is_edge.any():
            return
    raise ValueError(
        f"{label} got a mask that is 0 wherever its matrix has edges. It needs one that is 1 for a "
        "real node, as mask= of the model. Give any mask of the other kind another name."
    )


# As ops, these check the data in compiled and exported programs too.
real_nodes = _library.define(
    "real_nodes(Tensor adj, Tensor? mask, Tensor? batch, bool is_one_graph, bool is_pooled, "
    "str label) -> Tensor",
    _real_nodes,
    _real_nodes_fake,
    reads_back=True,
)
checked_blocks = _library.define(
    "checked_blocks(Tensor adj, Tensor batch) -> Tensor",
    _checked_blocks,
    lambda adj, batch: torch.empty_like(batch),
    reads_back=True,
)
