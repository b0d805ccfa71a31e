"""The relational layers and their stack in plain PyTorch: gather, transform and scatter each edge.

The functions take our modules for their weights alone. A graph is a list with an edge_index for
each relation.
"""

import math

import torch
from torch.nn import functional

import oversquash_ext as ox

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "leaky_relu": lambda x: functional.leaky_relu(x, 0.2),
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def by_type(edge_index, edge_type, relations):
    return [edge_index[:, edge_type == relation] for relation in range(relations)]


def _normed(norm, x):
    return functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, 1e-12)


def _summed(layer, h, graph, message):
    """`message` takes a relation, and the sources and targets of its edges."""
    total = h.new_zeros(len(h), layer.out_channels)
    for relation, (u, v) in enumerate(graph):
        total.index_add_(0, v, message(relation, u, v))
    return total


def ggnn(layer, h, graph, act):
    m = _summed(layer, h, graph, lambda r, u, v: h.index_select(0, u) @ layer.weight[r])
    a, b, bias = layer.cell.input_weight, layer.cell.state_weight, layer.cell.bias
    if not layer.cell.is_gated:
        return act(m @ a + h @ b + bias)
    (az, ar, ah), (bz, br, bh), (cz, cr, ch) = (part.chunk(3, -1) for part in (a, b, bias))
    z = (0.2 * (m @ az + h @ bz + cz) + 0.5).clamp(0, 1)
    r = (0.2 * (m @ ar + h @ br + cr) + 0.5).clamp(0, 1)
    return z * h + (1 - z) * act(m @ ah + (r * h) @ bh + ch)


def rgcn(layer, h, graph, act):
    def message(r, u, v):
        count = v.bincount(minlength=len(h)).to(h.dtype).index_select(0, v)
        return (h.index_select(0, u) @ layer.weight[r]) / (count[:, None] + 1e-7)

    return act(_summed(layer, h, graph, message))


def rgat(layer, h, graph, act):
    values, scores, targets = [], [], []
    for r, (u, v) in enumerate(graph):
        ends = [(h[end] @ layer.weight[r]).unflatten(1, (layer.heads, -1)) for end in (u, v)]
        values.append(ends[0])
        scores.append(functional.leaky_relu((torch.cat(ends, 2) * layer.att[r]).sum(2), 0.2))
        targets.append(v)
    values, scores, targets = map(torch.cat, (values, scores, targets))
    top = h.new_full((len(h), layer.heads), -math.inf)
    top = top.scatter_reduce(0, targets[:, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - top[targets]).exp()
    shares = weights / torch.zeros_like(top).index_add(0, targets, weights)[targets]
    messages = (shares[:, :, None] * values).flatten(1)
    return act(h.new_zeros(len(h), layer.out_channels).index_add(0, targets, messages))


def rgin(layer, h, graph, act):
    def message(r, u, v):
        return act(act(h.index_select(0, u) @ layer.weight[r]) @ layer.out_weight[r])

    return _normed(layer.norm, act(_summed(layer, h, graph, message)))


def film(layer, h, graph, act):
    def message(r, u, v):
        # Whichever takes fewer rows: the edges' targets, or all nodes.
        if len(v) < len(h):
            gate, shift = (h.index_select(0, v) @ layer.film_weight[r]).chunk(2, 1)
        else:
            gate, shift = ((h @ w).index_select(0, v) for w in layer.film_weight[r].chunk(2, 1))
        return act(torch.addcmul(shift, gate, h.index_select(0, u) @ layer.weight[r]))

    return _normed(layer.norm, _summed(layer, h, graph, message))


def edge_mlp(layer, h, graph, act):
    def message(r, u, v):
        hidden = torch.cat([h[u], h[v]], 1) @ layer.weight[r]
        return act(functional.elu(hidden) @ layer.out_weight[r] if layer.hidden_layers else hidden)

    return _normed(layer.norm, _summed(layer, h, graph, message))


_EQUATIONS = {
    ox.nn.GGNNLayer: ggnn,
    ox.nn.RGCNLayer: rgcn,
    ox.nn.RGATLayer: rgat,
    ox.nn.RGINLayer: rgin,
    ox.nn.FiLMLayer: film,
    ox.nn.EdgeMLPLayer: edge_mlp,
}


def plain_layer(layer, h, graph):
    return _EQUATIONS[type(layer)](layer, h, graph, ACTIVATIONS[layer.activation])


def plain_stack(stack, config, x, graphs):
    h = x if x.size(1) == stack.layers[0].in_channels else (x @ stack.project[0].weight.T).tanh()
    earlier = None
    for i, graph in enumerate(graphs):
        h = functional.dropout(h, config.dropout, stack.training)
        if i % config.residual_every == 0:
            remembered = h
            if i > 0:
                h = (h + earlier) / 2
            earlier = remembered
        h = plain_layer(stack.layers[i], h, graph)
        if config.layer_norm:
            h = _normed(stack.after[i].norm, h)
        if i % config.dense_every == 0:
            h = (h @ stack.after[i].dense[0].weight.T).tanh()
    return h


def plain_qm9(model, x, graphs, batch, divides):
    h = plain_stack(model.stack, model.config, x, graphs)
    sizes = batch.bincount()
    if divides:
        h = h / sizes[batch, None]
    terms = [
        gate(torch.cat([h, x], 1)).sigmoid() * value(h)
        for gate, value in zip(model.gates, model.values, strict=True)
    ]
    return h.new_zeros(len(sizes), len(terms)).index_add(0, batch, torch.cat(terms, 1))
