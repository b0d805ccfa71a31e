"""Users' own layers in training, forward and backward, with the graph prepared in each step.

`-k tuned` and `-k held_out` choose the set of layers, and `-k "not compiled"` leaves out the peer
that is slow to build.
"""

import copy
from functools import partial

import pytest
import torch

import oversquash_ext as ox
from oversquash_ext._compat.profiler import cpu_allocations

from layer_steps import compiled, layer_steps
from models import untouched
from racing import Target
from user_layers import HELD_OUT, LAYERS, Model, explicit_pairs, make_problem

SETS = {"tuned": LAYERS, "held_out": HELD_OUT}
SMALL_WIDTHS = 8, 3
TURNS = 3  # There are many layers, and a step on the mesh is long.
fully_adjacent = partial(ox.fully_adjacent, layer="layer")


def each_layer(wanted=lambda case: True):
    names = [(group, name) for group in SETS for name, case in SETS[group].items() if wanted(case)]
    return pytest.mark.parametrize(("group", "name"), names)


@pytest.fixture
def race_layer(race, device, group, name):
    """Races the changed layer against the one that `peer` makes of it."""

    def run(work, workload, change, peer, target, **options):
        ours, theirs = layer_steps(SETS[group][name], workload, device, change, peer, **options)
        work, peers = f"{group}: {work}, {workload}", {peer.__name__: theirs}
        race(work, name, ours, peers, cpu=target, same_result=False, turns=TURNS)

    return run


def one_graph(nodes):
    edge_index, batch = torch.randint(nodes, (2, 2 * nodes)), torch.zeros(nodes, dtype=torch.int64)
    return make_problem(edge_index, batch, *SMALL_WIDTHS, torch.float64)


def bytes_saved(model, nodes):
    """What a forward pass still holds when it has returned."""
    problem, kept = one_graph(nodes).with_leaves()[0], []
    return sum(cpu_allocations(lambda: kept.append(model(*problem))))


def results(model, problem):
    """The outputs, and the gradients of the nodes and the parameters."""
    problem, leaves = problem.with_leaves(["x"])
    outputs, wanted = model(*problem), [leaves["x"], *model.parameters()]
    loss = sum(out.sin().sum() for out in outputs)
    return outputs, torch.autograd.grad(loss, wanted, materialize_grads=True)


def route_over_pairs(case):
    """Fails if the result is wrong."""
    plain = Model(case, *SMALL_WIDTHS).double().train(not case.has_dropout)
    model, problem = copy.deepcopy(plain), one_graph(40)
    try:
        found = results(fully_adjacent(model), problem)
    except (ValueError, NotImplementedError):
        return "refused"
    torch.testing.assert_close(found, results(plain, explicit_pairs(problem)))
    smaller, larger = (bytes_saved(model.train(), nodes) for nodes in (150, 300))
    return "linear" if larger < 2.1 * smaller else "saved for each pair"


@pytest.mark.parametrize("group", SETS)
def test_fully_adjacent_saves_nothing_for_each_pair(stopwatch, report, group):
    routes = {}

    def try_every_layer():
        torch.manual_seed(0)
        routes.update((name, route_over_pairs(case)) for name, case in SETS[group].items())

    stopwatch({"ours": try_every_layer})
    others = [f"{name} ({route})" for name, route in routes.items() if route != "linear"]
    workload = ", but not ".join([f"{len(routes)} layers", *others])
    share = 1 - len(others) / len(routes)
    report(f"{group}: FA", workload, "share exact in linear memory", share, at_least=0.85)


@each_layer(lambda case: case.source_only)
def test_fully_adjacent_beside_the_sparse_layer(race_layer):
    race_layer("FA", "peptides", fully_adjacent, untouched, Target(each=1), same_result=False)


@each_layer()
@pytest.mark.parametrize(("workload", "mean"), [("mesh", 2.5), ("molecules-32", None)])
def test_accelerate_beside_eager(race_layer, workload, mean):
    race_layer("accelerate", workload, ox.accelerate, untouched, Target(mean, each=0.85))


@each_layer(lambda case: case.edge_outputs)
def test_accelerate_when_the_edge_outputs_are_read(race_layer):
    """As in a stack of such layers. The other races read only the nodes."""
    target = Target(each=0.85)
    race_layer("edges read", "mesh", ox.accelerate, untouched, target, with_edges=True)


@each_layer()
def test_accelerate_beside_compiled(race_layer):
    race_layer("accelerate / compiled", "mesh", ox.accelerate, compiled, Target(each=1))
