"""Tree-NeighborsMatch as its authors compute it: every node of every example, in PyG."""

import copy
import math

import torch
import torch_geometric.nn as pyg
from torch.nn import BatchNorm1d, Linear, ReLU, Sequential
from torch.nn.functional import cross_entropy

from oversquash_ext.experiments.tree._task import TreeTask


def tree_in_preorder(arities):
    """The child-to-parent edges, the leaves from left to right, and the number of nodes."""
    edges, leaves, nodes = [], [], 0

    def grow(height):
        nonlocal nodes
        node, nodes = nodes, nodes + 1
        if height == 0:
            leaves.append(node)
        else:
            edges.extend([(grow(height - 1), node) for _ in range(arities[height - 1])])
        return node

    grow(len(arities))
    return torch.tensor(edges).T, torch.tensor(leaves), nodes


class PlainTree(torch.nn.Module):
    """Starts from copies of the weights of `ours`. `twins` pairs each tensor with its copy."""

    def __init__(self, ours):
        super().__init__()
        self.config, self.twins = ours.config, []
        for name in ("key_table", "value_table", "norms", "readout"):
            setattr(self, name, self._copy(getattr(ours, name), copy.deepcopy(getattr(ours, name))))
        self.convs = torch.nn.ModuleList(map(self._conv, ours.convs))

    def _copy(self, ours, theirs):
        theirs.to(next(ours.parameters(), torch.empty(0))).load_state_dict(ours.state_dict())
        own, other = (module.state_dict(keep_vars=True) for module in (ours, theirs))
        self.twins += [(own[key], other[key]) for key in own]
        return theirs

    def _take(self, ours, view=lambda tensor: tensor):
        theirs = torch.nn.Parameter(view(ours.detach()).clone())
        self.twins.append((ours, theirs, view))
        return theirs

    def _conv(self, ours):
        dim = self.config.dim
        if self.config.type == "gat":
            return self._copy(ours.conv, pyg.GATConv(dim, dim // 4, heads=4))
        if self.config.type == "gin":
            conv = pyg.GINConv(Sequential()).to(ours.mlp.lin1.weight)
            for lin, norm in ((ours.mlp.lin1, ours.mlp.norm1), (ours.mlp.lin2, ours.mlp.norm2)):
                pair = self._copy(lin, Linear(dim, dim)), self._copy(norm, BatchNorm1d(dim))
                conv.nn.extend([*pair, ReLU()])
            return conv
        if self.config.type == "gcn":
            conv = pyg.GCNConv(dim, dim, normalize=False)
            conv.lin.weight, conv.bias = self._take(ours.lin.weight), self._take(ours.lin.bias)
            return conv
        conv = pyg.GatedGraphConv(dim, 1)
        conv.weight = self._take(ours.lin.weight, lambda weight: weight.T.unsqueeze(0))
        self._copy(ours.rnn, conv.rnn)
        return conv

    def inputs(self, values, examples):
        """Node keys, node values, and each layer's arguments after the features."""
        edges, leaves, nodes = tree_in_preorder(self.config.arities)
        count, width = len(examples), math.prod(self.config.arities)
        keys, held = torch.zeros(2, count, nodes, dtype=torch.int64, device=values.device)
        keys[:, leaves] = torch.arange(1, width + 1, device=values.device)
        keys[:, 0] = examples % width + 1
        held[:, leaves] = values[examples // width]

        def batched(edges):
            edges = (edges.unsqueeze(1) + nodes * torch.arange(count).unsqueeze(1)).flatten(1)
            return self._arguments(edges.to(values.device), count * nodes)

        every = torch.arange(nodes)
        graphs = [batched(torch.cat([edges, every.expand(2, -1)], 1))] * self.config.num_layers
        if self.config.fa != "none":
            targets = every if self.config.fa == "all" else every[:1]
            graphs[-1] = batched(torch.cartesian_prod(every, targets).T)
        return keys, held, graphs

    def _arguments(self, edges, nodes):
        """What makes today's layers act as those of PyG 1.4."""
        without_loops = edges[:, edges[0] != edges[1]]
        if self.config.type == "gin":
            return (without_loops,)
        if self.config.type != "gcn":
            return (edges,)
        loops = torch.arange(nodes, device=edges.device).expand(2, -1)
        edges = torch.cat([without_loops, loops], 1)
        leaving = edges[0].bincount().to(self.readout.weight.dtype)
        return edges, (leaving[edges[0]] * leaving[edges[1]]).rsqrt()

    def forward(self, keys, values, graphs):
        config = self.config
        h = self.key_table(keys.flatten()) + self.value_table(values.flatten())
        for layer, graph in enumerate(graphs):
            z = self.convs[0 if config.unroll else layer](h, *graph)
            z = z.relu() if config.activation else z
            h = h + z if config.residual else z
            h = self.norms[layer](h) if config.layer_norm else h
        return self.readout(h[:: keys.size(1)])


def assert_same_as_plain(config, device, batch_sizes):
    task = TreeTask(config, torch.device(device))
    ours = task.model.double()
    with torch.no_grad():
        for parameter in ours.parameters():  # Or zero biases and unit scales would hide mistakes.
            parameter += 0.1 * torch.randn_like(parameter)
    plain = PlainTree(ours)
    close = {"rtol": 1e-7, "atol": 1e-8}
    for training in (True, False):
        for size in batch_sizes:
            examples = torch.randint(task.data.values.numel(), (size,), device=device)
            if config.shuffle == "permutations":  # The last run may repeat an earlier permutation.
                examples[:-1] = examples[:-1].sort().values
            logits = ours.train(training)(task.plan(examples))
            expected = plain.train(training)(*plain.inputs(task.data.values, examples))
            torch.testing.assert_close(logits, expected, **close)
            for out in (logits, expected):
                cross_entropy(out, task.data.labels(examples)).backward()
    for own, twin, *view in plain.twins:
        own, twin = (own.grad, twin.grad) if own.requires_grad else (own, twin)
        torch.testing.assert_close(view[0](own) if view else own, twin, **close)
