"""Steps of a model of one layer, changed and untouched, on a workload with edge features."""

import copy

import torch
import torch_geometric.nn as pyg

import workloads
from racing import assert_agree
from user_layers import Case, Model, make_problem
from user_layers.cases import taking
from workloads import EDGE_WIDTH, HEADS

# All but the edge weights may come from an earlier layer.
LEARNED = ("x", "pos", "vectors", "edge_attr", "edge_state")


def _pna(width, edge_width):
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification"]
    degrees = torch.tensor([0, 9, 2, 2, 5])
    return pyg.PNAConv(width, width, aggregators, scalers, degrees, edge_dim=edge_width)


def _attention(kind):
    return lambda width, edge_width: kind(width, width // HEADS, HEADS, edge_dim=edge_width)


_STOCK = {
    "GINEConv": lambda width, e: pyg.GINEConv(pyg.MLP([width] * 3), edge_dim=e),
    "ResGatedGraphConv": lambda width, e: pyg.ResGatedGraphConv(width, width, edge_dim=e),
    "CGConv": pyg.CGConv,
    "GENConv": lambda width, e: pyg.GENConv(width, width, edge_dim=e),
    "TransformerConv": _attention(pyg.TransformerConv),
    "GATv2Conv": _attention(pyg.GATv2Conv),
}
FUSED_WITH_FEATURES = list(_STOCK)
_STOCK |= {"PNAConv": _pna, "GATConv": _attention(pyg.GATConv)}
WITH_FEATURES = {
    name: Case(make, taking("x", "edge_index", "edge_attr")) for name, make in _STOCK.items()
}


def step_of(model, problem):
    """Forward and backward, which give the outputs and the gradients. Unused leaves get None."""
    problem, leaves = problem.with_leaves(LEARNED)
    wanted, upstream = [*leaves.values(), *model.parameters()], []

    def step():
        outputs = model(*problem)
        if not upstream:
            random = torch.Generator().manual_seed(0)
            upstream.extend(torch.randn(out.shape, generator=random).to(out) for out in outputs)
        return outputs, torch.autograd.grad(outputs, wanted, upstream, allow_unused=True)

    return step


def layer_steps(case, workload, device, *changes, with_edges=False, same_result=True):
    """For each of `changes`, a step from the same weights.

    With `same_result`, the first is compared here with the untouched layer. That is done in
    float64, since in float32 a few maxima and ReLUs fall the other way.
    """
    data = workloads.load(workload, device)
    problem = make_problem(data.edge_index, data.batch, data.width, EDGE_WIDTH)
    original = Model(case, data.width, EDGE_WIDTH, with_edges).to(device)
    if same_result and not case.has_dropout:
        exact = problem._make(own.double() if own.is_floating_point() else own for own in problem)
        plain = copy.deepcopy(original).double()
        leaves = [*(getattr(exact, name) for name in LEARNED), *plain.parameters()]
        models = changes[0](copy.deepcopy(plain)), plain
        assert_agree(*(_comparable(*step_of(own, exact)(), leaves) for own in models))
    return [step_of(change(copy.deepcopy(original)), problem) for change in changes]


def _comparable(outputs, grads, leaves):
    """The parameters count as one, since a bias before a BatchNorm gets only rounding errors."""
    pairs = zip(grads, leaves, strict=True)
    grads = [torch.zeros_like(leaf) if grad is None else grad for grad, leaf in pairs]
    of_parameters = torch.cat([grad.flatten() for grad in grads[len(LEARNED) :]])
    return *outputs, *grads[: len(LEARNED)], of_parameters


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model)
