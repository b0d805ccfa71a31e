"""Calls of `aggregate_messages` and `edge_messages`, beside the same one target at a time."""

import torch
from torch.nn import functional

import oversquash_ext as ox

ACTIVATIONS = {
    "identity": lambda z: z,
    "relu": torch.relu,
    "leaky_relu": lambda z: functional.leaky_relu(z, 0.25),
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
}
EDGE_KINDS = ["wide", "mapped", "table"]
# The last two are those of `edge_messages`.
ENDINGS = ["sum", "mean", "max", "min", "softmax", "normalized", "edges", "heads"]
EPS, TABLE_ROWS = 0.125, 5


def on_grid(*shape):
    """Every dtype holds these, and float32 their sums, so rounding moves no kink and no tie."""
    return (4 * torch.randn(shape, dtype=torch.float64)).round() / 8


class Problem:
    """`ours` and `plain` are functions of `floats`. A term is ("source mapped", "relu") or such."""

    def __init__(
        self, edges, sizes, width, ending, value, gate=None, heads=0, shares=False, features=3
    ):
        self.edges, self.sizes, self.ending, self.heads = edges, sizes, ending, heads
        self.floats, self.terms, count = [], [], edges.size(1)
        for parts, activation in filter(None, (value, gate)):
            source, target, *kinds = (part in parts for part in ("source", "target", *EDGE_KINDS))
            is_wide, is_mapped, is_table = kinds
            if shares and self.terms:
                edge = self.terms[0][2]
            elif is_table:
                edge = torch.randint(TABLE_ROWS, (count, features))
            else:
                edge = self._add(is_wide or is_mapped, count, width if is_wide else features)
            edge_map = self._add(is_mapped or is_table, TABLE_ROWS if is_table else features, width)
            ends = self._add(source, sizes[0], width), self._add(target, sizes[1], width)
            self.terms.append((*ends, edge, edge_map, activation))
        self.weight = self._add(heads and ending not in ENDINGS[-2:], count, heads)

    @staticmethod
    def drawn(choices, edges, sizes, width, ending):
        """With options that `choices`, a random.Random, picks."""
        shares, kind = choices.random() < 0.4, choices.choice(EDGE_KINDS)

        def term(activations):
            own = kind if shares else choices.choice([*EDGE_KINDS, ""])
            ends = choices.choice(["source", "target", "source target", *[""] * bool(own)])
            return f"{ends} {own}", choices.choice(activations)

        # Among smooth messages, rounding would decide which of two near ones is the extreme.
        activations = list(ACTIVATIONS)[: 3 if ending in ("max", "min") else None]
        gate = term(["sigmoid", "softplus"] if ending == "normalized" else activations)
        gate = gate if ending == "normalized" or choices.random() < 0.7 else None
        heads = choices.choice([count for count in (1, 2, 3, 4, width) if width % count == 0])
        heads *= ending == "heads" or choices.random() < 0.5
        options = heads, shares, choices.choice([1, 3, 9, 17])
        return Problem(edges, sizes, width, ending, term(activations), gate, *options)

    def _add(self, is_present, *shape):
        """Returns the place of a new tensor in `floats`."""
        if not is_present:
            return None
        self.floats.append(on_grid(*shape))
        return len(self.floats) - 1

    def _terms(self, floats):
        def found(part):
            if torch.is_tensor(part):
                return part.to(floats[0].device)
            return floats[part] if isinstance(part, int) else part

        value, *gate = (ox.ops.MessageTerm(*map(found, term), 0.25) for term in self.terms)
        return value, gate[0] if gate else None, found(self.weight)

    def ours(self, *floats):
        value, gate, weight = self._terms(floats)
        graph = ox.Adjacency(self.edges.to(floats[0].device), self.sizes)
        if self.ending in ENDINGS[-2:]:
            heads = self.heads if self.ending == "heads" else None
            return ox.ops.edge_messages(value, graph, gate=gate, heads=heads)
        reduce, eps = ("sum", EPS) if self.ending == "normalized" else (self.ending, None)
        weight = weight[:, 0] if self.heads == 1 else weight
        return ox.ops.aggregate_messages(
            value, graph, reduce, gate=gate, edge_weight=weight, normalize=eps
        )

    def plain(self, *floats):
        value, gate, weight = self._terms(floats)
        value = self._on_edges(value)
        if gate is not None:
            gate = self._on_edges(gate)
        else:
            gate = value if self.ending == "softmax" else torch.ones_like(value)
        head_width = value.size(1) // max(self.heads, 1)
        if self.ending == "edges":
            return gate * value
        if self.ending == "heads":
            return (gate * value).view(len(value), self.heads, head_width).sum(2)
        if weight is not None:
            value = value * weight.repeat_interleave(head_width, 1)
        rows = [self.edges[1] == target for target in range(self.sizes[1])]
        rows = [self._combined(gate[own], value[own]) for own in rows]
        return torch.stack(rows) if rows else gate * value

    def _on_edges(self, term):
        z = 0
        for rows, end in zip(term[:2], self.edges, strict=True):
            z = z if rows is None else z + rows[end]
        if term.edge_map is None:
            z = z if term.edge is None else z + term.edge
        elif term.edge.is_floating_point():
            z = z + term.edge @ term.edge_map
        else:
            z = z + functional.embedding(term.edge, term.edge_map).sum(1)
        return ACTIVATIONS[term.activation](z)

    def _combined(self, gate, value):
        if self.ending == "softmax":
            gate = gate.softmax(0)
        if self.ending == "normalized":
            gate = gate / (gate.sum(0) + EPS)
        reducers = {"mean": torch.mean, "max": torch.amax, "min": torch.amin}
        return (reducers.get(self.ending, torch.sum) if len(value) else torch.sum)(gate * value, 0)
