"""Layers between two sets of nodes, and their comparison with explicit pairs."""

import copy
import inspect
import sys
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import torch
from torch_geometric.utils import softmax

import oversquash_ext as ox

from pyg_support import Holder, Weighed, edge_inputs
from support import randomized, shuffled_batch


class Sets(NamedTuple):
    """The graph of each source and of each target."""

    sources: torch.Tensor
    targets: torch.Tensor

    def pairs(self):
        """Sorted by target."""
        return (self.targets[:, None] == self.sources).nonzero().T.flip(0)

    def features(self, widths=(5, 5)):
        sizes = zip(map(len, self), widths, strict=True)
        return tuple(torch.randn(size, dtype=torch.float64) for size in sizes)

    def some_edges(self, count=9):
        """Among them is any self loop by number, and they come in no order."""
        pairs = self.pairs()
        if pairs.size(1) == 0:
            return pairs
        drawn = pairs[:, torch.randint(pairs.size(1), (count,))]
        return torch.cat([drawn, pairs[:, pairs[0] == pairs[1]][:, :2]], 1)


def uneven_sets():
    """The first graph has no targets and the most sources. Another has no sources."""
    return Sets(shuffled_batch((5, 4, 0, 1, 3)), shuffled_batch((0, 2, 2, 3, 4)))


def aligned_sets(extra_sources=0, extra_targets=0):
    """Source i and target i share a graph, so PyG's self loops join no two graphs."""
    shared = shuffled_batch((3, 1, 4))
    extras = (torch.randint(4, (count,)) for count in (extra_sources, extra_targets))
    return Sets(*(torch.cat([shared, extra]) for extra in extras))


def outputs_and_gradients(layer, x, run):
    x = tuple(None if end is None else end.detach().requires_grad_() for end in x)
    out = run(layer, x)
    leaves = [*(end for end in x if end is not None), *layer.parameters()]
    weights = torch.arange(out.numel()).to(out).cos().view_as(out)
    if not out.requires_grad:
        return out, [torch.zeros_like(own) for own in leaves]
    grads = torch.autograd.grad(out, leaves, weights, materialize_grads=True)
    return out, list(grads)


def assert_same(layer, x, run_ours, run_theirs):
    """Each runs on its own copy of the layer, whose buffers must then agree too."""
    ours = randomized(layer)
    theirs = copy.deepcopy(ours)
    expected = outputs_and_gradients(theirs, x, run_theirs)
    torch.testing.assert_close(outputs_and_gradients(ours, x, run_ours), expected)
    torch.testing.assert_close(list(ours.buffers()), list(theirs.buffers()))


def weighing(layer, edge_index, weights, loops):
    """Makes a layer without `edge_weight` weigh its edges. An added loop weighs 1."""
    if getattr(layer, "add_self_loops", False):
        weights = torch.cat([weights[edge_index[0] != edge_index[1]], weights.new_ones(loops)])
    if not hasattr(layer, "heads"):
        layer.aggr_module = Weighed([layer.aggr], [weights])
        return nullcontext()

    def weighed(scores, *others):
        return softmax(scores + weights.log().unsqueeze(1), *others)

    return mock.patch.object(sys.modules[type(layer).__module__], "softmax", weighed)


def assert_exact(layer, sets, x, keep_edges=False, others=None, **chosen):
    """Compares the layer in a changed model with itself on explicit pairs, and explains it.

    No pair may be listed, unless `max_pairs` is chosen.
    """
    edges, pairs, others = sets.some_edges(), sets.pairs(), others or {}
    real, kept = edge_inputs(layer, edges.size(1)), slice(None if keep_edges else 0)
    if "edge_attr" not in real:
        chosen.pop("edge_attr", None)
    last = getattr(layer, "num_relations", 1) - 1
    rows = {"edge_weight": 1.0, "edge_attr": 0.0, "edge_type": last * keep_edges} | chosen
    is_mean = rows["edge_weight"] == "mean"
    if is_mean:
        rows["edge_weight"] = 1 / (sets.targets[pairs[1], None] == sets.sources).sum(1).double()
    listed = {
        name: torch.cat([own[kept], torch.as_tensor(rows[name], dtype=own.dtype).expand(shape)])
        for name, own in real.items()
        for shape in [(pairs.size(1), *own.shape[1:])]
    }
    edge_index, explained = torch.cat([edges[:, kept], pairs], 1), []

    def run_ours(own, x):
        options = {"keep_edges": keep_edges, "max_pairs": 0} | chosen
        model = ox.fully_adjacent(Holder(own), "conv", **options)
        out = model(x, edges, real | others, batch=tuple(sets))
        explained.append(ox.explain(model))
        return out

    def run_theirs(own, x):
        context = nullcontext()
        if is_mean and "edge_weight" not in inspect.signature(own.forward).parameters:
            weights = torch.cat([torch.ones(edges.size(1))[kept], rows["edge_weight"]])
            context = weighing(own, edge_index, weights, min(map(len, sets)))
        with context:
            return own(x, edge_index=edge_index, **listed, **others)

    assert_same(layer, x, run_ours, run_theirs)
    return explained[0]
