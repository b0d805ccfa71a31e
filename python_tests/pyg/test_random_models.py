"""Random models, changed at random, against the definition.

A fully-adjacent layer is the user's own layer handed all pairs, with nothing remembered of another
graph. An accelerated one is the untouched layer.
"""

import copy
import os
import random
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

import oversquash_ext as ox

from customisations import WAYS
from pyg_support import FAST, PARTLY_FAST, Mean, edge_inputs, problem, values_of_pairs
from stateful_layers import OWN, ByIdentity, Storing
from support import complete_edges, randomized

# PyG's median fails on some graphs, and at an extreme of exactly 0 its gradient is another. The
# products of "PNAConv softmax" are so large that their sine keeps few digits.
LEFT_OUT = ("SAGEConv median", "EdgeConv", "EdgeConv BatchNorm", "SAGEConv multi", "GENConv multi")
LEFT_OUT += ("PNAConv softmax",)
STOCK = [make for name, make in (FAST | PARTLY_FAST).items() if name not in LEFT_OUT]
OTHERS = [Mean, Storing, partial(pyg.LEConv, 5, 6), partial(ox.nn.GATConv, 5, 6)]
OTHERS += [kind for kind in OWN if kind is not ByIdentity]  # Left as it is, it depends on chance.
STYLES = ["checkpoint", "reentrant", "plain", "in place", "teacher", "derived edges", "keywords"]
STORED = ("penalty", "hidden", "calls", "log", "average")


class Model(nn.Module):
    def __init__(self, layers, styles):
        super().__init__()
        self.convs, self.styles = nn.ModuleList(layers), styles

    def forward(self, data, graphs):
        """`graphs` has the edges and the per-edge arguments of each layer."""
        x = data.x
        for conv, style, (edges, others) in zip(self.convs, self.styles, graphs, strict=True):
            run = partial(self.block, conv, style, edges, others)
            if style == "teacher":
                with torch.no_grad():
                    taught = run(x)
                x = x + 0.1 * taught
            if style in ("checkpoint", "reentrant"):
                x = checkpoint(run, x, use_reentrant=style == "reentrant")
            else:
                x = (x + 0).add_(run(x)) if style == "in place" else run(x)
        return x

    @staticmethod
    def block(conv, style, edges, others, x):
        edges = edges.clone() if style == "derived edges" else edges
        by_name = style == "keywords" and not isinstance(conv, tuple(OWN))
        out = conv(x=x, edge_index=edges, **others) if by_name else conv(x, edges, **others)
        return (out[:, :5] + 0.3 * x).sin()


def forget(initial, layer, _args):
    """Gives a remembering layer the attributes that it had before any call."""
    for module, attributes in zip(layer.modules(), initial, strict=True):
        vars(module).update(copy.deepcopy(attributes))
        if hasattr(module, "norm"):
            del module.norm


def build(choose):
    layers = [
        choose.choice(choose.choice([STOCK, STOCK, OTHERS]))() for _ in range(choose.randint(1, 3))
    ]
    # A checkpoint's replay would find the state that the first run left.
    styles = [choose.choice(STYLES[2 * isinstance(own, (Storing, *OWN)) :]) for own in layers]
    plain = randomized(Model(copy.deepcopy(layers), styles))  # PyG shares its default activations.
    model = copy.deepcopy(plain)
    for name, module in list(plain.convs.named_modules()):
        is_inner = "." in name and type(module) is not nn.ModuleList
        if is_inner and choose.random() < 0.08:
            customise = choose.choice(WAYS)
            customise(module)
            customise(model.convs.get_submodule(name))

    places = [place for place in range(len(layers)) if choose.random() < 0.6]
    options = {"self_pairs": choose.random() < 0.7, "keep_edges": choose.random() < 0.25}
    changes = [ox.accelerate] * (not places or choose.random() < 0.5)
    names = [f"convs.{place}" for place in places]
    changes += [partial(ox.fully_adjacent, layer=names, **options)] * bool(places)
    for change in choose.sample(changes, len(changes)):
        change(model)
    for place, conv in enumerate(plain.convs):
        if isinstance(conv, tuple(OWN)) and place in places:
            kept = ("kept", "table", "items", "is_ready", "count", "keeper")
            initial = [{k: v for k, v in vars(own).items() if k in kept} for own in conv.modules()]
            conv.register_forward_pre_hook(partial(forget, copy.deepcopy(initial)))
    return model, plain, places, options


def defined(conv, edge_index, real, batch, self_pairs, keep_edges):
    pairs = complete_edges(batch, self_pairs)
    pairs = pairs if getattr(conv, "flow", "") == "target_to_source" else pairs.flip(0)
    relation = getattr(conv, "num_relations", 1) - 1 if keep_edges else 0
    new = values_of_pairs(real, pairs.size(1), edge_type=relation)
    if not keep_edges:
        return pairs, new
    return torch.cat([edge_index, pairs], 1), {
        name: torch.cat([real[name], new[name]]) for name in real
    }


def step(module, x, batch, graphs, seed):
    module.zero_grad()
    torch.manual_seed(seed)
    out = module(Data(leaf := x.clone().requires_grad_(), batch=batch), graphs)
    out.mul_(x).sum().backward()
    grads = [torch.zeros_like(own) if own.grad is None else own.grad for own in module.parameters()]
    stored = [
        {name: getattr(own, name) for name in STORED}
        for own in module.convs
        if type(own).__name__ == "Storing"
    ]
    return out, leaf.grad, grads, stored, module.state_dict()


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:For backward hooks")
@pytest.mark.parametrize("seed", range(int(os.environ.get("OVERSQUASH_RANDOM_MODELS", "80"))))
def test_outputs_gradients_and_state(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    model, plain, places, options = build(choose)
    for number in range(3):
        sizes = choose.choice([(4, 1, 6), (2, 0, 9), (11,), (3, 3, 3, 2)])
        x, edge_index, batch = problem(sizes)
        # Several weighted loops on one node share their gradient in another way than PyG's.
        edge_index = edge_index[:, edge_index[0] != edge_index[1]]
        ours = [(edge_index, edge_inputs(conv, edge_index.size(1))) for conv in plain.convs]
        theirs = [
            defined(conv, *ours[place], batch, **options) if place in places else ours[place]
            for place, conv in enumerate(plain.convs)
        ]
        training = choose.random() < 0.7
        torch.testing.assert_close(
            step(model.train(training), x, batch, ours, number),
            step(plain.train(training), x, batch, theirs, number),
        )
