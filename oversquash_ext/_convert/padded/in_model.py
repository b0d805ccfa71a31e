"""Finds the real nodes of a dense layer's input, and their graphs, from the model's call."""

import math
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import is_traced
from oversquash_ext._convert.arguments import Call, lists_edges
from oversquash_ext._convert.batches import BatchContext, Candidate, find, is_data
from oversquash_ext._convert.padded.evidence import check_not_inverted, checked_blocks, real_nodes
from oversquash_ext._convert.padded.padding import Padding, aligned, misfit
from oversquash_ext._convert.padded.recognise import MASK_NAMES
from oversquash_ext._convert.padded.runner import OnMatrix
from oversquash_ext._convert.pair_arguments import Pairs
from oversquash_ext._convert.pass_graphs import graph_of_each_node
from oversquash_ext.graph._checks import check_dense
from oversquash_ext.graph._masks import as_bool_mask

Shape = tuple[int, ...]


def find_padded_pairs(
    runner: OnMatrix, name: str, layer: Any, call: Call, batches: BatchContext
) -> Pairs:
    given, signature = call.arguments, runner.signature
    x, adj = given.get(signature.nodes or ""), _checked_matrix(runner, given.get(runner.matrix))
    layouts = _layouts(runner, x, adj)
    mask, is_sure = _own_mask(runner, given.get(signature.mask or ""), layouts), True
    if mask is None:
        mask, is_sure = _models_mask(batches, name, adj, layouts)
    batch = batches.batch_for(name, None, None)
    batch = None if batch is None else graph_of_each_node(batch)

    adj, blocks, rules = adj.detach(), None, batches.rules
    if batch is not None and _holds_blocks(adj, batch):
        blocks = checked_blocks(adj, batch) if rules.check_batch else batch
        mask = mask if is_sure else None
    elif not is_sure and not (rules.single_graph and mask is None and batch is None):
        is_pooled = _had_more_nodes(batches, adj.size(-1))
        merged = _relations_merged(adj, x)
        mask = real_nodes(merged, mask, batch, rules.single_graph, is_pooled, runner.label)

    shape = layouts[0] if mask is None else _broadcast(runner, layouts[0], mask.shape)
    padding = Padding(shape, adj.device, mask, blocks)
    if runner.is_users and padding.mask is not None and adj.layout == torch.strided:
        if is_sure and not is_traced():
            check_not_inverted(adj, padding.mask, runner.label)
        padding.has_loops = _has_loops_on_padding(adj, padding.mask)
    return Pairs(padding.complete(runner.self_pairs), None, padding)


def _checked_matrix(runner: OnMatrix, adj: Any) -> Tensor:
    if _is_square(adj):
        return adj
    got = f"shape {list(adj.shape)}" if isinstance(adj, Tensor) else type(adj).__name__
    hint = " If that is a list of edges, name the argument edge_index." * lists_edges(adj)
    raise TypeError(
        f"{runner.label} needs one square matrix [..., N, N] as '{runner.matrix}', not {got}.{hint}"
    )


def _layouts(runner: OnMatrix, x: Any, adj: Tensor) -> list[Shape]:
    """Lists the shapes [..., N] with which a mask may line up, the likeliest first."""
    has_rows = isinstance(x, Tensor) and x.dim() >= 2 and x.size(-2) == adj.size(-1)
    if runner.is_users:
        return [adj.shape[:-1], x.shape[:-1]] if has_rows else [adj.shape[:-1]]
    check_dense(x, "x")
    if not has_rows:
        raise ValueError(f"x must have shape [..., {adj.size(-1)}, d], not {list(x.shape)}")
    return [torch.broadcast_shapes(x.shape[:-1], adj.shape[:-1], (1, 1))]


def _broadcast(runner: OnMatrix, slots: Shape, mask: Shape) -> Shape:
    for one, other in zip(reversed(slots), reversed(mask), strict=False):
        if one != other and one != 1 and other != 1:
            raise ValueError(
                f"{runner.label} shares matrices {[*slots, slots[-1]]} between graphs with masks "
                f"{list(mask)}. Give each graph matrices of its own."
            )
    return torch.broadcast_shapes(slots, mask)


def _fitted(mask: Any, layouts: list[Shape]) -> Tensor | None:
    for shape in layouts if isinstance(mask, Tensor) else ():
        if (found := aligned(mask, shape)) is not None:
            return found
    for shape in layouts if isinstance(mask, Tensor) else ():
        if len(shape) > 2 and mask.shape == (shape[0], shape[-1]):  # It fits in two ways.
            raise misfit(mask, shape)
    return None


