"""Errica et al.'s models from PyG's parts, on explicit edges. Each borrows the weights of ours."""

import torch
import torch_geometric.nn as pyg
from torch.nn import BatchNorm1d, Linear, ReLU, Sequential
from torch.nn.functional import conv1d, dropout
from torch_geometric.data import Data
from torch_geometric.utils import add_self_loops, scatter, to_dense_adj, to_dense_batch


def as_pyg_graphs(graphs):
    parts = zip(
        graphs.x.split(graphs.sizes.tolist()),
        graphs.edges.split(graphs.edge_counts.tolist(), 1),
        graphs.node_starts,
        graphs.labels,
        strict=True,
    )
    return [Data(x=x, edge_index=edges - start, y=label) for x, edges, start, label in parts]


def last_edges(ours, data, self_pairs=True):
    if not ours.fa:
        return (
            add_self_loops(data.edge_index, num_nodes=len(data.x))[0]
            if self_pairs
            else data.edge_index
        )
    pairs = data.batch[:, None] == data.batch[None, :]
    return pairs.fill_diagonal_(self_pairs).nonzero().T


def twin(ours, theirs):
    theirs.to(ours.weight).load_state_dict(ours.state_dict())
    return theirs


class PlainGIN(torch.nn.Module):
    def __init__(self, ours):
        super().__init__()

        def mlp(of):
            parts = []
            for lin, norm in ((of.lin1, of.norm1), (of.lin2, of.norm2)):
                parts += [linear(lin), twin(norm, BatchNorm1d(norm.num_features)), ReLU()]
            return Sequential(*parts)

        def linear(of):
            return twin(of, Linear(of.in_features, of.out_features))

        def conv(of):
            made = pyg.GINConv(Sequential(), of.eps.item(), train_eps=of.eps.requires_grad)
            made.nn = mlp(of.nn)  # The constructor would draw its weights anew.
            return made.to(of.eps).requires_grad_()

        self.fa, self.dropout = ours.fa, ours.dropout
        self.pool = {"sum": pyg.global_add_pool, "mean": pyg.global_mean_pool}[ours.pooling]
        self.first = mlp(ours.first)
        self.convs = torch.nn.ModuleList(map(conv, ours.convs))
        self.heads = torch.nn.ModuleList(Linear(*weight.shape) for weight in ours.head_weights)
        for head, weight, bias in zip(self.heads, ours.head_weights, ours.head_biases, strict=True):
            head.to(weight).load_state_dict({"weight": weight.T, "bias": bias})

    def forward(self, data):
        h, graphs = self.first(data.x), data.num_graphs
        logits = dropout(self.pool(self.heads[0](h), data.batch, graphs), self.dropout)
        for conv, head in zip(self.convs, self.heads[1:], strict=True):
            is_last = conv is self.convs[-1]
            h = conv(h, last_edges(self, data, self_pairs=False) if is_last else data.edge_index)
            term = head(self.pool(h, data.batch, graphs))
            logits = logits + dropout(term, self.dropout, self.training)
        return logits


def layer_edges(ours, data):
    looped = add_self_loops(data.edge_index, num_nodes=len(data.x))[0]
    return [looped] * (len(ours.convs) - 1) + [last_edges(ours, data)]


def maximum(rows, index, count):
    """PyG's own maximum has a wrong gradient at exactly 0."""
    return torch.stack([rows[index == group].amax(0) for group in range(count)])


def sage(ours, data):
    h, states = data.x, []
    for conv, (source, target) in zip(ours.convs, layer_edges(ours, data), strict=True):
        messages = (h @ conv.weight.T)[source]
        if ours.aggregation == "max":
            h = ours.after[0](maximum(messages, target, len(h)) + conv.bias).relu()
        else:
            h = scatter(messages, target, reduce=ours.aggregation) + conv.bias
        states.append(h)
    return ours.head(maximum(torch.cat(states, 1), data.batch, data.num_graphs))


def dgcnn(ours, data):
    h, states, graphs = data.x, [], layer_edges(ours, data)
    if ours.fa:
        graphs[-1] = add_self_loops(graphs[-1], num_nodes=len(h))[0]
    for conv, (source, target) in zip(ours.convs, graphs, strict=True):
        h = scatter(conv(h)[source], target, reduce="mean").tanh()
        states.append(h)
    kept = pyg.SortAggregation(ours.kept)(torch.cat(states, 1).sort(1).values, data.batch)
    weight, bias = ours.per_node.weight, ours.per_node.bias
    return ours.head(conv1d(kept.unsqueeze(1), weight.unsqueeze(1), bias, stride=weight.size(1)))


def diffpool(ours, data):
    def tower(of, h, links, mask):
        states = []
        for conv, norm in zip(of.convs, [*of.norms, None], strict=True):
            layer = pyg.DenseSAGEConv(conv.in_features, conv.out_features).to(conv.weight)
            layer.lin_rel.weight, layer.lin_root.bias = conv.weight, conv.bias
            torch.nn.init.zeros_(layer.lin_root.weight)
            h = layer(h, links, mask)
            if norm is not None:
                h = BatchNorm1d.forward(norm, h.relu().mT).mT
            states.append(h)
        return torch.cat(states, 2)

    h, mask = to_dense_batch(data.x, data.batch)
    links, pooled, loss = to_dense_adj(data.edge_index, data.batch).to(h), [], 0
    for block in ours.blocks:
        if ours.fa and block is ours.blocks[-1]:
            links = (
                torch.ones_like(links) if mask is None else (mask[:, None] & mask[..., None]).to(h)
            )
        scores = block.scores(tower(block.assign, h, links, mask))
        h, links, *losses = pyg.dense_diff_pool(
            tower(block.embed, h, links, mask), links, scores, mask
        )
        mask, loss = None, loss + sum(losses)
        pooled.append(h.amax(1))
    pooled.append(tower(ours.last, h, links, None).amax(1))
    return ours.head(torch.cat(pooled, 1)), loss


def nostruct(ours, data):
    if hasattr(ours, "per_node"):
        return ours.head(pyg.global_add_pool(ours.per_node(data.x).relu(), data.batch))
    return ours.head[2](ours.head[0](pyg.global_add_pool(data.x, data.batch)).relu()).relu()
