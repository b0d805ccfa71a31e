"""`steps=`: FA in some of a layer's propagations, against PyG with those handed all pairs."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg

import oversquash_ext as ox

from pyg_support import Chain, Holder, problem
from stepping_layers import LAYERS, STEPS, DividesLater, Recurrent, by_swapping_edges
from support import complete_edges, randomized

close = torch.testing.assert_close

STOCK = {
    "GatedGraphConv": lambda: pyg.GatedGraphConv(5, 3),
    "GatedGraphConv max": lambda: pyg.GatedGraphConv(6, 3, "max"),
    "GatedGraphConv reversed": lambda: pyg.GatedGraphConv(5, 3, flow="target_to_source"),
    "APPNP": lambda: pyg.APPNP(3, 0.2),
    "APPNP cached": lambda: pyg.APPNP(3, 0.2, cached=True),
    "SGConv": lambda: pyg.SGConv(5, 4, 3),
    "TAGConv": lambda: pyg.TAGConv(5, 4, 3),
    "SSGConv": lambda: pyg.SSGConv(5, 4, 0.1, 3),
    "ChebConv": lambda: pyg.ChebConv(5, 4, 4),
    "ARMAConv": lambda: pyg.ARMAConv(5, 4, 2, 3),
    "MixHopConv": lambda: pyg.MixHopConv(5, 4, [0, 1, 3]),
}
CHOICES = {"last": (-1, [2]), "first": (0, [0]), "ends": ([0, -1], [0, 2])}
each_choice = pytest.mark.parametrize(("steps", "chosen"), CHOICES.values(), ids=CHOICES)


def assert_same_with_gradients(found, model, wanted, original, x):
    close(found, wanted)
    outcomes = [(found, model), (wanted, original)]
    close(*(torch.autograd.grad(out.sin().sum(), [x, *own.parameters()]) for out, own in outcomes))


@each_choice
@pytest.mark.parametrize("name", STOCK)
def test_the_chosen_steps_of_a_stock_layer(device, name, steps, chosen):
    original = Holder(randomized(STOCK[name]())).to(device)
    limit = 100 if name == "ChebConv" else 1  # Its code changes the edges' weights in place.
    model = ox.fully_adjacent(copy.deepcopy(original), steps=steps, max_pairs=limit)
    x, edge_index, batch = problem(device=device)
    weight = torch.rand(20, dtype=x.dtype, device=device) if steps == 0 else None
    x.requires_grad_()
    wanted = by_swapping_edges(original.conv, x, edge_index, complete_edges(batch), chosen, weight)
    found = model(x, edge_index, {"edge_weight": weight}, batch=batch)
    assert_same_with_gradients(found, model, wanted, original, x)


@pytest.mark.parametrize("name", ["GatedGraphConv", "APPNP", "SSGConv"])
@pytest.mark.parametrize("options", [{"keep_edges": True}, {"self_pairs": False}], ids=str)
def test_steps_with_the_variants(name, options):
    original, (x, edge_index, batch) = Holder(randomized(STOCK[name]())), problem()
    pairs = complete_edges(batch, options.get("self_pairs", True))
    pairs = torch.cat([edge_index, pairs], 1) if "keep_edges" in options else pairs
    wanted = by_swapping_edges(original.conv, x, edge_index, pairs, [1])
    close(ox.fully_adjacent(original, steps=1, **options)(x, edge_index, batch=batch), wanted)


def test_pygs_models_that_propagate_have_steps_too():
    original, (x, edge_index, batch) = Holder(pyg.LabelPropagation(3, 0.5)), problem()
    model = ox.fully_adjacent(original, steps=-1)
    model(x, edge_index, batch=batch)
    assert "steps: 3; fully adjacent: 2;" in ox.explain(model)


def test_our_own_gated_layer():
    theirs, ours = randomized(pyg.GatedGraphConv(5, 3)), ox.nn.GatedGraphConv(5, 3).double()
    ours.load_state_dict(theirs.state_dict())
    x, edge_index, batch = problem()
    found = ox.fully_adjacent(Holder(ours), steps=-2)(x, edge_index, batch=batch)
    close(found, by_swapping_edges(theirs, x, edge_index, complete_edges(batch), [1]))


@each_choice
@pytest.mark.parametrize("kind", LAYERS)
def test_the_chosen_steps_of_a_users_layer(device, kind, steps, chosen):
    original = Holder(randomized(kind())).to(device)
    model = ox.fully_adjacent(copy.deepcopy(original), "conv", steps=steps, max_pairs=1)
    for sizes in ((4, 1, 6), (3, 5)):
        x, edge_index, batch = problem(sizes, device)
        graphs = [complete_edges(batch) if own in chosen else edge_index for own in range(STEPS)]
        wanted = original(x.requires_grad_(), graphs)
        assert_same_with_gradients(model(x, edge_index, batch=batch), model, wanted, original, x)
        close(model.state_dict(), original.state_dict())


def test_dropout_between_steps_draws_what_the_layer_would():
    original, (x, edge_index, batch) = Holder(randomized(Recurrent(0.5))), problem()
    model = ox.fully_adjacent(copy.deepcopy(original), steps=1)
    torch.manual_seed(1)
    wanted = original(x, [edge_index, complete_edges(batch), edge_index]), torch.rand(1)
    torch.manual_seed(1)
    close((model(x, edge_index, batch=batch), torch.rand(1)), wanted)


def test_appnp_that_drops_edges_is_right_on_average():
    x, edge_index, batch = problem((3, 2))
    wanted = by_swapping_edges(pyg.APPNP(2, 0.2), x, edge_index, complete_edges(batch), [0])
    plain = pyg.APPNP(2, 0.2)(x, edge_index)
    model = ox.fully_adjacent(Holder(pyg.APPNP(2, 0.2, dropout=0.02)), steps=0)
    found = torch.stack([model(x, edge_index, batch=batch) for _ in range(30)])
    assert found.std(0).max() > 0
    assert (found.mean(0) - wanted).norm() < 0.2 * (plain - wanted).norm()


def test_a_first_batch_without_edges_does_not_hide_the_steps():
    original, (x, edge_index, batch) = Holder(randomized(Recurrent())).eval(), problem()
    model = ox.fully_adjacent(copy.deepcopy(original), steps=-1)
    for edges in (edge_index[:, :0], edge_index):
        close(model(x, edges, batch=batch), original(x, [edges, edges, complete_edges(batch)]))


def test_degrees_that_belong_to_no_step_are_refused():
    x, edge_index, batch = problem()
    with pytest.raises(ValueError, match=r"'conv' uses its edges outside its steps.*layer="):
        ox.fully_adjacent(Holder(DividesLater()), steps=-1)(x, edge_index, batch=batch)


@pytest.mark.parametrize("make", [*STOCK.values(), *LAYERS, DividesLater])
def test_by_default_the_edges_are_not_discarded(make):
    original, (x, edge_index, batch) = Holder(randomized(make())), problem()
    with pytest.raises(ValueError, match=r"takes 3 steps.*steps=-1"):
        ox.fully_adjacent(copy.deepcopy(original))(x, edge_index, batch=batch)
    wanted = copy.deepcopy(original)(x, complete_edges(batch))
    for options in ({"steps": "all"}, {"layer": "conv"}):
        model = ox.fully_adjacent(copy.deepcopy(original), **options)
        close(model(x, edge_index, batch=batch), wanted)


def test_all_steps_are_the_default_while_something_reads_the_edges():
    first, last, (x, edge_index, batch) = pyg.GCNConv(5, 5).double(), pyg.APPNP(3, 0.1), problem()
    wanted = last(first(x, edge_index).tanh(), complete_edges(batch)).tanh()
    close(ox.fully_adjacent(Chain(first, last))(x, edge_index, batch=batch), wanted)
    ox.fully_adjacent(Holder(pyg.APPNP(3, 0.1)), keep_edges=True)(x, edge_index, batch=batch)


def test_relations_side_by_side_are_one_step():
    class Relations(pyg.RGCNConv):
        pass

    original, (x, edge_index, batch) = Holder(randomized(Relations(5, 4, 3))), problem()
    pairs = complete_edges(batch)
    wanted = original(x, pairs, {"edge_type": torch.zeros_like(pairs[0])})
    for steps in (None, -1):
        model = ox.fully_adjacent(copy.deepcopy(original), steps=steps)
        close(model(x, edge_index, {"edge_type": torch.arange(20) % 3}, batch=batch), wanted)


def test_explain_says_which_steps_read_the_real_edges():
    def last_lines(**options):
        model = ox.fully_adjacent(Chain(pyg.GCNConv(5, 5), pyg.APPNP(3, 0.1)), **options)
        return [line.strip() for line in ox.explain(model).splitlines()[-2:]]

    assert last_lines(steps=-1) == [
        "steps: 3; fully adjacent: 2; on the real edges: 0, 1 (expected: it has not run yet)",
        "other layers on the real edges: convs.0",
    ]
    assert last_lines()[0] == "steps: 3; fully adjacent: 0, 1, 2; on the real edges: none"
    assert last_lines(keep_edges=True)[0].endswith("on the real edges: 0, 1, 2")
