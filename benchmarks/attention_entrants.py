"""Our attention ops as entrants, and their peers."""

import torch
from torch.nn.functional import leaky_relu, scaled_dot_product_attention
from torch_geometric.utils import scatter, softmax

import oversquash_ext as ox

from racing import forward_and_backward
from workloads import HEADS


def inputs_for(score, data):
    rows, per_head = (data.nodes, HEADS, data.width // HEADS), (data.nodes, HEADS)
    shapes = {"gat": [rows, per_head, per_head], "gatv2": [rows, rows, rows[1:]], "dot": [rows] * 3}
    return [data.features(*shape) for shape in shapes[score]]


def ours(score, graph, inputs):
    op = getattr(ox.ops, f"{score}_attention")
    return forward_and_backward(lambda *inputs: op(*inputs, graph), inputs)


def as_pyg_does(score, data):
    source, target = data.edge_index

    def attend(a, b, c):
        if score == "gat":
            scores = leaky_relu(b.index_select(0, source) + c.index_select(0, target), 0.2)
            values = a.index_select(0, source)
        elif score == "gatv2":
            values = a.index_select(0, source)
            scores = (leaky_relu(values + b.index_select(0, target), 0.2) * c).sum(2)
        else:
            scores = (a.index_select(0, target) * b.index_select(0, source)).sum(2)
            scores, values = scores * a.size(2) ** -0.5, c.index_select(0, source)
        weights = softmax(scores, target, num_nodes=data.nodes)
        return scatter(weights.unsqueeze(2) * values, target, 0, data.nodes)

    return attend


class Padding:
    """Moves rows to and from [graphs, heads, nodes, ...]. The mask is None if nothing is padded."""

    def __init__(self, batch):
        sizes = batch.bincount()
        real = torch.arange(int(sizes.max()), device=sizes.device) < sizes.unsqueeze(1)
        self.shape, self.places = real.shape, real.flatten().nonzero().squeeze(1)
        self.mask = None if real.all() else real[:, None, None, :]

    def pad(self, x):
        if self.mask is not None:
            x = x.new_zeros(self.shape.numel(), *x.shape[1:]).index_copy(0, self.places, x)
        return x.unflatten(0, self.shape).transpose(1, 2)

    def unpad(self, x):
        rows = x.transpose(1, 2).flatten(0, 1)
        return rows if self.mask is None else rows.index_select(0, self.places)


def sdpa_peers(data, inputs, target_batch=None):
    """Given a `target_batch`, the nodes of `data` are only the sources."""
    batches = data.batch if target_batch is None else target_batch, data.batch, data.batch
    paddings, sizes = [*map(Padding, batches)], [batch.bincount().tolist() for batch in batches]

    def padded(*inputs):
        heads = map(Padding.pad, paddings, inputs)
        return paddings[0].unpad(scaled_dot_product_attention(*heads, attn_mask=paddings[1].mask))

    def graph_by_graph(*inputs):
        rows = (x.transpose(0, 1).unsqueeze(0) for x in inputs)
        graphs = zip(*(x.split(own, 2) for x, own in zip(rows, sizes, strict=True)), strict=True)
        outs = [scaled_dot_product_attention(*graph)[0].transpose(0, 1) for graph in graphs]
        return torch.cat(outs)

    peers = {"padded SDPA": padded, "SDPA by graph": graph_by_graph}
    return {peer: forward_and_backward(function, inputs) for peer, function in peers.items()}
