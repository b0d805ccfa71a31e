"""Finds the real nodes of a dense layer's input, and their graphs, from the model's call."""

from typing import Any

import torch
from torch import Tensor

from oversquash_ext._compat.tracing import is_traced
from oversquash_ext._convert.arguments import Call
from oversquash_ext._convert.batches import BatchContext, find
from oversquash_ext._convert.padded.padding import Padding
from oversquash_ext._convert.padded.runner import OnMatrix, padded_features
from oversquash_ext._convert.pair_arguments import Pairs
from oversquash_ext._convert.pass_graphs import graph_of_each_node
from oversquash_ext.graph import Complete
from oversquash_ext.graph._crossing import CrossingCheck


def find_padded_pairs(
    runner: OnMatrix, name: str, layer: Any, call: Call, batches: BatchContext
) -> Pairs:
    x, adj, mask = (call.arguments.get(own) for own in ("x", "adj", "mask"))
    x = padded_features(x, adj)
    mask = _mask_for(batches, name, x, adj) if mask is None else mask
    padding = Padding(x, None if mask is None else mask.reshape(x.shape[:2]) != 0)
    pairs = padding.complete(runner.self_pairs)
    batch = batches.batch_for(name, None, None)
    batch = None if batch is None else graph_of_each_node(batch)
    if batch is not None and x.size(0) == 1 and batch.shape == x.shape[1:2]:
        # One matrix holds all the graphs as blocks.
        if batches.rules.check_batch and isinstance(adj, Tensor) and not is_traced():
            CrossingCheck(batch, adj.nonzero().T[-2:]).finish()
        pairs = Complete(padding.pack(batch.unsqueeze(0)), self_pairs=runner.self_pairs)
    elif batch is not None and mask is None and not torch.compiler.is_compiling():
        sizes = batch.bincount()
        if len(sizes) == x.size(0) > 0 and sizes.min() < sizes.max() == x.size(1):
            raise ValueError(
                f"'{name}' got padded graphs without a mask, so the padding would count "
                "as nodes. Hand the layer the mask that to_dense_batch returns."
            )
    return Pairs(pairs, None, padding)


def _mask_for(batches: BatchContext, name: str, x: Tensor, adj: Any) -> Tensor | None:
    """Returns the model's mask, if it describes the rows of a dense layer that gets none."""
    masks = find(batches.arguments, "mask")
    masks = [
        own for own in masks if isinstance(own.value, Tensor) and own.value.shape == x.shape[:2]
    ]
    if not masks:
        return None
    paired = [own for own in masks if own.edges is adj]
    if batches._was_added("mask") or paired:
        return (masks if batches._was_added("mask") else paired)[0].value
    if len(masks) > 1:
        raise ValueError(f"The model was given several masks. Hand '{name}' its own.")
    # Rows with edges are no padding. They may be clusters that are as many as the nodes were.
    is_real = masks[0].value != 0
    is_loop = torch.eye(x.size(1), dtype=torch.bool, device=x.device)
    may_be_edge = (is_real.unsqueeze(1) & is_real.unsqueeze(2)) | is_loop
    return is_real | ((adj != 0) & ~may_be_edge).any()