def _own_mask(runner: OnMatrix, mask: Any, layouts: list[Shape]) -> Tensor | None:
    """A user's layer may take a mask of something else, such as the pairs that may attend."""
    if isinstance(mask, Tensor) and not runner.is_users:
        graphs = layouts[0][-2:]  # PyG's layers view their mask so.
        if mask.numel() == graphs[0] * graphs[1]:
            mask = mask.reshape(*[1] * (len(layouts[0]) - 2), *graphs)
        if _fitted(mask, layouts) is None:
            raise misfit(mask, layouts[0])
    found = _fitted(mask, layouts)
    return None if found is None else as_bool_mask(found)


def _models_mask(
    batches: BatchContext, name: str, adj: Tensor, layouts: list[Shape]
) -> tuple[Tensor | None, bool]:
    """Returns the model's mask that fits the layer, and whether it surely describes its nodes."""
    found = [(own, _fitted(own.value, layouts)) for own in _masks(batches)]
    masks = [(own, mask) for own, mask in found if mask is not None]
    alike = [own for own in _matrices(batches) if own.shape == adj.shape]
    if batches._was_added("mask"):
        if masks and masks[0][0].name == "mask":
            return as_bool_mask(masks[0][1]), True
        check_dense(added := batches.arguments["mask"], "mask")
        if any(own is adj for own in alike) or added.shape[-1:] == adj.shape[-1:]:  # Not pooled.
            raise misfit(added, layouts[0])
    is_only = len(masks) == len(alike) == 1 and alike[0] is adj
    for own, mask in masks:
        # A mask of shape [N] may choose the nodes to train on.
        if (own.edges is adj or is_only) and own.value.dim() > 1:
            return as_bool_mask(mask), True
    if len(masks) > 1:
        raise ValueError(f"The model was given several masks. Hand '{name}' its own.")
    return as_bool_mask(masks[0][1]) if masks else None, False


def _holds_blocks(adj: Tensor, batch: Tensor) -> bool:
    """Whether each matrix holds all the graphs of the batch, and not one of them."""
    if batch.size(0) != adj.size(-1):
        return False
    if math.prod(adj.shape[:-2]) == 1:
        return True
    return not is_traced() and batch.numel() > 0 and int(batch.max()) + 1 != adj.size(0)


def _masks(batches: BatchContext) -> list[Candidate]:
    found = [own for name in MASK_NAMES for own in find(batches.arguments, name)]
    return [own for own in found if isinstance(own.value, Tensor)]


def _matrices(batches: BatchContext) -> list[Tensor]:
    """Lists the model's arguments that may be adjacency matrices."""
    values: list[Any] = [
        getattr(own, "adj", None) if is_data(own) else own
        for name, own in batches.arguments.items()
        if name not in ("x", *MASK_NAMES)
    ]
    return [own for own in values if _is_square(own)]


def _is_square(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() >= 2 and value.size(-1) == value.size(-2)


def _had_more_nodes(batches: BatchContext, length: int) -> bool:
    """Whether the model was given a larger matrix or mask, and so has pooled its nodes."""
    sizes = [own.value.size(1) for own in _masks(batches) if own.value.dim() > 1]
    return any(size > length for size in [*sizes, *(own.size(-1) for own in _matrices(batches))])


def _relations_merged(adj: Tensor, x: Any) -> Tensor:
    """Joins the matrices along each dimension that the nodes lack, since they share those nodes."""
    if not isinstance(x, Tensor) or x.dim() < 2 or adj.layout != torch.strided:
        return adj
    has_nodes = x.size(-2) == adj.size(-1) or (x.dim() > 2 and x.size(-1) == adj.size(-1))
    if not has_nodes or math.prod(x.shape[:-2]) == math.prod(adj.shape[:-2]):
        return adj
    for dim in range(adj.dim() - 2):
        if not any(size == adj.size(dim) for size in (1, *x.shape[:-2])):
            adj = ((adj != 0) & (adj == adj)).any(dim, keepdim=True)
    return adj


def _has_loops_on_padding(adj: Tensor, mask: Tensor) -> Tensor:
    """A layer that gets such loops may divide by the degrees, so the pairs must keep them."""
    is_alone = (adj[..., :1] == 0) | (adj[..., -1:] == 0)
    return (mask | ((adj.diagonal(0, -2, -1) == 1) & is_alone.squeeze(-1))).all()
